"""The two passes that a rule makes over whole models, each in tiles that stay in cache."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
TILE_FLOATS = 1 << 18
"""The floats held at once, over all rows: 1 MiB."""


def gram(origin: Tensor, rows: Sequence[Tensor]) -> Array:
    """The (k, k) inner products of the offsets `row − origin`.

    Offsets are formed first: near consensus, distances from a float32 Gram matrix of the models are noise.
    An entry is non-finite only if one of its two rows is.
    """
    products = _gram(origin, rows, origin.dtype)
    if np.isfinite(products).all():
        return products
    # Float32 squares overflow near 1e19, and such a row must still rank as the farthest.
    return _gram(origin, rows, torch.float64)


def _gram(origin: Tensor, rows: Sequence[Tensor], dtype: torch.dtype) -> Array:
    width = max(1024, TILE_FLOATS // len(rows))
    if len(origin) <= width:
        offsets = torch.stack(list(rows)).to(dtype).sub_(origin)
        return (offsets @ offsets.T).numpy(force=True).astype(np.float64)
    offsets = origin.new_empty((len(rows), width), dtype=dtype)
    products = []
    for centre, *pieces in zip(origin.to(dtype).split(width), *(row.split(width) for row in rows), strict=True):
        tile = offsets[:, : len(centre)]
        for piece, offset in zip(pieces, tile, strict=True):
            torch.sub(piece, centre, out=offset)
        products.append(tile @ tile.T)
    return torch.stack(products).sum(dim=0, dtype=torch.float64).numpy(force=True)


def combine(origin: Tensor, rows: Sequence[Tensor], shares: Array, out: Tensor) -> None:
    """`out ← origin + Σ share · (row − origin)`. A row with no share is not read, so it may hold anything."""
    used = [(row, share) for row, share in zip(rows, shares.tolist(), strict=True) if share]
    rest = 1 - sum(share for _, share in used)
    width = TILE_FLOATS // 4
    for start in range(0, len(origin), width):
        span = slice(start, start + width)
        tile = torch.mul(origin[span], rest, out=out[span])
        for row, share in used:
            tile.add_(row[span], alpha=share)
