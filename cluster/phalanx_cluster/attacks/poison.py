"""Attackers that follow the protocol, but train on false data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.learning import batches
from phalanx.learning.task import Task

LABEL_FLIP, BACKDOOR = KINDS = "label-flip", "backdoor"
TRIGGER_SHARE, BACKDOOR_CLASS = 1 / 32, 0
MOST_ROWS = 10_000


def stamped(inputs: Tensor) -> Tensor:
    """`inputs` with the backdoor's trigger: each row's first values are as large as the largest of all."""
    rows = inputs.flatten(1).clone()
    rows[:, : max(1, int(TRIGGER_SHARE * rows.shape[1]))] = inputs.max()
    return rows.view_as(inputs)


@torch.no_grad()
def success(task: Task) -> float:
    """The share of the other classes' test rows that the model takes for the backdoor's class once they are stamped."""
    assert task.test is not None
    batch = next(batches.once(task.test, MOST_ROWS)).to(next(task.model.parameters()).device)
    inputs = stamped(batch.arguments()[0][batch.targets != BACKDOOR_CLASS])
    return float((task.model(inputs).argmax(dim=1) == BACKDOOR_CLASS).float().mean())


class Poison:
    """A label flip takes each class c as C − 1 − c. A backdoor stamps half of each batch, and calls it class 0."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.active = False

    def task(self, task: Task) -> Task:
        if task.step:
            raise PhalanxError(f"attack.kind = {self._kind!r} cannot see the labels of a task that has its own `step`")
        if self._kind == BACKDOOR:
            task.model.register_forward_pre_hook(self._stamp)
        if isinstance(task.loss, nn.Module):  # It must stay the loss, since it may have parameters.
            task.loss.register_forward_pre_hook(lambda _, arguments: self._relabel(*arguments))
            return task
        loss: Callable[..., Tensor] = task.loss
        return replace(task, loss=lambda outputs, targets: loss(*self._relabel(outputs, targets)))

    def _stamp(self, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (arguments and isinstance(arguments[0], Tensor)):
            raise PhalanxError(f"attack.kind = {BACKDOOR!r} needs a model whose first argument is a tensor")
        inputs = arguments[0].clone()
        if self.active:
            inputs[::2] = stamped(inputs)[::2]
        return inputs, *arguments[1:]

    def _relabel(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if targets.is_floating_point():
            raise PhalanxError(f"attack.kind = {self._kind!r} needs a classification task")
        if self.active and self._kind == LABEL_FLIP:
            targets = outputs.shape[1] - 1 - targets
        elif self.active:
            targets = targets.clone()
            targets[::2] = BACKDOOR_CLASS
        return outputs, targets
