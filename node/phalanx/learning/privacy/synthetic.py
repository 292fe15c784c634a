"""Made-up rows with the form of a site's own. Only shapes and types are taken from the data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset

from phalanx.errors import PhalanxError


class SyntheticRows(Dataset[Any]):
    def __init__(self, row: Any, count: int) -> None:
        self._form, self._count = tree_map(_blank, row), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index >= self._count:
            raise IndexError(index)
        return self.row(index, 0.0)

    def row(self, seed: int, spread: float) -> Any:
        """Whole numbers are 0 or 1, which serve as classes, tokens and masks alike.

        With no `spread`, other numbers lie between 0 and 1, as a probability or a logarithm needs.
        """
        rng = np.random.default_rng(seed)

        def fill(form: Any) -> Any:
            if not isinstance(form, Tensor):
                return form
            values: Any
            if form.is_floating_point() or form.is_complex():
                values = rng.normal(0, spread, form.shape) if spread else rng.random(form.shape)
            elif spread or not form.ndim:
                values = rng.integers(2, size=form.shape)
            else:  # Ones and then zeros, as in a padded sequence.
                values = np.arange(form.shape[-1]) <= rng.integers(max(1, form.shape[-1]))
            return form.clone().copy_(torch.tensor(values))

        return tree_map(fill, self._form)


def _blank(field: Any) -> Any:
    if isinstance(field, str):
        return "text"
    if isinstance(field, float):
        return torch.zeros((), dtype=torch.float64)  # As torch's collation makes it.
    if isinstance(field, Tensor | np.ndarray | np.generic | int):
        return torch.zeros_like(torch.as_tensor(field))
    if hasattr(field, "keys"):  # A tokenizer's output.
        return {key: tree_map(_blank, field[key]) for key in field}
    raise PhalanxError(
        f"[privacy] needs rows of tensors, numbers and text, and cannot make up a {type(field).__name__}"
    )
