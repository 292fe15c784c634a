"""Reading checkpoints and memory files whose vectors are laid out as release 0.1.0 did it.

Its vectors lack imaginary parts, a loss's parameters and frozen ones, and its names keep torch.compile's prefix.
"""

import hashlib

import torch
from torch import Tensor

from phalanx.learning.learner import Learner
from phalanx.learning.parts import uncompiled
from phalanx.store.checkpoint import Checkpoint


class FirstLayout:
    """Make it before any checkpoint is restored, while the parameters are frozen as the task built them."""

    def __init__(self, learner: Learner) -> None:
        flat, self._learner = learner.flat, learner
        self._held = [
            (path.removeprefix("model."), index, each)
            for index, (path, each) in enumerate(zip(flat.paths, flat.parameters, strict=True))
            if path.startswith("model.") and each.requires_grad
        ]
        shapes = [(name, tuple(each.shape)) for name, _, each in self._held]
        shapes += [(path.removeprefix("model."), flat.shapes[path]) for path in flat.buffers]
        self.digest = hashlib.sha256((repr(shapes) + learner.task.about.get("meaning", "")).encode()).hexdigest()

    def convert(self, saved: Checkpoint) -> dict[str, Tensor]:
        """The tensors of a file of either layout, as they are laid out now."""
        if saved.layout == self._learner.layout():
            return saved.tensors
        return {uncompiled(name): self._tensor(name.partition("/")[0], each) for name, each in saved.tensors.items()}

    def _tensor(self, kind: str, old: Tensor) -> Tensor:
        if kind not in ("model", "momentum", "gradient"):
            return old
        new = self._learner.x.to("cpu", copy=True) if kind == "model" else torch.zeros(len(self._learner.x))
        views, start = self._learner.flat.split(new), 0
        for _, index, parameter in self._held:
            view = views[index].zero_()[..., 0] if parameter.is_complex() else views[index]
            view.copy_(old[start : (start := start + view.numel())].view_as(view))
        return torch.cat([new, old[start:]])
