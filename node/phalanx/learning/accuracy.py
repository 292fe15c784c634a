"""Counting right and wrong classes, one batch at a time."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.learning.objective import Outcome

IGNORED = -100
"""The label that torch's losses skip unless told otherwise."""
MOST_SCORES = 2**22
"""The AUROC needs every row's score, and is given up beyond this many."""
REGRESSIONS = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


class Classes(NamedTuple):
    scores: Tensor
    """With the classes along dimension 1."""
    labels: Tensor
    ignored: int

    def counted(self) -> Tensor:
        return (self.labels != self.ignored) & (self.labels >= 0) & (self.labels < self.scores.shape[1])


class Witness(TorchFunctionMode):
    """Notes what a loss hands to cross-entropy: how it shifts or reshapes the outputs, and which label it ignores."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Classes] = []
        self.logits = False
        self.fits: list[tuple[Tensor, Tensor]] = []
        """The predictions and targets that it hands to a regression's loss."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            self.calls.append(Classes(args[0].detach(), args[1], kwargs.get("ignore_index", IGNORED)))
        if func in REGRESSIONS and len(args) > 1 and args[0].shape == args[1].shape:
            self.fits.append((args[0].detach(), args[1].detach()))
        self.logits |= func is functional.binary_cross_entropy_with_logits
        return func(*args, **kwargs)

    def classes(self, outcome: Outcome, has_head: bool) -> Classes | None:
        """The scores and labels of a batch, if its targets are classes. `has_head`: the loss has parameters."""
        _, outputs, targets = outcome
        calls = [call for call in self.calls if call.scores.ndim > 1 and call.scores.shape[1] > 1]
        if len(calls) == 1:
            # A loss may temper or shift the scores for training's sake, and predictions are made without that.
            same = isinstance(outputs, Tensor) and outputs.shape == calls[0].scores.shape and outputs.ndim != 3
            return calls[0]._replace(scores=outputs.detach()) if same and not has_head else calls[0]
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or targets.is_floating_point():
            return None
        labels = targets.squeeze(1) if targets.ndim == outputs.ndim > 3 else targets
        # In three dimensions only the loss could tell whether the classes come second or last.
        if outputs.ndim in (0, 1, 3) or outputs.shape[1] < 2 or outputs[:, 0].shape != labels.shape:
            return None
        return Classes(outputs.detach(), labels, calls[0].ignored if calls else IGNORED)


class Tally:
    def __init__(self) -> None:
        self.rows, self.guesses, self._right = Counter[int](), Counter[int](), Counter[int]()
        self._margins: list[tuple[Tensor, Tensor]] = []
        """With two classes: each row's score for the second, and whether it has that class."""
        self._single: list[tuple[Tensor, Tensor]] | None = []
        """The same, for as long as every row has one output and a target of 0 or 1."""
        self._logits = False

    def add(self, outcome: Outcome, classes: Classes | None, logits: bool) -> None:
        self._logits |= logits
        _, outputs, targets = outcome
        if classes:
            counted = classes.counted()
            labels = classes.labels[counted]
            self._count(classes.scores.argmax(dim=1)[counted], labels)
            if classes.scores.shape[1:] == (2,) and self.rows.total() <= MOST_SCORES:
                scores = classes.scores[counted].float()
                self._margins.append(((scores[:, 1] - scores[:, 0]).cpu(), (labels == 1).cpu()))
        elif self._single is not None and _yes_or_no(outputs, targets):
            self._single.append((outputs.detach().float().flatten().cpu(), (targets == 1).flatten().cpu()))
        else:
            self._single = None

    def result(self) -> tuple[float | None, dict[int, float], float | None, float | None]:
        """The accuracy, each class's recall, the AUROC and the average precision."""
        if self._single and not self.rows:
            scores, positive = map(torch.cat, zip(*self._single, strict=True))
            # One output is a logit if the loss says so or if it leaves [0, 1], and otherwise a probability.
            logits = self._logits or bool(((scores < 0) | (scores > 1)).any())
            self._count((scores > (0.0 if logits else 0.5)).long(), positive.long())
            self._margins = self._single
        if not (rows := self.rows.total()):
            return None, {}, None, None
        recall = {label: self._right[label] / count for label, count in sorted(self.rows.items())}
        whole = len(recall) == 2 and sum(len(scores) for scores, _ in self._margins) == rows
        if not whole or (ranked := [*map(torch.cat, zip(*self._margins, strict=True))])[0].isnan().any():
            return self._right.total() / rows, recall, None, None
        return self._right.total() / rows, recall, _auroc(*ranked), _average_precision(*ranked)

    def _count(self, guesses: Tensor, labels: Tensor) -> None:
        for counter, chosen in (self.rows, labels), (self.guesses, guesses), (self._right, labels[guesses == labels]):
            found, counts = chosen.unique(return_counts=True)
            counter.update(dict(zip(map(int, found.tolist()), counts.tolist(), strict=True)))


class Errors:
    """A regression's squared error, beside that of the best constant."""

    def __init__(self) -> None:
        self._count, self._error, self._mean, self._squares = 0, 0.0, 0.0, 0.0

    def add(self, fits: list[tuple[Tensor, Tensor]]) -> None:
        if len(fits) != 1 or not fits[0][1].numel() or fits[0][1].is_complex():
            return
        outputs, targets = (each.cpu().double() for each in fits[0])
        count, shift = targets.numel(), float(targets.mean()) - self._mean
        self._error += float((outputs - targets).square().sum().nan_to_num(math.inf))
        self._squares += count * (float(targets.var(correction=0)) + shift**2 * self._count / (self._count + count))
        self._count += count
        self._mean += shift * count / self._count

    def result(self) -> list[float] | None:
        if not self._count or not math.isfinite(self._squares):
            return None
        return [min(1e99, self._error / self._count), self._mean, self._squares / self._count]


def _yes_or_no(outputs: Any, targets: Any) -> bool:
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and 0 < outputs.ndim <= 2 and targets.ndim):
        return False
    return outputs.numel() == targets.numel() == len(targets) and bool(((targets == 0) | (targets == 1)).all())


def _auroc(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive row outscores a negative one, a tie counting half."""
    negatives = scores[~positive].sort().values
    below = sum(torch.searchsorted(negatives, scores[positive], right=right).double() for right in (False, True))
    return float(torch.as_tensor(below).mean()) / (2 * len(negatives))


def _average_precision(scores: Tensor, positive: Tensor) -> float:
    """The mean, over the rows of the rarer class, of the precision among all rows that score at least as high."""
    if 2 * int(positive.sum()) > len(positive):
        scores, positive = -scores, ~positive
    rare = scores[positive]
    found, flagged = (len(each) - torch.searchsorted(each.sort().values, rare) for each in (rare, scores))
    return float((found.double() / flagged).mean())
