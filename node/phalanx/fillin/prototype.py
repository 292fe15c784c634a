"""The default method: invert the gradients of a peer's first rounds into a few prototypes per class.

docs/fill-in.md gives the steps.
"""

import math
import os

import torch
from torch import Tensor

from phalanx.fillin.evidence import Evidence, Trace, Unfit
from phalanx.fillin.labels import label_shares

ROWS = 1024
SPREAD = float(os.environ.get("SPREAD", 0.7))
"""How much of the host's own variation the rows get."""
PEER_SPREAD = float(os.environ.get("PEER", 1.2))
STEPS = int(os.environ.get("STEPS", 60))
SAMPLES = 32
MANY = int(os.environ.get("MANY", 32))
"""Prototypes per class where the first layer is not linear, and so does not show the peer's spread."""
LEAST_FIT = 0.5
"""The least mean cosine between the peer's gradients and those of the prototypes."""


def synthesise(evidence: Evidence) -> tuple[Tensor, Tensor]:
    evidence = evidence.with_traces()
    residuals, classes = evidence.residuals(), evidence.classes
    radius = float(residuals.flatten(1).norm(dim=1).square().mean().sqrt()) or 1.0
    first = evidence.learner.flat.parameters[0]
    linear = first.ndim == 2 and first.shape[1] == residuals[0].numel()
    if classes:
        shares = label_shares(evidence, classes)
        each = 1 if linear else MANY
        targets = shares.nonzero().view(-1).repeat_interleave(each).to(evidence.targets)
        shares = shares[targets]
    else:
        targets = evidence.targets[evidence.draw(len(evidence.targets), MANY)]
        shares = torch.ones(MANY)
    prototypes, targets = _fit(evidence, targets, shares, residuals, radius)

    chosen = evidence.choose(shares, ROWS)
    variation = residuals[evidence.draw(len(residuals), ROWS)]
    if linear and classes:
        variation = SPREAD * variation + PEER_SPREAD * radius * _peer_spread(evidence, prototypes).view_as(variation)
    else:
        variation = float(os.environ.get("VAR", 0.7)) * variation
    return prototypes[chosen] + variation, targets[chosen]


def _fit(
    evidence: Evidence, targets: Tensor, shares: Tensor, residuals: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    """Move the prototypes, and for regression their targets, until their gradients point as the peer's did."""
    single = len(targets) == len(targets.unique(dim=0)) and not targets.is_floating_point()
    prototypes = evidence.inputs.mean(dim=0).expand(len(targets), *residuals.shape[1:]).clone()
    if not single:
        prototypes += float(os.environ.get("INIT", 0.5)) * residuals[evidence.draw(len(residuals), len(targets))]
    moving = [(prototypes.requires_grad_(), radius)]
    if targets.is_floating_point():
        moving.append((targets.requires_grad_(), float(evidence.targets.std()) or 1.0))
    velocities = [torch.zeros_like(tensor) for tensor, _ in moving]
    chosen = evidence.choose(shares, max(SAMPLES, len(targets)))
    scales = [_scale(evidence, trace, targets) for trace in evidence.traces]
    weights = torch.tensor([math.sqrt(trace.rounds) for trace in evidence.traces])
    noise = 1.0 if single else float(os.environ.get("FITN", 0.5))
    for step in range(STEPS):
        inputs = prototypes[chosen] + noise * residuals[evidence.draw(len(residuals), len(chosen))]
        cosines = [
            torch.cosine_similarity(
                scale * evidence.gradient(trace.model, inputs, targets[chosen]), scale * trace.gradient, 0
            )
            for trace, scale in zip(evidence.traces, scales, strict=True)
        ]
        fit = torch.stack(cosines) @ (weights / weights.sum()).to(scales[0])
        slopes = torch.autograd.grad(fit, [tensor for tensor, _ in moving], materialize_grads=True)
        with torch.no_grad():
            for (tensor, size), velocity, slope in zip(moving, velocities, slopes, strict=True):
                velocity.lerp_(torch.nn.functional.normalize(slope.reshape(len(slope), -1)).view_as(slope), 0.2)
                tensor += 0.3 * size * (1 + math.cos(math.pi * step / STEPS)) / 2 * velocity
            if evidence.learner.task.input_range:
                prototypes.clamp_(*evidence.learner.task.input_range)
    if not (best := max(cosine.item() for cosine in cosines)) >= LEAST_FIT:
        raise Unfit(f"the synthetic data does not explain its gradients (cosine {best:.2f})")
    return prototypes.detach(), targets.detach()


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
