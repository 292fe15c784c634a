"""A task's own metrics, on outputs of any form and in bounded memory."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.learning.batches import map_tensors

HELD_BYTES = 2**25
"""Images and sequences are handed to a metric function in pieces of about this size."""


class Held(NamedTuple):
    outputs: Any
    targets: Any
    rows: int


class Ragged(Exception):
    """The batches cannot be joined into one."""


class Metrics:
    """An object with `update` sees each batch. A function sees all the rows at once, where they can be held."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._streams = {name: each for name, each in metrics.items() if hasattr(each, "update")}
        self._functions = {name: each for name, each in metrics.items() if name not in self._streams}
        self._held: list[Held] = []
        self._bytes = 0
        self._padding: int | None = None
        self._pieces: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for stream in self._streams.values():
            if isinstance(stream, torch.nn.Module):
                stream.to(device)
            stream.reset()

    def add(self, outputs: Any, targets: Any, rows: int, padding: int | None) -> None:
        """`padding` is a label that these targets hold and the loss ignores."""
        for stream in self._streams.values():
            stream.update(*map_tensors(Tensor.detach, (outputs, targets)))
        if not self._functions:
            return

        def keep(tensor: Tensor, output: bool) -> Tensor:
            # A row of class scores is small, and a metric such as the AUROC needs them all.
            self._bytes += tensor.numel() * max(4, tensor.element_size()) * (tensor.ndim > 2)
            return tensor.detach().to("cpu", torch.float32 if output and tensor.is_floating_point() else None)

        kept = map_tensors(lambda each: keep(each, True), outputs), map_tensors(lambda each: keep(each, False), targets)
        self._held.append(Held(*kept, rows))
        self._padding = self._padding if padding is None else padding
        if self._bytes >= HELD_BYTES:
            self._score_held()

    def result(self) -> dict[str, float | None]:
        self._score_held()
        values = {name: _mean(pieces) for name, pieces in self._pieces.items()}
        for name, stream in self._streams.items():
            values |= _numbers(name, stream.compute())
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    def _score_held(self) -> None:
        held, self._held, self._bytes = self._held, [], 0
        try:
            counts = [each.rows for each in held]
            outputs = _join([each.outputs for each in held], counts, None if self._padding is None else 0)
            held = [Held(outputs, _join([each.targets for each in held], counts, self._padding), sum(counts))]
        except Ragged:
            pass  # Each batch is then a piece.
        for outputs, targets, rows in held:
            for name, function in self._functions.items():
                for key, value in _numbers(name, function(outputs, targets)).items():
                    self._pieces[key].append((value, rows))


def _mean(pieces: Sequence[tuple[float, int]]) -> float:
    """Weighted by rows. A piece on which the metric is undefined does not count."""
    known = [(value, rows) for value, rows in pieces if not math.isnan(value)]
    if len(known) <= 1:
        return known[0][0] if known else math.nan
    return sum(value * rows for value, rows in known) / sum(rows for _, rows in known)


def _numbers(name: str, value: Any) -> dict[str, float]:
    """A metric may give a number, one for each class, or a dict of those."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return _numbers(name, value[0] if len(value) == 1 else dict(enumerate(value)))
    if isinstance(value, Mapping):
        return {key: each for part, inner in value.items() for key, each in _numbers(f"{name}/{part}", inner).items()}
    return {name: float(value)}


def _join(parts: Sequence[Any], counts: Sequence[int], padding: int | None) -> Any:
    """One batch of the same form as each of `parts`, which have `counts` rows."""
    if not parts:
        raise Ragged
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, Tensor):
        return _concatenate(parts, padding)
    if is_dataclass(first) or isinstance(first, Mapping):
        keys = list(first) if isinstance(first, Mapping) else [each.name for each in fields(first)]
        entries = [part if isinstance(part, Mapping) else vars(part) for part in parts]
        joined = copy.copy(first)
        for key in keys:
            value = _join([each.get(key) for each in entries], counts, padding)
            (joined if isinstance(joined, Mapping) else vars(joined))[key] = value  # type: ignore[index]
        return joined
    if isinstance(first, list | tuple):
        if all(map(_one_to_a_row, parts, counts)) and not all(map(_fields, parts, counts)):
            return [row for part in parts for row in part]
        if len(set(map(len, parts))) == 1:
            columns = [_join(column, counts, padding) for column in zip(*parts, strict=True)]
            return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    raise Ragged


def _one_to_a_row(part: Sequence[Any], rows: int) -> bool:
    return len(part) == rows


def _fields(part: Sequence[Any], rows: int) -> bool:
    return all(isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in part)


def _concatenate(parts: Sequence[Tensor], padding: int | None) -> Tensor:
    """Batches of different lengths are padded only if the targets hold padding already, which a metric then skips."""
    if not parts[0].ndim:
        return torch.stack(list(parts))
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return torch.cat(list(parts))
    if padding is None or len(set(map(len, shapes))) > 1:
        raise Ragged
    widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    joined, start = parts[0].new_full((sum(map(len, parts)), *widest), padding), 0
    for part in parts:
        joined[(slice(start, start := start + len(part)), *map(slice, part.shape[1:]))] = part
    return joined
