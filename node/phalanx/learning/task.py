"""What a user hands to Phalanx: a model, data and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from phalanx.errors import PhalanxError

Data = Dataset[Any] | DataLoader[Any]


@dataclass(frozen=True)
class NodeInfo:
    """Which node a task is built for: number `index`, from 0, of the `count` that hold data."""

    name: str
    index: int
    count: int


@dataclass(frozen=True)
class Task:
    """One node's learning problem.

    `train` and `test` give `(inputs, targets)` pairs, and `loss(model(inputs), targets)` is a batch's
    mean loss. Every node must build the same model with the same initial values.
    """

    model: nn.Module
    train: Data
    test: Data | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise PhalanxError(f"Task.model must be a torch.nn.Module, not {type(self.model).__name__}")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise PhalanxError("Task.model has no trainable parameter")
