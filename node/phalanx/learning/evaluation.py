"""Scoring a model on a task's test data."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.learning import batches
from phalanx.learning.learner import Learner

BATCH = 256
PROGRESS_ROWS = 2000
"""Evaluations before the last use about this many test rows."""


@dataclass(frozen=True)
class Score:
    """None stands for "not measured": there is no test data, or the targets are not classes."""

    loss: float | None = None
    accuracy: float | None = None
    recall: dict[int, float] = field(default_factory=dict)
    auroc: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)


@torch.no_grad()
def evaluate(learner: Learner, limit: float = math.inf) -> Score:
    """Score the current model on the test data, stopping after the batch that reaches `limit` rows."""
    task = learner.task
    if task.test is None:
        return Score()
    learner.flat.refresh()
    modes = [(module, module.training) for module in task.model.modules()]
    task.model.eval()
    rows, loss, kept = 0, 0.0, []
    for batch in batches.once(task.test, BATCH):
        batch = batch.to(learner.model.device)
        outputs, count = batch.through(task.model), len(batch.targets)
        rows, loss = rows + count, loss + task.loss(outputs, batch.targets).item() * count
        if isinstance(outputs, Tensor) and (task.metrics or outputs.ndim <= 2):
            kept.append((outputs.float().cpu(), batch.targets.cpu()))
        if rows >= limit:
            break
    for module, training in modes:
        module.training = training
    mean_loss = _finite(loss / rows) if rows else None
    if not kept:
        return Score(mean_loss)
    outputs, targets = map(torch.cat, zip(*kept, strict=True))
    metrics = {name: _finite(float(metric(outputs, targets))) for name, metric in task.metrics.items()}
    if outputs.numel() == targets.numel() == rows and ((targets == 0) | (targets == 1)).all():
        outputs, targets = _two_columns(outputs.view(-1), task.loss), targets.view(-1).long()
    if outputs.ndim != 2 or targets.ndim != 1 or targets.is_floating_point() or outputs.shape[1] < 2:
        return Score(mean_loss, metrics=metrics)
    right = (outputs.argmax(dim=1) == targets).double()
    recall = {label: right[targets == label].mean().item() for label in targets.unique().tolist()}
    auroc = _auroc(outputs[:, 1] - outputs[:, 0], targets == 1) if outputs.shape[1] == len(recall) == 2 else None
    return Score(mean_loss, right.mean().item(), recall, auroc, metrics)


def _two_columns(scores: Tensor, loss: object) -> Tensor:
    """One output for a yes-or-no target is a logit if the loss says so, and otherwise a probability."""
    logits = loss is torch.nn.functional.binary_cross_entropy_with_logits or isinstance(
        loss, torch.nn.BCEWithLogitsLoss
    )
    logits = logits or bool(((scores < 0) | (scores > 1)).any())
    return torch.stack([torch.full_like(scores, 0.0 if logits else 0.5), scores], dim=1)


def _auroc(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive row outscores a negative one, a tie counting half."""
    negatives = scores[~positive].sort().values
    below = sum(torch.searchsorted(negatives, scores[positive], right=right).double() for right in (False, True))
    return float(torch.as_tensor(below).mean()) / (2 * len(negatives))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
