"""Turning a task's data into batches."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import fields, is_dataclass
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset, default_collate

from phalanx.errors import PhalanxError
from phalanx.learning.task import Data

EMPTY = "Task.train holds no data"
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Batch(NamedTuple):
    inputs: Sequence[Any] | Mapping[str, Any]
    """The model's positional or keyword arguments."""
    targets: Any
    """None if the batch has no labels."""
    key: str = "labels"
    """What a dict calls the targets."""
    original: Any = None
    """The batch as the task's data gave it. Made-up rows have none."""
    fitted: bool = False
    """Whether the inputs and targets are already those that the model and the loss take."""

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        if self.original is not None and not self.fitted:
            return _pair(_moved(self.original, device))
        return self._replace(inputs=_moved(self.inputs, device), targets=_moved(self.targets, device), original=None)

    def whole(self) -> Any:
        """What `Task.step` is given."""
        if self.original is not None:
            return self.original
        if isinstance(self.inputs, Mapping):
            return {**self.inputs, self.key: self.targets}
        return [*self.inputs, self.targets]

    def arguments(self) -> list[Any]:
        return list(self.inputs.values() if isinstance(self.inputs, Mapping) else self.inputs)

    def rows(self) -> int:
        for part in self.targets if isinstance(self.targets, Tensor) else None, *self.arguments():
            if hasattr(part, "num_graphs"):
                return int(cast(Any, part).num_graphs)
            if isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0:
                return len(cast(Sized, part))
        return 1

    def features(self) -> Tensor | None:
        """The model's one input, if that is a floating-point tensor."""
        values = self.arguments()
        only = values[0] if len(values) == 1 else None
        return only if isinstance(only, Tensor) and only.is_floating_point() else None

    def with_features(self, features: Tensor) -> "Batch":
        inputs = dict.fromkeys(self.inputs, features) if isinstance(self.inputs, Mapping) else [features]
        return self._replace(inputs=inputs, original=None)

    def call(self, model: Callable[..., Any], **more: Any) -> Any:
        return model(**self.inputs, **more) if isinstance(self.inputs, Mapping) else model(*self.inputs, **more)

    def through(self, model: Callable[..., Any]) -> Any:
        """The model's outputs. Of a Hugging Face model's result that is the logits."""
        outputs = self.call(model)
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


def rows(data: Data) -> int | None:
    """How many rows one pass over `data` has, if it says."""
    source: object = data
    if isinstance(data, DataLoader):
        plain = isinstance(data.dataset, IterableDataset)
        source = data.dataset if plain else getattr(data.batch_sampler, "sampler", data.dataset)
    return len(source) if isinstance(source, Sized) else None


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


def sample(data: Data, rows: int, seed: Sequence[int], fit: Callable[[Batch], Batch]) -> Batch:
    """About `rows` training rows in one batch, or fewer if their shapes differ from batch to batch."""
    if not isinstance(data, DataLoader | IterableDataset):
        return fit(next(endless(data, rows, seed)))
    taken: list[Batch] = []
    for batch in map(fit, once(data, 32)):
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
    merged = taken[0].with_features(torch.cat([batch.arguments()[0] for batch in taken]))
    return merged._replace(targets=torch.cat([batch.targets for batch in taken]))


def as_data(batch: Batch) -> Data:
    """A data set of the rows of `batch`."""
    if isinstance(batch.inputs, Mapping):
        return StackDataset(**{name: rows.cpu() for name, rows in {**batch.inputs, batch.key: batch.targets}.items()})
    return TensorDataset(*(rows.cpu() for rows in batch.inputs), batch.targets.cpu())


def gather(data: Any, indices: Tensor) -> Batch:
    if type(data) is TensorDataset:
        return _pair([tensor.index_select(0, indices.to(tensor.device)) for tensor in data.tensors])
    return _pair(default_collate([data[index] for index in indices.tolist()]))


def _pair(batch: Any) -> Batch:
    """Tell inputs from targets as far as the batch alone allows. `Objective.fit` does the rest."""
    if isinstance(batch, list | tuple) and len(batch) >= 2:
        only = batch[0] if len(batch) == 2 else None
        return Batch(dict(only) if isinstance(only, Mapping) else batch[:-1], batch[-1], original=batch)
    only = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if isinstance(only, Mapping):
        key = next((key for key in TARGET_KEYS if key in only), "labels")
        return Batch({name: value for name, value in only.items() if name != key}, only.get(key), key, batch)
    # A graph, or a dataclass, carries its targets as an attribute.
    found = (getattr(only, key, None) for key in TARGET_KEYS)
    return Batch([only], next((each for each in found if each is not None), None), original=batch)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, however they are nested."""

    def apply(part: Any) -> Any:
        if is_dataclass(part) and not isinstance(part, type):
            changed = copy.copy(part)
            for each in fields(part):
                object.__setattr__(changed, each.name, map_tensors(function, getattr(part, each.name)))
            return changed
        return function(part) if isinstance(part, Tensor) else part

    return tree_map(apply, value)


def _moved(value: Any, device: torch.device) -> Any:
    """Graphs, packed sequences and a tokenizer's output know how to move themselves."""

    def movable(part: Any) -> bool:
        return callable(getattr(part, "to", None))

    def move(part: Any) -> Any:
        return part.to(device) if movable(part) else map_tensors(lambda tensor: tensor.to(device), part)

    return tree_map(move, value, is_leaf=movable)
