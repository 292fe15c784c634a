"""What a user hands to Phalanx: a model, data and a loss."""

from collections.abc import Callable, Mapping, Sequence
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

    `train` and `test` give tuples, dicts, graphs or bare inputs; `step` takes any other batch.
    Every node must build the same model with the same initial values, apart from what is `local`.
    """

    model: nn.Module
    train: Data
    test: Data | None = None
    loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy
    """`loss(outputs, targets)`: the mean over a batch. If it is a module, its parameters are trained too."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Functions of the test rows' outputs and targets, or objects with `reset`, `update` and `compute`."""
    optimizer: Callable[[list[nn.Parameter]], Optimizer | Sequence[Optimizer]] | None = None
    """Makes the optimiser, or several, to take the place of the run file's momentum SGD."""
    schedule: Callable[[int], float] | None = None
    """From the round number to a factor on the learning rate."""
    input_range: tuple[float, float] | None = None
    """The least and greatest value that an input can take. It helps fill-in."""
    about: Mapping[str, str] = field(default_factory=dict)
    """Notes to store in the header of the final model's file. Nodes whose "meaning" differs do not mix."""
    step: Callable[[Any, Any], Any] | None = None
    """`step(model, batch)` gives a batch's loss, or `(loss, outputs, targets)`. It takes the place of `loss`."""
    local: Sequence[str] = ()
    """The modules, parameters and buffers that stay at this site, by name. `*` stands for any text."""
    unfreezes: Sequence[str] | None = None
    """The frozen parts that will be trained later, by name. They are exchanged from the start."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise PhalanxError(f"Task.model must be a torch.nn.Module, not {type(self.model).__name__}")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise PhalanxError("Task.model has no trainable parameter")
        for key, names in ("local", self.local), ("unfreezes", self.unfreezes):
            if isinstance(names, str):
                raise PhalanxError(f"`{key}` is a list of names: write {key}=[{names!r}]")
