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
GPU_TILE_FLOATS = 1 << 26
"""On a GPU each tile costs a wait for the device, and no cache is at stake, so tiles are 256 MiB."""
BAND = 4
"""A large Gram matrix is computed this many columns at a time, which skips most of its mirrored half."""


def tile_floats(vector: Tensor) -> int:
    return TILE_FLOATS if vector.is_cpu else GPU_TILE_FLOATS


def tiles(rows: Sequence[Tensor], width: int) -> Iterable[Sequence[Tensor]]:
    """The same `width` columns of every row, span after span."""
    return [rows] if rows[0].numel() <= width else zip(*(row.split(width) for row in rows), strict=True)


class Offsets:
    """The k vectors `row − origin`. Small ones are formed once and kept; large ones exist only a tile at a time.

    Products are taken of offsets: near consensus, distances from a float32 Gram matrix of the models are noise.
    """

    def __init__(self, origin: Tensor, rows: list[Tensor]) -> None:
        self._origin, self._rows = origin, rows
        small = origin.numel() * len(rows) <= TILE_FLOATS // 4
        self._whole = torch.stack(rows).sub_(origin) if small else None

    def gram(self, angles: bool = True) -> Array:
        """The (k, k) inner products. Without `angles`, only the diagonal is filled in.

        An entry is non-finite only if one of its two rows is.
        """
        products = self._gram(self._origin.dtype, angles)
        if math.isfinite(sum(products.diagonal().tolist())):
            return products
        # Float32 squares overflow near 1e19, and such a row must still rank as the farthest.
        self._whole = None
        return self._gram(torch.float64, angles)

    def combine(self, shares: Array, out: Tensor) -> None:
        """`out ← origin + Σ share · offset`, over the first rows. After `gram`, one with no share may hold anything."""
        if self._whole is not None:
            weights = torch.from_numpy(shares).to(out)
            torch.addmv(self._origin, self._whole[: len(shares)].T, weights, out=out)
            return
        factors = shares.tolist()
        used, factors = list(compress(self._rows, factors)), list(filter(None, factors))
        for tile, centre, *pieces in tiles([out, self._origin, *used], tile_floats(out) // 4):
            torch.mul(centre, 1 - sum(factors), out=tile)
            for piece, factor in zip(pieces, factors, strict=True):
                tile.add_(piece, alpha=factor)

    def _gram(self, dtype: torch.dtype, angles: bool) -> Array:
        if self._whole is not None:
            return _products(self._whole, angles)
        origin, width = self._origin.to(dtype), max(1024, tile_floats(self._origin) // len(self._rows))
        scratch = origin.new_empty((len(self._rows), min(width, len(origin))))
        products, offsets = np.zeros((len(scratch), len(scratch))), scratch.unbind()
        for centre, *pieces in tiles([origin, *self._rows], width):
            if len(centre) < scratch.shape[1]:
                offsets = (scratch := scratch[:, : len(centre)]).unbind()
            for piece, offset in zip(pieces, offsets, strict=True):
                torch.sub(piece, centre, out=offset)
            products += _products(scratch, angles)
        return products


def _products(offsets: Tensor, angles: bool) -> Array:
    if not angles:
        return np.diag(np.square(torch.linalg.vector_norm(offsets, dim=1).numpy(force=True), dtype=np.float64))
    if len(offsets) <= 2 * BAND:
        return torch.mm(offsets, offsets.T).numpy(force=True).astype(np.float64)
    products = np.empty((len(offsets), len(offsets)))
    for start in range(0, len(offsets), BAND):
        band = torch.mm(offsets[start:], offsets[start : start + BAND].T).numpy(force=True)
        products[start:, start : start + BAND], products[start : start + BAND, start:] = band, band.T
    return products
