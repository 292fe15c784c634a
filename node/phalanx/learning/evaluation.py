"""Scoring a model on a task's test data."""

import math
from dataclasses import dataclass, field

import torch

from phalanx.learning import batches
from phalanx.learning.learner import Learner

BATCH = 256


@dataclass(frozen=True)
class Score:
    """None stands for "not measured": there is no test data, or the targets are not class numbers."""

    loss: float | None = None
    accuracy: float | None = None
    recall: dict[int, float] = field(default_factory=dict)


@torch.no_grad()
def evaluate(learner: Learner, limit: float = math.inf) -> Score:
    """Score the current model on the test data, stopping after the batch that reaches `limit` rows."""
    task = learner.task
    if task.test is None:
        return Score()
    learner.flat.refresh()
    modes = [(module, module.training) for module in task.model.modules()]
    task.model.eval()
    rows, loss, labels, guesses = 0, 0.0, [], []
    for inputs, targets in batches.once(task.test, BATCH):
        outputs = task.model(inputs)
        rows += len(targets)
        loss += task.loss(outputs, targets).item() * len(targets)
        if not targets.is_floating_point() and outputs.ndim == 2 and targets.ndim == 1 and outputs.shape[1] > 1:
            labels.append(targets)
            guesses.append(outputs.argmax(dim=1))
        if rows >= limit:
            break
    for module, training in modes:
        module.training = training
    mean_loss = loss / rows if rows and math.isfinite(loss) else None
    if not labels:
        return Score(mean_loss)
    truth = torch.cat(labels)
    right = (torch.cat(guesses) == truth).double()
    recall = {label: right[truth == label].mean().item() for label in truth.unique().tolist()}
    return Score(mean_loss, right.mean().item(), recall)
