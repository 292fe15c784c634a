"""The local half of a round. An algorithm is a subclass that says how to descend, and perhaps how to mix."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from phalanx.aggregation.rule import Neighbour, Rule, Verdicts
from phalanx.learning import batches
from phalanx.learning.batches import Batch
from phalanx.learning.flat import FlatModel
from phalanx.learning.task import Task
from phalanx.run.config import Training


class Learner(ABC):
    """`model` and `half` are whole vectors, as `FlatModel` lays them out.

    `x`, `h` and `momentum` cover their trainable part, and are the paper's x, x^(t+1/2) and m.
    """

    default_steps = 1
    synchronous = True
    """Whether a round waits for every neighbour."""

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        self.task, self.training, self.seed = task, training, seed
        self.flat = FlatModel(task.model)
        self.model = self.flat.vector
        self.half = self.model.clone()
        self.x, self.h = self.model[: self.flat.size], self.half[: self.flat.size]
        self.before = self.x
        """Where the data alone moved the model from. The rule takes its scale from `before − h`."""
        self.momentum = torch.zeros_like(self.x)
        self.momenta = self.flat.split(self.momentum)
        self.steps = training.local_steps or self.default_steps
        self.lr = training.lr
        self.loss = math.nan
        self.moving: set[str] = set()
        """The buffers that the data has been seen to change."""
        self.batch: Batch | None = None
        self.prepared: tuple[float, Sequence[Tensor]] | None = None
        """A loss and gradients for `batch` that someone else has computed, along with other learners'."""
        self.seek(0)

    @abstractmethod
    def descend(self) -> None:
        """Write `h`, and leave `x` as it was."""

    def mix(self, rule: Rule, neighbours: Sequence[Neighbour]) -> Verdicts:
        """Write `x`, from `h` and the trainable part of the neighbours' half-steps."""
        return rule.mix(self.h, neighbours, self.before, self.x, self.loss_at if self.batch else None)

    def step(self, round: int = 0) -> bool:
        """Write `half`. Returns False, with `half` equal to `model`, if the step would not have been finite."""
        self.lr = self.training.lr * (self.task.schedule(round) if self.task.schedule else 1.0)
        self.flat.refresh()
        self.descend()
        self.flat.collect_buffers(self.half)
        if math.isfinite(self.loss) and math.isfinite(self.half.sum()):
            return True
        self.forget_momentum()
        self.rest()
        return False

    def rest(self) -> None:
        """Take no step."""
        self.half.copy_(self.model)
        self.before.copy_(self.x)

    def layout(self) -> str:
        """A digest of what the vector's values stand for. Only nodes that agree on it may mix."""
        return hashlib.sha256((self.flat.layout() + self.task.about.get("meaning", "")).encode()).hexdigest()

    def forget_momentum(self) -> None:
        self.momentum.zero_()

    def seek(self, position: int) -> None:
        """Go on as if `position` batches had been used."""
        self.position = position
        self._batches = batches.endless(self.task.train, self.training.batch_size, self.seed, position)

    def next_batch(self) -> Batch:
        self.position += 1
        self.batch = next(self._batches).to(self.model.device)
        return self.batch

    def sample(self, rows: int) -> Batch:
        """Training rows for fill-in, drawn without disturbing the order of batches."""
        return batches.sample(self.task.train, rows, (*self.seed, 2)).to(self.model.device)

    def gradients(self) -> Sequence[Tensor]:
        """At `x`, on the next batch, in float32 and shaped like the parameters. Weight decay is not in them."""
        if self.prepared:
            (self.loss, gradients), self.prepared = self.prepared, None
            return gradients
        batch = self.next_batch()
        self.flat.refresh(buffers=False)
        loss = self.task.loss(batch.through(self.task.model), batch.targets)
        self.loss = loss.item()
        return self.differentiate(loss)

    def differentiate(self, value: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(value, self.flat.parameters, materialize_grads=True)
        return [
            each if each.dtype == torch.float32 and not each.is_sparse else each.to_dense().float()
            for each in gradients
        ]

    def outputs_at(self, x: Tensor, batch: Batch) -> Any:
        """The outputs of the model with other trainable values. Its own buffers are left alone."""
        values = {name: buffer.clone() for name, buffer in self.task.model.named_buffers()}
        for name, view, parameter in zip(self.flat.names, self.flat.split(x), self.flat.parameters, strict=True):
            values[name] = view.to(parameter.dtype)
        return batch.through(lambda *inputs, **named: functional_call(self.task.model, values, inputs, named))

    @torch.no_grad()
    def loss_at(self, x: Tensor) -> float:
        assert self.batch
        return float(self.task.loss(self.outputs_at(x, self.batch), self.batch.targets))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What a checkpoint must hold: tensors, not yet copied, and JSON values."""
        local = {
            f"buffer/{name}": each for name, each in self.task.model.named_buffers() if name not in self.flat.buffers
        }
        return {"model": self.model, "momentum": self.momentum, **local}, {"position": self.position}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        for name, tensor in Learner.state(self)[0].items():
            if name in tensors and tensors[name].shape == tensor.shape:
                tensor.copy_(tensors[name])
        self.flat.refresh()
        self.seek(values["position"])


class InPlace(Learner):
    """For algorithms whose local steps move the module's own parameters."""

    @abstractmethod
    def advance(self) -> None:
        """Move `x` by this round's local steps."""

    def descend(self) -> None:
        start = self.x.clone()
        self.advance()
        self.h.copy_(self.x)
        self.x.copy_(start)
