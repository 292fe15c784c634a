"""The default method: invert the gradients of a peer's first rounds into a few prototypes per class.

docs/fill-in.md gives the steps.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.fillin.evidence import Evidence, Trace, Unfit
from phalanx.fillin.labels import label_shares

ROWS = 1024
SPREAD, PEER_SPREAD = 0.7, 1.4
"""How much of the host's variation the agent's rows get, and how much along the peer's own directions."""
MANY = 32
"""Prototypes per class where the first layer is not linear, and so does not show the peer's spread."""
STEPS, RATE, SAMPLES = 60, 0.3, 32
LEAST_FIT = 0.5
"""The least cosine, in the best window, between the peer's gradient and that of the prototypes."""


def synthesise(evidence: Evidence) -> tuple[Tensor, Tensor]:
    evidence = evidence.with_traces()
    residuals, classes, first = evidence.residuals(), evidence.classes, evidence.learner.flat.parameters[0]
    radius = float(residuals.flatten(1).norm(dim=1).square().mean().sqrt()) or 1.0
    single = bool(classes) and first.ndim == 2 and first.shape[1] == residuals[0].numel()
    if classes:
        shares = label_shares(evidence, classes)
        targets = shares.nonzero().view(-1).repeat_interleave(1 if single else MANY).to(evidence.targets)
        shares = shares[targets]
    else:
        targets, shares = evidence.targets[evidence.draw(len(evidence.targets), MANY)], torch.ones(MANY)

    def vary(rows: Tensor, amount: float) -> Tensor:
        varied = rows + amount * residuals[evidence.draw(len(residuals), len(rows))]
        # A convolution would learn to tell the agent's rows by values that no real row has.
        return varied if single else _in_range(evidence, varied)

    prototypes = evidence.inputs.mean(dim=0).expand(len(targets), *residuals.shape[1:])
    prototypes = vary(prototypes, 0.0 if single else 0.5)
    _fit(evidence, prototypes, targets, shares, lambda rows: vary(rows, 1.0 if single else 0.5), radius)

    prototypes, targets, chosen = prototypes.detach(), targets.detach(), evidence.choose(shares, ROWS)
    rows = vary(prototypes[chosen], SPREAD)
    if single:
        rows += PEER_SPREAD * radius * _peer_spread(evidence, prototypes).view_as(rows)
    return rows, targets[chosen]


def _fit(
    evidence: Evidence,
    prototypes: Tensor,
    targets: Tensor,
    shares: Tensor,
    vary: Callable[[Tensor], Tensor],
    radius: float,
) -> None:
    """Move the prototypes, and for regression their targets, until their gradients are like the peer's."""
    moving = [(prototypes.requires_grad_(), radius)]
    if targets.is_floating_point():
        moving.append((targets.requires_grad_(), float(evidence.targets.std()) or 1.0))
    velocities, smooth = [torch.zeros_like(tensor) for tensor, _ in moving], _smoother(evidence)
    chosen = evidence.choose(shares, max(SAMPLES, len(targets)))
    windows = [(trace, _scale(evidence, trace, targets.detach())) for trace in evidence.traces]
    weights = prototypes.new_tensor([math.sqrt(trace.rounds) for trace in evidence.traces])
    for step in range(STEPS):
        inputs = vary(prototypes[chosen])
        pairs = [
            (scale * evidence.gradient(trace.model, inputs, targets[chosen]), scale * trace.gradient)
            for trace, scale in windows
        ]
        cosines = torch.stack([torch.cosine_similarity(*pair, dim=0) for pair in pairs])
        fit = cosines @ weights / weights.sum()
        if evidence.traces[0].exact and not evidence.traces[0].own_length:
            fit = fit - (pairs[0][0].norm() / pairs[0][1].norm()).log().square()  # Round 0 gives the length too.
        slopes = list(torch.autograd.grad(fit, [tensor for tensor, _ in moving], materialize_grads=True))
        slopes[0] = smooth(slopes[0])
        with torch.no_grad():
            for (tensor, size), velocity, slope in zip(moving, velocities, slopes, strict=True):
                velocity.lerp_(functional.normalize(slope.reshape(len(slope), -1)).view_as(slope), 0.2)
                tensor += RATE * size * (1 + math.cos(math.pi * step / STEPS)) / 2 * velocity
            prototypes.copy_(_in_range(evidence, prototypes))
    if not (best := cosines.max().item()) >= LEAST_FIT:
        raise Unfit(f"the synthetic data does not explain its gradients (cosine {best:.2f})")


def _in_range(evidence: Evidence, rows: Tensor) -> Tensor:
    bounds = evidence.learner.task.input_range
    return rows.clamp(*bounds) if bounds else rows


def _smoother(evidence: Evidence) -> Callable[[Tensor], Tensor]:
    """Through convolutions the slope is mostly speckle. Blur it, and keep it to where the host's images vary."""
    inputs = evidence.inputs
    if inputs.ndim != 4 or evidence.learner.flat.parameters[0].ndim != 4:
        return lambda slope: slope
    activity = functional.avg_pool2d(inputs.std(dim=0, keepdim=True, correction=0), 5, 1, 2)
    activity = activity / activity.max().clamp_min(1e-30) + 0.02

    def smooth(slope: Tensor) -> Tensor:
        for _ in range(min(4, min(inputs.shape[2:]) // 12)):
            slope = functional.avg_pool2d(functional.avg_pool2d(slope, 2, 1, 1), 2, 1)
        return slope * activity

    return smooth


def _scale(evidence: Evidence, trace: Trace, targets: Tensor) -> Tensor:
    """(d,) factors that give every tensor the same say, and none to the output rows of classes that the peer lacks."""
    flat, classes = evidence.learner.flat, evidence.classes
    scale = torch.ones_like(trace.gradient)
    pairs = list(zip(flat.split(scale), flat.split(trace.gradient), strict=True))
    for factors, _ in pairs[-2:]:
        if classes and factors.ndim and len(factors) == classes:
            factors.zero_().index_fill_(0, targets.long(), 1.0)
    floor = 1e-4 * float(trace.gradient.norm())  # A bias before BatchNorm has a gradient of pure rounding noise.
    for factors, gradient in pairs:
        factors /= max(floor, float((factors * gradient).norm()))
    return scale


def _peer_spread(evidence: Evidence, prototypes: Tensor) -> Tensor:
    """(ROWS, features) random directions, of unit mean square, along which the peer's own rows varied.

    The rows of a linear layer's weight gradient are combinations of its inputs.
    """
    span = torch.linalg.qr(prototypes.flatten(1).T).Q
    parts = []
    for trace in evidence.traces if evidence.twins else evidence.traces[:1]:
        rows = evidence.learner.flat.split(trace.gradient)[0]
        beyond = rows - rows @ span @ span.T
        parts.append(beyond / beyond.norm().clamp_min(1e-4 * rows.norm() + 1e-30))
    directions = torch.cat(parts)
    return evidence.normal(ROWS, len(directions)) @ directions / math.sqrt(len(parts))
