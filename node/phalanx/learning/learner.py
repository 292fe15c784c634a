"""The local half of a round. An algorithm is a subclass that says how to descend, and perhaps how to mix."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.optim import Optimizer

from phalanx.aggregation.rule import Neighbour, Rule, Verdicts
from phalanx.learning import batches, lazy, packing, parts
from phalanx.learning.batches import Batch
from phalanx.learning.flat import FlatModel, like
from phalanx.learning.local import LocalState
from phalanx.learning.moments import SharedMoment
from phalanx.learning.objective import Objective, Outcome
from phalanx.learning.task import Task
from phalanx.run.config import Training


class Learner(ABC):
    """`model` and `half` are whole vectors, as `FlatModel` lays them out.

    `x`, `h` and `momentum` cover their trainable part, and are the paper's x, x^(t+1/2) and m.
    """

    default_steps = 1
    synchronous = True
    """Whether a round waits for every neighbour."""
    outer_momentum = False
    """Whether several local steps get momentum across rounds, unless the run file says otherwise."""
    own_loop = False
    """Whether the user's code takes the steps."""
    planned_steps = 0
    """How many it will take, if it has said so."""

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        self.task, self.training, self.seed = task, training, seed
        self.objective = Objective(task)
        self.settle()
        may_unfreeze = bool(self.own_loop or task.schedule or task.step)
        self.flat = FlatModel(self.objective, parts.divide(self.objective, task.local, task.unfreezes, may_unfreeze))
        self.local = LocalState(self.flat)
        self.moment = SharedMoment(self.flat)
        self.model = self.flat.vector
        self.half = self.model.clone()
        self.x, self.h = self.model[: self.flat.size], self.half[: self.flat.size]
        self.before = self.x
        """Where the data alone moved the model from. The rule takes its scale from `before − h`."""
        self.momentum = torch.zeros_like(self.x)
        self.momenta = self.flat.split(self.momentum)
        self.usual_steps = training.local_steps or self.default_steps
        self.steps, self.stretch = self.usual_steps, 1.0
        """This round's local steps, and the factor on the change that they make."""
        self.step_scale = 1.0
        """A factor on the learning rate, for a site that mixes with more weight than its rows earn."""
        self._moment, self._each_step = 0, False
        """What the schedule is asked about first in this round, and whether it is asked again for each step."""
        self.lr = training.lr
        self.loss = math.nan
        self.moving: set[str] = set()
        """The buffers that the data has been seen to change."""
        self.batch: Batch | None = None
        self.prepared: tuple[float, Sequence[Tensor]] | None = None
        """A loss and gradients for `batch` that someone else has computed, along with other learners'."""
        self._idle: list[tuple[int, Tensor, Tensor]] = []
        """The parameters that had no gradient in the last step, with their values and momenta before it."""
        self.seek(0)

    def settle(self) -> None:
        """Give the objective all its parameters, before they are laid out."""
        device = next(self.task.model.parameters()).device
        for part in self.objective.children():
            if part is not self.task.model:
                part.to(device)
        lazy.materialise(self.objective, self.task.train, self.training.batch_size, self.seed[0])

    @abstractmethod
    def descend(self) -> None:
        """Write `h`, and leave `x` as it was."""

    def mix(self, rule: Rule, neighbours: Sequence[Neighbour]) -> Verdicts:
        """Write `x`, from `h` and the trainable part of the neighbours' half-steps."""
        return rule.mix(self.h, neighbours, self.before, self.x, self.loss_at if self.batch else None)

    def pace(self, steps: int | None, stretch: float = 1.0) -> None:
        """Set the local steps of the rounds to come, and the factor on their change. None gives the usual number."""
        self.steps, self.stretch = steps or self.usual_steps, stretch

    def step(self, round: int = 0, position: int | None = None) -> bool:
        """Write `half`. Returns False, with `half` equal to `model`, if the step would not have been finite.

        The schedule is asked about `round`, or about each local step if the steps before them are given as `position`.
        """
        self.flat.refresh()
        self._moment, self._each_step = round if position is None else position, position is not None
        self._schedule(self._moment)
        local = [each.detach().clone() for each in self.local.moving()] if self.task.local else []
        self.descend()
        self._undo_idle(self.h)
        self._rescale()
        self.flat.collect_buffers(self.half)
        sound = math.isfinite(self.loss) and math.isfinite(self.half.sum())
        if sound and (not local or all(each.isfinite().all() for each in self.local.moving())):
            return True
        for tensor, before in zip(self.local.moving(), local, strict=True):
            tensor.data.copy_(before)
        self.forget_momentum()
        self.rest()
        return False

    def local_steps(self) -> Iterator[int]:
        """Count this round's steps, with `lr` set for each. A stretched step stands for several of the schedule's."""
        for index in range(self.steps):
            if index and self._each_step:
                self._schedule(self._moment + int(index * self.stretch))
            yield index

    def adaptive(self) -> Optimizer | None:
        """The optimiser whose second moment, if it keeps one, the sites may share."""
        return None

    def _rescale(self) -> None:
        """Make the change h − x what it would be with the shared second moment, and with every step taken."""
        if self.moment.factors is not None:
            torch.lerp(self.x, self.h, self.moment.factors, out=self.h)
        if (scale := self.stretch * self.step_scale / self.rate_scale) != 1:
            for vector in (self.h,) if self.before is self.x else (self.h, self.before):
                torch.lerp(self.x, vector, scale, out=vector)

    @property
    def rate_scale(self) -> float:
        """`step_scale`, unless the rate is the user's loop's or also moves local parts. Then the change is scaled."""
        return 1.0 if self.own_loop or self.task.local else self.step_scale

    def _schedule(self, moment: int) -> None:
        self.lr = self.training.lr * self.rate_scale * (self.task.schedule(moment) if self.task.schedule else 1.0)

    def rest(self) -> None:
        """Take no step."""
        self.half.copy_(self.model)
        self.before.copy_(self.x)

    def layout(self) -> str:
        """A digest of what the vector's values stand for. Only nodes that agree on it may mix."""
        return hashlib.sha256((self.flat.layout() + self.task.about.get("meaning", "")).encode()).hexdigest()

    def forget_momentum(self) -> None:
        self.momentum.zero_()
        self.local.forget_momentum()

    def seek(self, position: int) -> None:
        """Go on as if `position` batches had been used."""
        self.position = position
        self._batches = batches.endless(self.task.train, self.training.batch_size, self.seed, position)

    def next_batch(self) -> Batch:
        self.position += 1
        self.batch = self.ready(next(self._batches))
        return self.batch

    def sample(self, rows: int) -> Batch:
        """Training rows for fill-in, drawn without disturbing the order of batches."""
        return batches.sample(self.task.train, rows, (*self.seed, 2), self.ready)

    def ready(self, batch: Batch) -> Batch:
        """`batch` on the model's device, and in the form that the model takes."""
        return self.objective.fit(batch.to(self.model.device))

    def gradients(self) -> Sequence[Tensor]:
        """At `x`, on the next batch, in float32 and shaped like the parameters. Weight decay is not in them."""
        if self.prepared:
            (self.loss, gradients), self.prepared = self.prepared, None
            return gradients
        self._undo_idle(self.x)
        self.flat.refresh(buffers=False)
        self.loss = self.backward(self.next_batch()).item()
        if self.local.parameters:
            self.local.descend(self.training, self.lr)
        gradients = []
        for index, (gradient, view) in enumerate(zip(self.flat.take_gradients(), self.flat.views, strict=True)):
            if gradient is None:
                self._idle.append((index, view.clone(), self.momenta[index].clone()))
                gradient = torch.zeros_like(view)
            gradients.append(gradient if gradient.device == view.device else gradient.to(view.device))
        return gradients

    def backward(self, batch: Batch) -> Tensor:
        """The loss of `batch`, with its gradients left in the parameters' `grad` as a plain loop leaves them."""
        for parameter in *self.flat.parameters, *self.local.parameters:
            parameter.grad = None
        loss = self.objective.forward(batch).loss
        loss.backward()
        self.flat.collect_parameters()
        return loss.detach()

    def _undo_idle(self, vector: Tensor) -> None:
        """As in torch's optimisers, neither momentum nor weight decay moves a parameter that has no gradient."""
        if self._idle:
            views = self.flat.split(vector)
            for index, value, momentum in self._idle:
                views[index].copy_(value)
                self.momenta[index].copy_(momentum)
            self._idle.clear()

    def outcome_at(self, x: Tensor, batch: Batch) -> Outcome:
        outcome: Outcome = functional_call(self.objective, self._values_at(x), (batch,))
        return outcome

    def outputs_at(self, x: Tensor, batch: Batch) -> Any:
        """The outputs of the model with other trainable values. `batch` needs no targets."""
        values = {path[6:]: each for path, each in self._values_at(x).items() if path.startswith("model.")}
        return batch.through(lambda *inputs, **named: functional_call(self.task.model, values, inputs, named))

    def _values_at(self, x: Tensor) -> dict[str, Tensor]:
        """Copies, because a forward pass may change its buffers and even its parameters in place."""
        values = {path: buffer.clone() for path, buffer in self.objective.named_buffers()}
        for path, view, parameter in zip(self.flat.paths, self.flat.split(x), self.flat.parameters, strict=True):
            values[path] = like(view, parameter).to(parameter.device, parameter.dtype, copy=True)
        return values

    @torch.no_grad()
    def loss_at(self, x: Tensor) -> float:
        assert self.batch
        return float(self.outcome_at(x, self.batch).loss)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What a checkpoint must hold: tensors, not yet copied, and JSON values."""
        flat, tensors = self.flat, {"model": self.model, "momentum": self.momentum}
        return tensors, {
            "position": self.position,
            "local": packing.pack_each(self.local.state(), tensors),
            "dormant": sorted(flat.dormant),
            "frozen": [index for index, each in enumerate(flat.parameters) if not each.requires_grad],
        }

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.model.copy_(tensors["model"])
        self.momentum.copy_(tensors["momentum"])
        self.local.restore(packing.unpack_each(values.get("local", {}), tensors))
        if "frozen" in values:
            # The code that froze or unfroze a layer at some earlier round will not run again.
            self.flat.dormant = set(values["dormant"])
            for index, parameter in enumerate(self.flat.parameters):
                parameter.requires_grad_(index not in values["frozen"])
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
