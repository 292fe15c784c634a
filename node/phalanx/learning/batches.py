"""Turning a task's data into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset, default_collate

from phalanx.errors import PhalanxError
from phalanx.learning.task import Data

EMPTY = "Task.train holds no data"
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Batch(NamedTuple):
    inputs: Sequence[Any] | Mapping[str, Any]
    """The model's positional or keyword arguments."""
    targets: Any

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        moved: Batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), self)
        return moved

    def features(self) -> Tensor | None:
        """The model's one input, if that is a floating-point tensor."""
        values = list(self.inputs.values() if isinstance(self.inputs, Mapping) else self.inputs)
        only = values[0] if len(values) == 1 else None
        return only if isinstance(only, Tensor) and only.is_floating_point() else None

    def with_features(self, features: Tensor) -> "Batch":
        return Batch(
            dict.fromkeys(self.inputs, features) if isinstance(self.inputs, Mapping) else [features], self.targets
        )

    def through(self, model: Callable[..., Any]) -> Any:
        """The model's outputs. Of a Hugging Face model's result that is the logits."""
        outputs = model(**self.inputs) if isinstance(self.inputs, Mapping) else model(*self.inputs)
        return getattr(outputs, "logits", outputs)


def endless(data: Data, size: int, seed: Sequence[int], position: int = 0) -> Iterator[Batch]:
    """Training batches, epoch after epoch.

    The order of an indexed data set depends on `seed` alone, and starts `position` batches in.
    A DataLoader or IterableDataset keeps its own order and starts from its beginning.
    """
    if isinstance(data, DataLoader | IterableDataset):
        while True:
            batch = None
            for batch in once(data, size):
                yield batch
            if batch is None:
                raise PhalanxError(EMPTY)
    rows = len(cast(Sized, data))
    if not rows:
        raise PhalanxError(EMPTY)
    per_epoch = max(1, rows // size)
    first, skipped = divmod(position, per_epoch)
    for epoch in count(first):
        order = torch.from_numpy(np.random.default_rng([*seed, epoch]).permutation(rows))
        for index in range(skipped, per_epoch):
            yield gather(data, order[index * size : (index + 1) * size])
        skipped = 0


def once(data: Data, size: int) -> Iterator[Batch]:
    """One pass over `data`, in its own order."""
    batches: Iterable[Any]
    if isinstance(data, DataLoader):
        batches = data
    elif type(data) is TensorDataset:
        batches = zip(*(tensor.split(size) for tensor in data.tensors), strict=True) if len(data) else ()
    else:
        batches = DataLoader(data, size, generator=torch.Generator())
    return map(_pair, batches)


def sample(data: Data, rows: int, seed: Sequence[int]) -> Batch:
    """About `rows` training rows in one batch, or fewer if their shapes differ from batch to batch."""
    if not isinstance(data, DataLoader | IterableDataset):
        return next(endless(data, rows, seed))
    taken: list[Batch] = []
    for batch in once(data, 32):
        features = batch.features()
        if features is None or not isinstance(batch.targets, Tensor):
            return batch
        if taken and features.shape[1:] != cast(Tensor, taken[0].features()).shape[1:]:
            break
        taken.append(batch)
        if len(taken) * len(features) >= rows:
            break
    if not taken:
        raise PhalanxError(EMPTY)
    merged: Batch = tree_map(lambda *parts: torch.cat(parts), *taken)
    return merged


def as_data(batch: Batch) -> Data:
    """A data set of the rows of `batch`."""
    if isinstance(batch.inputs, Mapping):
        return StackDataset(**{name: rows.cpu() for name, rows in batch.inputs.items()}, labels=batch.targets.cpu())
    return TensorDataset(*(rows.cpu() for rows in batch.inputs), batch.targets.cpu())


def gather(data: Any, indices: Tensor) -> Batch:
    if type(data) is TensorDataset:
        return _pair([tensor.index_select(0, indices) for tensor in data.tensors])
    return _pair(default_collate([data[index] for index in indices.tolist()]))


def _pair(batch: Any) -> Batch:
    if isinstance(batch, list | tuple) and len(batch) >= 2:
        only = batch[0] if len(batch) == 2 else None
        return Batch(dict(only) if isinstance(only, Mapping) else batch[:-1], batch[-1])
    if isinstance(batch, Mapping) and (key := next((key for key in TARGET_KEYS if key in batch), None)):
        return Batch({name: value for name, value in batch.items() if name != key}, batch[key])
    raise PhalanxError("a task's data must give (inputs, targets) tuples, or dicts with a 'labels' entry")
