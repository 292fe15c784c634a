"""The built-in data sets, loaded once per process."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from phalanx.errors import PhalanxError
from phalanx.tasks import mnist

NAMES = ("digits", "iris", "wine", "mnist")


@dataclass(frozen=True)
class Labelled:
    """The training rows that nodes share out, and the test set that they all use."""

    inputs: Tensor
    labels: Tensor
    test: TensorDataset
    range: tuple[float, float] = (0.0, 1.0)

    @property
    def classes(self) -> int:
        return int(max(self.labels.max(), self.test.tensors[1].max())) + 1


def load(name: str, folder: Path | None, seed: int) -> Labelled:
    if name == "mnist":
        return _mnist(folder)
    if folder:
        raise PhalanxError(f"task.data is set, but {name} is built in and reads no files")
    return _bundled(name, seed)


@lru_cache(maxsize=1)
def _mnist(folder: Path | None) -> Labelled:
    train, test = mnist.read(folder or mnist.download())
    return Labelled(*train, TensorDataset(*test))


@lru_cache(maxsize=8)
def _bundled(name: str, seed: int) -> Labelled:
    """A data set that ships with scikit-learn, with a fifth of each class held out."""
    import sklearn.datasets  # It takes a second, which other tasks need not pay.
    from sklearn.model_selection import train_test_split

    inputs, labels = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    train, test = train_test_split(np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=seed)
    if name == "digits":
        inputs = inputs.reshape(-1, 1, 8, 8) / 16
    else:
        inputs = (inputs - inputs[train].mean(axis=0)) / inputs[train].std(axis=0)
    inputs, labels = torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)
    span = float(inputs[train].min()), float(inputs[train].max())
    return Labelled(inputs[train], labels[train], TensorDataset(inputs[test], labels[test]), span)
