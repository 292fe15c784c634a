"""A model as one float32 vector."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.learning.parts import Parts, label

HALF = (torch.float16, torch.bfloat16)
MOST_NAMED = 2048
"""A fingerprint pools the tensors beyond these, so that it fits in one message."""


class FlatModel:
    """Owns `vector`: `size` values of shared parameters, then the shared buffers.

    An ordinary float32 parameter becomes a view of it, so nothing is copied per round. Any other keeps its own
    memory, as does one whose `.data` the user's code has rebound: `refresh` and `collect_parameters` copy those.
    """

    def __init__(self, module: nn.Module, parts: Parts) -> None:
        self.module, self.parts = module, parts
        self.paths, self.parameters = list(parts.shared), list(parts.shared.values())
        values = {path: real(each.detach()) for path, each in (parts.shared | parts.buffers).items()}
        self.shapes = {path: tuple(each.shape) for path, each in values.items()}
        self._sizes = [values[path].numel() for path in self.paths]
        self.size = sum(self._sizes)
        device = self.parameters[0].device
        self.vector = torch.cat([each.to(device, torch.float32).flatten() for each in values.values()])
        self.views = self.split(self.vector)
        self.buffers: dict[str, slice] = {}
        """Where each buffer is in the vector, by its path."""
        start = self.size
        for path, buffer in parts.buffers.items():
            self.buffers[path] = slice(start, start := start + buffer.numel())
        self.dormant = {index for index, each in enumerate(self.parameters) if not each.requires_grad}
        """The parameters that have been frozen and unchanged so far. Nothing that arrives may move them."""
        still = {path: each for path, each in (parts.shared | parts.frozen).items() if not each.requires_grad}
        self._glimpses = {path: _glimpse(each).clone() for path, each in still.items()}
        self._addresses: dict[int, int] = {}
        self._copied: list[int] = []
        self._halves: dict[int, Tensor] = {}
        stores, places = defaultdict(list), defaultdict(list)
        for index, parameter in enumerate(self.parameters):
            if type(parameter) is nn.Parameter and not parameter.is_sparse and parameter.numel():
                stores[parameter.untyped_storage().data_ptr()].append(index)
                places[parameter.data_ptr(), parameter.numel()].append(index)
        self._twins = [indices for indices in places.values() if len(indices) > 1]
        # Parameters that share memory keep it: they are tied by `.data`, or packed for cuDNN.
        alone = {indices[0] for indices in stores.values() if len(indices) == 1} - self.dormant
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if (
                index in alone
                and parameter.is_contiguous()
                and (parameter.dtype, parameter.device) == (view.dtype, device)
            ):
                parameter.data = view
                self._addresses[index] = view.data_ptr()
            else:
                self._copied.append(index)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector's trainable part, shaped like the parameters' real values."""
        pieces = vector[: self.size].split(self._sizes)
        return [piece.view(self.shapes[path]) for piece, path in zip(pieces, self.paths, strict=True)]

    def refresh(self, buffers: bool = True) -> None:
        """Bring the module up to date with the vector. Call it before running the module."""
        for index in self._apart():
            parameter, view = self.parameters[index], self.views[index]
            if index in self.dormant:
                view.copy_(real(parameter.detach()))
            else:
                with torch.no_grad():
                    parameter.copy_(like(view, parameter))
        for buffer, span in self._live_buffers() if buffers else ():
            buffer.data.copy_(self.vector[span].view_as(buffer))

    def collect_buffers(self, vector: Tensor) -> None:
        """Write the module's buffers, as its forward passes have left them, into `vector`."""
        for buffer, span in self._live_buffers():
            vector[span] = buffer.detach().flatten()

    def collect_parameters(self) -> None:
        """Take in whatever the user's code has done to the parameters since `refresh`."""
        for index in self._apart():
            parameter, view = self.parameters[index], self.views[index]
            values = real(parameter.detach()).to(view.device)
            if values.shape != view.shape:
                raise PhalanxError(f"{label(self.paths[index])} has changed its shape, so it must be named in `local`")
            # A half-precision value that has not changed must not cost the vector its finer one.
            view.copy_(view.where(view.to(values.dtype) == values, values) if values.dtype in HALF else values)
            if index in self.dormant and (parameter.requires_grad or self.has_changed(self.paths[index], parameter)):
                self.dormant.discard(index)
        for path, parameter in self.parts.frozen.items():
            if parameter.requires_grad:
                name = label(path)
                raise PhalanxError(f"{name} was frozen at the start and is trained now; name it in `unfreezes`")

    def has_changed(self, path: str, frozen: Tensor) -> bool:
        """Whether the user's code moves a frozen parameter by itself, as it does an averaged teacher."""
        return not _glimpse(frozen).equal(self._glimpses[path])

    def follow_replacements(self) -> None:
        """Find the parameters by name again, since a user's loop may have put new objects in their place."""
        current = dict(self.module.named_parameters(remove_duplicate=False))
        for index, path in enumerate(self.paths):
            if path not in current:
                raise PhalanxError(f"{label(path)} has left the model; settle the model's parts before you join")
            self.parameters[index] = self.parts.shared[path] = current[path]

    @contextmanager
    def precision(self, full: bool) -> Iterator[None]:
        """With `full`, half-precision parameters hold the vector's values, so that small steps do not round away.

        Without, they go back to their own for a while, inside such a block.
        """
        self._set_precision(full)
        try:
            yield
        finally:
            self._set_precision(not full)

    def _set_precision(self, full: bool) -> None:
        for index in self._copied if full else ():
            parameter, view = self.parameters[index], self.views[index]
            if parameter.dtype in HALF and parameter.requires_grad and parameter.device == view.device:
                self._halves[index] = parameter.data
                _rebind(parameter, view)
        while self._halves and not full:
            index, half = self._halves.popitem()
            _rebind(self.parameters[index], half.copy_(self.views[index].copy_(self.parameters[index].data)))

    def take_gradients(self) -> list[Tensor | None]:
        """What `backward` has left in the parameters, in float32 and shaped like `views`."""
        for twins in self._twins:
            _pool_gradients([self.parameters[index] for index in twins])
        gradients = [_gradient(parameter) for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def layout(self) -> str:
        """The names and shapes of what the vector holds, in order."""
        return repr([(label(path), shape) for path, shape in self.shapes.items()])

    def fingerprint(self) -> list[float]:
        """The sum of each tensor that the sites must agree on.

        A hash would be too strict: one seed gives normal draws that differ in the last bit between processors.
        """
        sums = [_sum(tensor) for tensor in self._agreed().values()]
        return sums if len(sums) <= MOST_NAMED else [*sums[:MOST_NAMED], sum(sums[MOST_NAMED:])]

    def names(self) -> list[str]:
        """What each number of `fingerprint` is the sum of."""
        names = [f"{label(path)} {list(tensor.shape)}" for path, tensor in self._agreed().items()]
        return (
            names if len(names) <= MOST_NAMED else [*names[:MOST_NAMED], f"the last {len(names) - MOST_NAMED} tensors"]
        )

    def _agreed(self) -> dict[str, Tensor]:
        return {**self.parts.shared, **self.parts.buffers, **self.parts.frozen}

    def _apart(self) -> list[int]:
        """The parameters that are not views of the vector."""
        parameters = self.parameters
        for index in [index for index, address in self._addresses.items() if parameters[index].data_ptr() != address]:
            del self._addresses[index]
            self._copied.append(index)
        return self._copied

    def _live_buffers(self) -> Iterator[tuple[Tensor, slice]]:
        """A buffer that has been resized or dropped is a cache, and is left alone."""
        for path, span in self.buffers.items():
            buffer = self.module.get_buffer(path)
            if buffer is not None and buffer.shape == self.shapes[path]:
                yield buffer, span


def real(tensor: Tensor) -> Tensor:
    """A tensor's values as real numbers: a sparse one's stored values, and a complex one's pairs."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def like(values: Tensor, parameter: Tensor) -> Tensor:
    """The inverse of `real`."""
    if parameter.is_complex():
        values = torch.complex(values[..., 0], values[..., 1])
    if parameter.is_sparse:
        indices = parameter.detach().coalesce().indices()
        return torch.sparse_coo_tensor(indices, values, parameter.shape, is_coalesced=True, check_invariants=False)
    return values


def _sum(tensor: Tensor) -> float:
    """On the CPU, since not every device has float64, and in pieces, since a tensor may be huge."""
    pieces = real(tensor.detach()).flatten().split(2**20)
    return sum(float(piece.cpu().double().nan_to_num(0.0, 0.0, 0.0).sum()) for piece in pieces)


def _glimpse(tensor: Tensor) -> Tensor:
    """A few values from all over a tensor, since frozen ones may be too large to copy or to compare whole."""
    values = real(tensor.detach()).reshape(-1)
    return values[:: len(values) // 64 + 1]


def _pool_gradients(twins: Sequence[Tensor]) -> None:
    """Parameters that are one piece of memory, perhaps transposed, each get the sum of their gradients."""
    total = twins[0].new_zeros(twins[0].numel())
    for twin in twins:
        if twin.grad is not None:
            twin.grad = total.as_strided(twin.shape, twin.stride()).add_(twin.grad)


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is None or (gradient.dtype == torch.float32 and not gradient.is_sparse and not parameter.is_sparse):
        return gradient
    gradient = gradient.to_dense()
    return real(gradient.sparse_mask(parameter.detach().coalesce()) if parameter.is_sparse else gradient).float()


def snapshot(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _rebind(parameter: nn.Parameter, data: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = data
    if gradient is not None:
        parameter.grad = gradient.to(data.dtype)
