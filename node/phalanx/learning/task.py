"""What a user hands to Phalanx: a model, data and a loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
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

    `train` and `test` give `(inputs, ..., targets)` tuples, or dicts whose other entries than "labels" are
    the model's keyword arguments. Every node must build the same model with the same initial values.
    """

    model: nn.Module
    train: Data
    test: Data | None = None
    loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy
    """`loss(outputs, targets)`: the mean over a batch."""
    metrics: Mapping[str, Callable[[Any, Any], float | Tensor]] = field(default_factory=dict)
    """Each is called once per evaluation, with the outputs and targets of all the test rows."""
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None
    """Makes the optimiser that takes the place of the run file's momentum SGD."""
    schedule: Callable[[int], float] | None = None
    """From the round number to a factor on the learning rate."""
    input_range: tuple[float, float] | None = None
    """The least and greatest value that an input can take. It helps fill-in."""
    about: Mapping[str, str] = field(default_factory=dict)
    """Notes to store in the header of the final model's file. Nodes whose "meaning" differs do not mix."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise PhalanxError(f"Task.model must be a torch.nn.Module, not {type(self.model).__name__}")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise PhalanxError("Task.model has no trainable parameter")
