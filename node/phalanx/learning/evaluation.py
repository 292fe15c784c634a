"""Scoring a model on a task's test data, one batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from phalanx.errors import PhalanxError
from phalanx.learning import batches, modes
from phalanx.learning.accuracy import Errors, Tally, Witness
from phalanx.learning.batches import Batch
from phalanx.learning.learner import Learner
from phalanx.learning.metrics import Metrics
from phalanx.learning.objective import Outcome
from phalanx.learning.task import Data

BATCH = 256
BATCH_VALUES = 2**18
"""Large rows come fewer to a batch, down to as many as in training."""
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
    rows: int = 0
    counts: dict[int, int] = field(default_factory=dict)
    """How many labels each class has."""
    guesses: dict[int, int] = field(default_factory=dict)
    """How often each was predicted."""
    average_precision: float | None = None
    """With two classes, for the rarer one."""
    regression: list[float] | None = None
    """The mean squared error, and the targets' mean and variance, which is a constant's error."""


def evaluate(learner: Learner, limit: float = math.inf) -> Score:
    """Score the current model on the test data, stopping after the batch that reaches `limit` rows."""
    task = learner.task
    if task.test is None:
        return Score()
    learner.flat.refresh()
    tally, errors, metrics = Tally(), Errors(), Metrics(task.metrics, learner.model.device)
    has_head = any(not path.startswith("model.") for path in learner.flat.parts.shared | learner.flat.parts.local)
    rows, loss, weights = 0, 0.0, 0
    with modes.evaluating(learner.objective):
        for count, outcome, witness in _outcomes(learner, task.test):
            if task.metrics and outcome.outputs is None:
                raise PhalanxError("the task has `metrics`, so its `step` must return (loss, outputs, targets)")
            classes, weight, padding = witness.classes(outcome, has_head), count, None
            if classes and witness.calls:
                # Cross-entropy is a mean over the labels that it does not ignore, and a batch may have none.
                weight = int(classes.counted().sum())
                padding = classes.ignored if weight < classes.labels.numel() else None
            loss, weights = loss + (weight and weight * outcome.loss.item()), weights + weight
            tally.add(outcome, classes, witness.logits)
            errors.add(witness.fits)
            metrics.add(outcome.outputs, outcome.targets, count, padding)
            if (rows := rows + count) >= limit:
                break
    if not rows:
        return Score()
    accuracy, recall, auroc, precision = tally.result()
    mean_loss = loss / weights if weights and math.isfinite(loss) else None
    counts, guesses = dict(sorted(tally.rows.items())), dict(sorted(tally.guesses.items()))
    return Score(
        mean_loss, accuracy, recall, auroc, metrics.result(), rows, counts, guesses, precision, errors.result()
    )


def _outcomes(learner: Learner, data: Data) -> Iterator[tuple[int, Outcome, Witness]]:
    def run(batch: Batch, gradients: bool) -> tuple[int, Outcome, Witness]:
        with torch.set_grad_enabled(gradients):
            witness = Witness()
            return batch.rows(), learner.objective.forward(batch, witness), witness

    gradients = False
    for batch in map(learner.ready, batches.once(data, _batch_size(data, learner.training.batch_size))):
        try:
            result = run(batch, gradients)
        except RuntimeError as error:
            # A loss with derivatives in it, such as a force or a physical law, needs a graph even in evaluation.
            if gradients or "grad" not in str(error):
                raise
            result = run(batch, gradients := True)
        yield result


def _batch_size(data: Data, least: int) -> int:
    first = None if isinstance(data, DataLoader) else next(batches.once(data, 1), None)
    values = sum(leaf.numel() for leaf in tree_leaves(first and first.original) if isinstance(leaf, Tensor))
    return min(BATCH, max(least, BATCH_VALUES // max(1, values)))
