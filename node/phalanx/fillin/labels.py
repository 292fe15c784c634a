"""Which classes a lost peer held, read from the gradient of the output layer."""

import torch
from torch import Tensor

from phalanx.fillin.evidence import Evidence, Unfit

PROBE_ROWS = 64
LEAST_SHARE = 0.2
"""As a share of the largest class. Smaller ones are mostly sampling noise."""
LEAST_NEWS = 0.2
"""The share of the peer's data that must be in classes of which it held three times as much as the host."""


def label_shares(evidence: Evidence, classes: int) -> Tensor:
    """(classes,) shares that sum to 1. Raises Unfit if the peer knew nothing that the host does not."""
    shares: Tensor
    flat, trace, inputs = evidence.learner.flat, evidence.traces[0], evidence.inputs[:PROBE_ROWS]
    outputs = [index for index, each in enumerate(flat.parameters) if each.shape[:1] == (classes,)]
    last = outputs[-1] if outputs else -1

    def output_part(gradient: Tensor) -> Tensor:
        return flat.split(gradient)[last].flatten().cpu()

    # What the output layer's gradient would be if every row had one label. For a bias that is p̄ − e_c.
    labels = evidence.targets.new_ones(len(inputs))
    pure = torch.stack([output_part(evidence.gradient(trace.model, inputs, labels * c)) for c in range(classes)])
    contrasts = pure - pure.mean(dim=0)
    if trace.exact:
        own_gradient = evidence.gradient(trace.model, evidence.inputs, evidence.targets)
        scale = float(own_gradient.norm()) / trace.own_length if trace.own_length else 1.0
        excess = scale * output_part(trace.gradient) - pure.mean(dim=0)
        shares = torch.linalg.pinv(contrasts.T, rtol=1e-4) @ excess + 1 / classes
    else:
        shares = contrasts @ output_part(torch.stack([each.rounds * each.gradient for each in evidence.traces]).sum(0))
    shares = shares * (shares >= LEAST_SHARE * shares.max())
    if not shares.sum() > 0:
        raise Unfit("its labels cannot be told from its gradients")
    shares /= shares.sum()
    own = torch.bincount(evidence.targets.cpu().long(), minlength=classes) / len(evidence.targets)
    if (shares - 3 * own).relu().sum() < LEAST_NEWS:
        raise Unfit("it held no class that its host lacks")
    return shares.to(inputs.device)
