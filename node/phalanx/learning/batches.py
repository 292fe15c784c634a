"""Turning a task's data into batches."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import count
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from phalanx.errors import PhalanxError
from phalanx.learning.task import Data

Batch = tuple[Tensor, Tensor]
EMPTY = "Task.train holds no data"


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
            yield _gather(data, order[index * size : (index + 1) * size])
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


def _gather(data: Any, indices: Tensor) -> Batch:
    if type(data) is TensorDataset:
        return _pair([tensor.index_select(0, indices) for tensor in data.tensors])
    return _pair(default_collate([data[index] for index in indices.tolist()]))


def _pair(batch: Any) -> Batch:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise PhalanxError("a task's data must give (inputs, targets) pairs")
    return batch[0], batch[1]
