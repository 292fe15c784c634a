"""A model as one float32 vector."""

import torch
from torch import Tensor, nn


class FlatModel:
    """Owns `vector`: `size` trainable values, then the float buffers that belong in a `state_dict`.

    Float32 parameters become views of it, so nothing is copied per round. A tied parameter appears once.
    Frozen parameters and integer buffers are not in the vector.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        named = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self.names, self.parameters = list(named), list(named.values())
        self.size = sum(parameter.numel() for parameter in self.parameters)
        saved = module.state_dict().keys()
        # Masks hold infinities, and are no statistics.
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers()
            if name in saved and buffer.is_floating_point() and buffer.numel() and buffer.isfinite().all()
        }
        self._shapes = {name: tuple(tensor.shape) for name, tensor in (named | buffers).items()}
        self.vector = torch.cat([tensor.detach().float().flatten() for tensor in (named | buffers).values()])
        self.views = self.split(self.vector)
        self.buffers: dict[str, slice] = {}
        """Where each buffer is in the vector."""
        start = self.size
        for name, buffer in buffers.items():
            self.buffers[name] = slice(start, start := start + buffer.numel())
        self._copies: list[tuple[Tensor, Tensor]] = []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.dtype == torch.float32:
                parameter.data = view
            else:
                self._copies.append((parameter.data, view))

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector's trainable part, shaped like the parameters."""
        pieces = vector[: self.size].split([parameter.numel() for parameter in self.parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self.parameters, strict=True)]

    def refresh(self, buffers: bool = True) -> None:
        """Bring the module up to date with the vector. Call it before running the module."""
        for parameter, view in self._copies:
            parameter.copy_(view)
        for name, span in self.buffers.items() if buffers else ():
            buffer = self.module.get_buffer(name)
            buffer.copy_(self.vector[span].view_as(buffer))

    def collect_buffers(self, vector: Tensor) -> None:
        """Write the module's buffers, as its forward passes have left them, into `vector`."""
        for name, span in self.buffers.items():
            vector[span] = self.module.get_buffer(name).detach().flatten()

    def collect_parameters(self) -> None:
        """Take in what an optimiser did to parameters that are not views of the vector."""
        for parameter, view in self._copies:
            view.copy_(parameter)

    def layout(self) -> str:
        """The names and shapes of what the vector holds, in order."""
        return repr(list(self._shapes.items()))

    def fingerprint(self) -> list[float]:
        """A few sums that tell initial models apart.

        A hash would be too strict: one seed gives normal draws that differ in the last bit between processors.
        """
        frozen = sum(
            float(each.sum(dtype=torch.float64)) for each in self.module.parameters() if not each.requires_grad
        )
        return [*(float(part.sum(dtype=torch.float64)) for part in self.vector.tensor_split(16)), frozen]

    def state(self) -> dict[str, Tensor]:
        """A copy of the module's `state_dict` that shares no memory, as safetensors requires."""
        self.refresh()
        entries = self.module.state_dict().items()
        return {name: snapshot(tensor) for name, tensor in entries}


def snapshot(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
