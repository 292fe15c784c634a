"""Which classes a lost peer held, read from the gradient of the output layer."""

import torch
from torch import Tensor

from phalanx.fillin.evidence import Evidence, Unfit

PROBE_ROWS = 64
LEAST_SHARE = 0.2
"""As a share of the largest class. Smaller ones are mostly sampling noise."""
NOVELTY, LEAST_NEWS = 2.5, 0.2
"""This share of the peer's data must lie beyond NOVELTY times what the survivors together hold of each class.
Where they hold more, their real rows teach a class better than synthetic ones do."""
NOTHING_NEW = "it held no class that the survivors lack"
LEAST_KNOWN = 0.05
"""A survivor's smaller shares cannot be told from error, which would add up over many survivors."""


def label_shares(evidence: Evidence, classes: int) -> Tensor:
    """(classes,) shares that sum to 1. Raises Unfit if the peer knew nothing that the survivors do not."""
    flat, trace, inputs = evidence.learner.flat, evidence.traces[0], evidence.inputs[:PROBE_ROWS]
    outputs = [index for index, each in enumerate(flat.parameters) if each.shape[:1] == (classes,)]

    def output_part(gradient: Tensor) -> Tensor:
        return flat.split(gradient)[outputs[-1] if outputs else -1].flatten().cpu()

    # What the output layer's gradient would be if every row had one label. For a bias that is p̄ − e_c.
    labels = evidence.targets.new_ones(len(inputs))
    pure = torch.stack([output_part(evidence.gradient(trace.model, inputs, labels * c)) for c in range(classes)])
    contrasts = pure - pure.mean(dim=0)
    unmix = torch.linalg.pinv(contrasts.T, rtol=1e-4)
    scale = 1.0
    if trace.own_length:
        scale = float(evidence.gradient(trace.model, evidence.inputs, evidence.targets).norm()) / trace.own_length

    def estimate(gradient: Tensor) -> Tensor:
        shares: Tensor = unmix @ (scale * output_part(gradient) - pure.mean(dim=0)) + 1 / classes
        return shares.nan_to_num()

    def read(gradient: Tensor) -> Tensor:
        push = contrasts @ output_part(gradient)
        shares = estimate(gradient) if trace.exact else push
        # p̄ is the host's, not the sender's, so only a class whose output was pushed up is surely there.
        shares = (shares * (push > 0) * (shares >= LEAST_SHARE * shares.max())).nan_to_num().relu()
        return shares / shares.sum().clamp_min(1e-30)

    shares = read(
        trace.gradient
        if trace.exact
        else sum((each.rounds * each.gradient for each in evidence.traces[1:]), trace.gradient)
    )
    own = torch.bincount(evidence.targets.cpu().long(), minlength=classes) / len(evidence.targets)
    firsts = (gradients[0] for gradients in evidence.survivors)
    held = torch.stack([own, *map(estimate if trace.exact and not trace.own_length else read, firsts)])
    known = (held * (held >= LEAST_KNOWN)).sum(dim=0)
    if (shares - NOVELTY * known).relu().sum() < LEAST_NEWS:
        raise Unfit(NOTHING_NEW)
    return shares.to(inputs.device)
