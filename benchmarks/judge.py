"""Scoring a rival's model with the code that scores Phalanx's."""

import math
from collections.abc import Iterable
from typing import Any

from rival_site import assign, trainable

from phalanx import tasks
from phalanx.learning import algorithms
from phalanx.learning.evaluation import Score, evaluate
from phalanx.run.config import Run


class Judge:
    def __init__(self, run: Run) -> None:
        self._learner = algorithms.create(tasks.build(run, run.members[0]), run.training, (run.seed, 0))

    def score(self, values: Iterable[Any], rows: float = math.inf) -> Score:
        assign(trainable(self._learner.objective), values)
        return evaluate(self._learner, rows)


def shortfall(score: Score, target: dict[str, float]) -> float:
    """How far `score` is from the target's `accuracy` or `loss`. Zero or less means that it is met."""
    if "accuracy" in target:
        return target["accuracy"] - (score.accuracy or 0.0)
    return math.inf if score.loss is None else score.loss - target["loss"]


def describe(score: Score, target: dict[str, float]) -> str:
    return f"{score.accuracy or 0:.2%}" if "accuracy" in target else f"loss {score.loss or math.nan:.3f}"
