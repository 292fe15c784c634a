"""The two passes that a rule makes over whole models, each in tiles that stay in cache."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
TILE_FLOATS = 1 << 20
"""The floats held at once, over all rows: 4 MiB. With smaller tiles, torch's cost per call outweighs the gain."""


def tiles(rows: Sequence[Tensor], width: int) -> Iterable[Sequence[Tensor]]:
    """The same `width` columns of every row, span after span."""
    return [rows] if rows[0].numel() <= width else zip(*(row.split(width) for row in rows), strict=True)


def gram(origin: Tensor, rows: Sequence[Tensor], angles: bool = True) -> Array:
    """The (k, k) inner products of the offsets `row − origin`. Without `angles`, only the diagonal is filled in.

    Offsets are formed first: near consensus, distances from a float32 Gram matrix of the models are noise.
    An entry is non-finite only if one of its two rows is.
    """
    products = _gram(origin, rows, origin.dtype, angles)
    if math.isfinite(sum(products.diagonal().tolist())):
        return products
    # Float32 squares overflow near 1e19, and such a row must still rank as the farthest.
    return _gram(origin, rows, torch.float64, angles)


def _gram(origin: Tensor, rows: Sequence[Tensor], dtype: torch.dtype, angles: bool) -> Array:
    def multiply(offsets: Tensor) -> Tensor:
        return offsets @ offsets.T if angles else torch.diag(torch.linalg.vector_norm(offsets, dim=1).square())

    width = max(1024, TILE_FLOATS // len(rows))
    if origin.numel() * len(rows) <= TILE_FLOATS // 4 and dtype == origin.dtype:
        return multiply(torch.stack(list(rows)).sub_(origin)).numpy(force=True).astype(np.float64)
    offsets = origin.new_empty((len(rows), min(width, len(origin))), dtype=dtype)
    products = []
    for centre, *pieces in tiles([origin.to(dtype), *rows], width):
        tile = offsets[:, : len(centre)]
        for piece, offset in zip(pieces, tile, strict=True):
            torch.sub(piece, centre, out=offset)
        products.append(multiply(tile))
    return torch.stack(products).sum(dim=0, dtype=torch.float64).numpy(force=True)


def combine(origin: Tensor, rows: Sequence[Tensor], shares: Array, out: Tensor) -> None:
    """`out ← origin + Σ share · (row − origin)`. A row with no share is not read, so it may hold anything."""
    weights = shares.tolist()
    used, weights = list(compress(rows, weights)), list(filter(None, weights))
    for tile, centre, *pieces in tiles([out, origin, *used], TILE_FLOATS // 4):
        torch.mul(centre, 1 - sum(weights), out=tile)
        for piece, weight in zip(pieces, weights, strict=True):
            tile.add_(piece, alpha=weight)
