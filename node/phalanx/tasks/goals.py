"""What is predicted from a table: classes, a number or survival. Each has its loss and its figures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.run.task_section import Column

RARE = 0.2
"""A class with a smaller share than this would seldom be the likelier of two."""
Metric = Callable[[Tensor, Tensor], float]


class Goal(ABC):
    outputs = 1
    """How many numbers a model gives for a row."""
    free = 1
    """How many of them it has to learn."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def losses(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        """The sum of several models' losses. `scores` is (models, folds, free, rows), and `counted` (folds, rows)."""

    @abstractmethod
    def metrics(self) -> dict[str, Metric]: ...

    def start(self) -> Tensor:
        """(free,): the best scores for a row of which nothing is known."""
        return torch.zeros(self.free)

    def widen(self, scores: Tensor) -> Tensor:
        """From (rows, free) to (rows, outputs)."""
        return scores


class Number(Goal):
    def __init__(self, label: Column) -> None:
        self._scale = label.scale

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)

    def losses(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        return ((scores[:, :, 0] - targets[:, 0]).square() * counted).sum() / len(targets) / 2

    def metrics(self) -> dict[str, Metric]:
        return {
            "rmse": lambda outputs, truth: self._scale * float((outputs - truth).square().mean().sqrt()),
            "r2": lambda outputs, truth: float(1 - (outputs - truth).square().mean() / truth.var(correction=0)),
        }


class Classes(Goal):
    def __init__(self, label: Column) -> None:
        assert label.categories
        self.outputs = self.free = len(label.categories)
        self.shares = [max(1e-6, share) for share in label.shares or [1 / self.outputs] * self.outputs]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets)

    def losses(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        own = scores.log_softmax(dim=2).gather(2, targets.expand(*scores.shape[:2], 1, -1))
        return -(own[:, :, 0] * counted).sum() / len(targets)

    def metrics(self) -> dict[str, Metric]:
        return {}

    def start(self) -> Tensor:
        return torch.tensor(self.shares).log()


class TwoClasses(Classes):
    """The class that is looked for is a rare one, and otherwise the second, such as "yes" or 1."""

    def __init__(self, label: Column) -> None:
        super().__init__(label)
        self.free, self.sought = 1, int(self.shares[0] >= RARE * sum(self.shares))
        self.share = self.shares[self.sought] / sum(self.shares)
        self.rare = self.share < RARE

    def losses(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        signs = 1 - 2 * (targets == self.sought).float()
        return (functional.softplus(scores[:, :, 0] * signs) * counted).sum() / len(targets)

    def metrics(self) -> dict[str, Metric]:
        """They are given outputs whose greater is the prediction."""

        def share(of: Tensor, among: Tensor) -> float:
            return float(of[among].float().mean())

        sought = self.sought
        return {
            "average precision": lambda outputs, truth: average_precision(self.margin(outputs), truth == sought),
            "recall": lambda outputs, truth: share(self.margin(outputs) > 0, truth == sought),
            "precision": lambda outputs, truth: share(truth == sought, self.margin(outputs) > 0),
        }

    def start(self) -> Tensor:
        return torch.tensor([logit(self.share)])

    def widen(self, scores: Tensor) -> Tensor:
        return functional.pad(scores, (self.sought, 1 - self.sought))

    def auroc(self, outputs: Tensor, targets: Tensor) -> float:
        """It is the concordance, where the class that is looked for has its event first."""
        positive = targets == self.sought
        return concordance(self.margin(outputs), (~positive).float(), positive)

    def margin(self, outputs: Tensor) -> Tensor:
        """The log odds of the class that is looked for."""
        return outputs[:, self.sought] - outputs[:, 1 - self.sought]


class Survival(Goal):
    """Cox's partial likelihood, with Breslow's ties. Targets are (time, event).

    A row is compared only with others of its batch, and so of its site: each site has a baseline hazard of its own.
    """

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.losses(outputs.T[None, None], targets, torch.ones_like(outputs.T))

    def losses(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        earliness, order = (-targets[:, 0]).sort()
        risks, counted = scores[:, :, 0, order], counted[:, order]
        at_risk = (risks - 30 * (1 - counted)).logcumsumexp(dim=-1)
        at_risk = at_risk[..., torch.searchsorted(earliness, earliness, right=True) - 1]
        return ((at_risk - risks) * counted * targets[order, 1]).sum() / len(targets)

    def metrics(self) -> dict[str, Metric]:
        return {"c-index": lambda outputs, truth: concordance(outputs[:, 0], truth[:, 0], truth[:, 1] > 0)}


def of(label: Column, survival: bool) -> Goal:
    if survival:
        return Survival()
    return Number(label) if not label.categories else (TwoClasses if len(label.categories) == 2 else Classes)(label)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def average_precision(scores: Tensor, positive: Tensor) -> float:
    """The mean, over the positive rows, of the precision among all rows that score as high."""
    own = scores[positive].sort().values
    above = len(scores) - torch.searchsorted(scores.sort().values, own)
    return float(((len(own) - torch.searchsorted(own, own)).double() / above).mean())


def concordance(risks: Tensor, times: Tensor, events: Tensor) -> float:
    """Harrell's C: how often, of two rows, the one known to have its event first has the higher risk."""
    order = torch.argsort(~events, stable=True)
    order = order[times[order].argsort(stable=True)]
    risks, times, events = risks[order].contiguous(), times[order], events[order]
    # Each event is compared with the rows from `firsts` on: later ones, and those censored at the same time.
    moments = times[events]
    tied = torch.searchsorted(moments, moments, right=True) - torch.searchsorted(moments, moments)
    firsts, own = torch.searchsorted(times, moments) + tied, risks[events]
    right, block = 0.0, max(256, math.isqrt(8 * len(risks)))
    for start in range(0, len(risks), block):
        part = risks[start : start + block]
        whole, some = own[firsts <= start], (firsts > start) & (firsts < start + block)
        right += sum(float(torch.searchsorted(part.sort().values, whole, right=side).sum()) for side in (False, True))
        later = torch.arange(start, start + len(part)) >= firsts[some, None]
        right += float((((own[some, None] - part).sign() + 1) * later).sum(dtype=torch.float64))
    pairs = int((len(risks) - firsts).sum())
    return right / (2 * pairs) if pairs else math.nan
