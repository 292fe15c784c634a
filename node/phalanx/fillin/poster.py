"""The methods of the poster by Stępka, Trębacz, Gisolfi, Miller and Dubrawski.

Each starts from uniform inputs and labels, and optimises the inputs against the lost peer's last model.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.fillin.evidence import Evidence

ROWS = 64
STEPS = 100
RATE = {"ibe": 0.2, "dlg": 0.01, "cpl": 0.01}
"""Adam's step, as a share of the input range. Each is the best of 0.01, 0.05 and 0.2."""
PRIOR = 1.0
OUTPUT_TERM = 1.0


def random(evidence: Evidence) -> tuple[Tensor, Tensor]:
    low, high = _range(evidence)
    inputs = low + (high - low) * torch.rand(ROWS, *evidence.inputs.shape[1:], generator=evidence.generator)
    known, classes = evidence.targets, evidence.classes
    targets = evidence.draw(classes, ROWS) if classes else known[evidence.draw(len(known), ROWS)]
    return inputs.to(evidence.inputs), targets.to(known)


def ibe(evidence: Evidence) -> tuple[Tensor, Tensor]:
    """Implicit bias exploitation: find inputs on which the last model has no loss."""
    last = last_model(evidence)
    return _optimise(evidence, "ibe", lambda x, y: evidence.loss(last, x, y))


def dlg(evidence: Evidence) -> tuple[Tensor, Tensor]:
    """Deep leakage from gradients: find inputs whose gradient is the peer's last update."""
    return _optimise(evidence, "dlg", lambda x, y: _mismatch(evidence, x, y))


def cpl(evidence: Evidence) -> tuple[Tensor, Tensor]:
    """Client privacy leakage: DLG, plus a term that asks the last model's outputs to equal the labels."""
    last, classes = last_model(evidence), evidence.classes

    def objective(inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = evidence.outputs(last, inputs).float().view(ROWS, -1)
        if outputs.shape[1] == classes:
            error = outputs.softmax(dim=1) - torch.nn.functional.one_hot(targets, outputs.shape[1])
        else:
            error = outputs - targets.view(ROWS, -1)
        return _mismatch(evidence, inputs, targets) + OUTPUT_TERM * error.square().sum() / ROWS

    return _optimise(evidence, "cpl", objective)


def last_model(evidence: Evidence) -> Tensor:
    trace, learner = evidence.with_traces().traces[-1], evidence.learner
    return trace.model - learner.lr * learner.steps * trace.gradient


def _mismatch(evidence: Evidence, inputs: Tensor, targets: Tensor) -> Tensor:
    trace = evidence.with_traces().traces[-1]
    # Relative to the target's size, so that one weight for the other terms suits every model.
    return (
        evidence.gradient(trace.model, inputs, targets) - trace.gradient
    ).square().sum() / trace.gradient.square().sum()


def _range(evidence: Evidence) -> tuple[float, float]:
    return evidence.learner.task.input_range or (float(evidence.inputs.min()), float(evidence.inputs.max()))


def _optimise(evidence: Evidence, method: str, objective: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    (inputs, targets), (low, high) = random(evidence), _range(evidence)
    optimizer = torch.optim.Adam([inputs.requires_grad_()], RATE[method] * (high - low))
    for _ in range(STEPS):
        optimizer.zero_grad()
        prior = ((inputs - high).relu() + (low - inputs).relu()).sum() / ROWS
        (objective(inputs, targets) + PRIOR * prior).backward()
        optimizer.step()
    return inputs.detach(), targets
