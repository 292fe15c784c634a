"""Local steps by the optimiser that a task brings, on the task's own parameters."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from phalanx.errors import PhalanxError
from phalanx.learning import packing, parts
from phalanx.learning.batches import Batch
from phalanx.learning.learner import InPlace
from phalanx.learning.several_optimizers import Several
from phalanx.learning.task import Task
from phalanx.run.config import Training


class OwnOptimizer(InPlace):
    outer_momentum = True

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        super().__init__(task, training, seed)
        self._fresh = copy.deepcopy(self.optimizer.state_dict()["state"])
        if self._fresh:
            self._load(copy.deepcopy(self._fresh))  # State that it makes at once, as Adagrad does, gains precision.
        self._settings = [dict(group) for group in self.optimizer.param_groups]
        self._takes_closure = "closure" in inspect.signature(self.optimizer.step).parameters
        self._waiting = set(self.flat.dormant)

    def settle(self) -> None:
        super().settle()
        assert self.task.optimizer
        made: Any = self.task.optimizer(parts.trainable(self.objective, self.task.unfreezes))
        if not all(hasattr(each, "param_groups") for each in (made if isinstance(made, list | tuple) else [made])):
            raise PhalanxError("Task.optimizer must return an optimiser or a list of them; put the rest in `schedule`")
        self.optimizer = cast(Optimizer, Several(made) if isinstance(made, list | tuple) else made)
        known = set(self.objective.parameters())
        self.objective.others.extend(each for each in held(self.optimizer) if each not in known and each.requires_grad)

    def advance(self) -> None:
        for _ in self.local_steps():
            self._admit_unfrozen()
            groups, factor = self.optimizer.param_groups, self.lr / self.training.lr
            scaled = [(group, group["lr"]) for group in groups if factor != 1 and group.get("lr") is not None]
            for group, rate in scaled:
                group["lr"] = rate * factor
            self._step(self.next_batch())
            for group, rate in scaled:
                group["lr"] = rate

    def adaptive(self) -> Optimizer:
        return self.optimizer

    def _admit_unfrozen(self) -> None:
        if woken := sorted(index for index in self._waiting if self.flat.parameters[index].requires_grad):
            self._waiting.difference_update(woken)
            known = set(held(self.optimizer))
            if new := [each for index in woken if (each := self.flat.parameters[index]) not in known]:
                self.optimizer.add_param_group({"params": new})

    def _step(self, batch: Batch) -> None:
        loss = self.backward(batch)
        self.loss = loss.item()
        if math.isfinite(self.loss):
            step: Callable[..., object] = self.optimizer.step
            with self.flat.precision(full=True):
                step(**{"closure": self._closure(batch, loss)} if self._takes_closure else {})
            self.flat.collect_parameters()

    def _closure(self, batch: Batch, loss: Tensor) -> Callable[[], Tensor]:
        """Most optimisers call it before they change anything, and then the gradients at hand will do.

        LBFGS calls it again and again, and SAM after it has moved the parameters.
        """

        def marks() -> list[tuple[int, int | None]]:
            return [(each._version, None if each.grad is None else each.grad._version) for each in self.flat.parameters]

        untouched = [marks()]

        def closure() -> Tensor:
            if untouched and untouched.pop() == marks():
                return loss
            with self.flat.precision(full=False), torch.enable_grad():
                return self.backward(batch)

        return closure

    def forget_momentum(self) -> None:
        self._load(copy.deepcopy(self._fresh))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, values = super().state()
        saved = self.optimizer.state_dict()
        slots = {
            f"optimizer/{index}/{slot}": each for index, own in saved["state"].items() for slot, each in own.items()
        }
        # Of the settings only what has changed is kept, so that a new rate in the task's code holds after a restart.
        for index, group in enumerate(self.optimizer.param_groups):
            first = self._settings[index] if index < len(self._settings) else {}
            changed = {key: each for key, each in group.items() if key != "params" and each is not first.get(key)}
            slots |= {f"group/{index}/{key}": each for key, each in changed.items()}
        places = {each: place for place, each in enumerate(self.objective.parameters())}
        added = [
            [places[each] for each in group["params"]] for group in self.optimizer.param_groups[len(self._settings) :]
        ]
        return tensors, values | {"optimizer": packing.pack_each(slots, tensors), "added groups": added}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        super().restore(tensors, values)
        every = list(self.objective.parameters())
        for places in values.get("added groups", [])[len(self.optimizer.param_groups) - len(self._settings) :]:
            self.optimizer.add_param_group({"params": [every[place] for place in places]})
        state: dict[int, dict[str, Any]] = {}
        for name, value in packing.unpack_each(values.get("optimizer", {}), tensors).items():
            if name.startswith("optimizer/"):
                _, index, slot = name.split("/", 2)
                state.setdefault(int(index), {})[slot] = value
            elif name.startswith("group/"):
                _, index, key = name.split("/", 2)
                self.optimizer.param_groups[int(index)][key] = value
        self._load(state)

    def _load(self, state: dict[int, Any]) -> None:
        with self.flat.precision(full=True):
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


def held(optimizer: Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]
