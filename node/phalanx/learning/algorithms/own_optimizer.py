"""Local steps by the optimiser that a task brings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.learning.learner import InPlace
from phalanx.learning.task import Task
from phalanx.run.config import Training


class OwnOptimizer(InPlace):
    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        super().__init__(task, training, seed)
        assert task.optimizer
        # Half-precision parameters are updated through their float32 copies, or small steps would round away.
        self._masters = [
            parameter if parameter.dtype == torch.float32 else nn.Parameter(view)
            for parameter, view in zip(self.flat.parameters, self.flat.views, strict=True)
        ]
        self._optimizer = task.optimizer(self._masters)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def advance(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * self.lr / self.training.lr
        for _ in range(self.steps):
            for master, gradient in zip(self._masters, self.gradients(), strict=True):
                master.grad = gradient.contiguous()
            self._optimizer.step()

    def forget_momentum(self) -> None:
        self._optimizer.state.clear()

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, values = super().state()
        values["optimizer"] = {}
        for index, slots in self._optimizer.state_dict()["state"].items():
            for slot, value in slots.items():
                (tensors if isinstance(value, Tensor) else values["optimizer"])[f"optimizer/{index}/{slot}"] = value
        return tensors, values

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        super().restore(tensors, values)
        saved = self._optimizer.state_dict()
        for name, value in (tensors | values.get("optimizer", {})).items():
            if name.startswith("optimizer/"):
                _, index, slot = name.split("/", 2)
                saved["state"].setdefault(int(index), {})[slot] = value
        self._optimizer.load_state_dict(saved)
