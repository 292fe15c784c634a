"""A model's trainable parameters as one float32 vector."""

import hashlib

import torch
from torch import Tensor, nn


class FlatModel:
    """Owns `vector`, of shape (d,). Float32 parameters become views of it, so nothing is copied per round.

    A tied parameter appears once. Frozen parameters and buffers are not in the vector.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        named = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self.names = list(named)
        self.parameters = list(named.values())
        self.vector = torch.cat([tensor.detach().float().flatten() for tensor in self.parameters])
        self._copies: list[tuple[Tensor, Tensor]] = []
        for parameter, view in zip(self.parameters, self.split(self.vector), strict=True):
            if parameter.dtype == torch.float32:
                parameter.data = view
            else:
                self._copies.append((parameter.data, view))

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a (d,) vector, shaped like the parameters."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self.parameters, strict=True)]

    def refresh(self) -> None:
        """Bring parameters of other dtypes up to date. Call it before running the module."""
        for parameter, view in self._copies:
            parameter.copy_(view)

    def layout(self) -> str:
        """A digest of the parameters' names and shapes, in order."""
        shapes = [(name, tuple(tensor.shape)) for name, tensor in zip(self.names, self.parameters, strict=True)]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def fingerprint(self) -> list[float]:
        """A few sums that tell initial models apart.

        A hash would be too strict: one seed gives normal draws that differ in the last bit between processors.
        """
        return [float(part.sum(dtype=torch.float64)) for part in self.vector.tensor_split(16)]

    def state(self) -> dict[str, Tensor]:
        """A copy of the module's `state_dict` that shares no memory, as safetensors requires."""
        self.refresh()
        entries = self.module.state_dict().items()
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in entries}
