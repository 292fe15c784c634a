"""What a site's model holds outside the shared vector: local parameters, other buffers and extra state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from phalanx.learning.flat import FlatModel
from phalanx.learning.parts import label
from phalanx.run.config import Training


class LocalState:
    def __init__(self, flat: FlatModel) -> None:
        self._flat = flat
        self.parameters = list(flat.parts.local.values())
        self._momenta: dict[str, Tensor] = {}

    @torch.no_grad()
    def descend(self, training: Training, lr: float) -> None:
        """The run file's momentum SGD, on the gradients that `backward` has just left."""
        for path, parameter in self._flat.parts.local.items():
            if parameter.grad is not None:
                if path not in self._momenta:
                    self._momenta[path] = torch.zeros_like(parameter)
                gradient = parameter.grad.to_dense().add(parameter, alpha=training.weight_decay)
                parameter.add_(self._momenta[path].lerp_(gradient, 1 - training.momentum), alpha=-lr)

    def moving(self) -> list[Tensor]:
        """The tensors that a bad step could spoil."""
        return [*self.parameters, *map(self._flat.module.get_buffer, self._flat.parts.local_buffers)]

    def forget_momentum(self) -> None:
        self._momenta.clear()

    def state(self) -> dict[str, Any]:
        entries: dict[str, Any] = {f"buffer/{label(path)}": each for path, each in self._buffers().items()}
        entries |= {f"local/{label(path)}": each for path, each in self._flat.parts.local.items()}
        moved = {path: each for path, each in self._flat.parts.frozen.items() if self._flat.has_changed(path, each)}
        entries |= {f"local/{label(path)}": each for path, each in moved.items()}
        entries |= {f"local momentum/{label(path)}": each for path, each in self._momenta.items()}
        return entries | {name: module.get_extra_state() for name, module in self._keepers().items()}

    @torch.no_grad()
    def restore(self, entries: Mapping[str, Any]) -> None:
        for path, buffer in self._buffers().items():
            if (saved := entries.get(f"buffer/{label(path)}")) is not None:
                buffer.data = saved.to(buffer)  # An observer's or a cache's shape may have changed.
        for path, parameter in (self._flat.parts.local | self._flat.parts.frozen).items():
            saved = entries.get(f"local/{label(path)}")
            if saved is not None and saved.shape == parameter.shape:
                parameter.copy_(saved)
                if (momentum := entries.get(f"local momentum/{label(path)}")) is not None:
                    self._momenta[path] = momentum.to(parameter)
        for name, module in self._keepers().items():
            if name in entries:
                module.set_extra_state(entries[name])

    def _buffers(self) -> dict[str, Tensor]:
        return {
            path: each
            for path, each in self._flat.module.named_buffers()
            if path not in self._flat.buffers and not is_lazy(each) and each.layout == torch.strided
        }

    def _keepers(self) -> dict[str, nn.Module]:
        """The modules that keep extra state."""
        return {
            f"extra/{label(f'{path}.')}": module
            for path, module in self._flat.module.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }
