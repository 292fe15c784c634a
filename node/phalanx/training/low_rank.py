"""A large matrix's change as the product of two thin ones, at a quarter of a bit a value or less.

A wide layer's gradients mostly lie along a few directions, which power iteration finds, as in PowerSGD. Both factors
are whole numbers of at most 240, and the scale is a power of two. So their product is exact in any order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_RANK, MOST_RANK = 4, 32
"""With more, the sums of products would outgrow float32's whole numbers."""
MOST_BYTES = 1 << 20
SPACING, TOP, MOST_WEIGHT = 0.335, 15, 16
"""A factor's values are odd numbers up to TOP, this many root mean squares apart, times their column's weight."""
LEAST_EXPONENT, MOST_EXPONENT = -100, 100
TILE_VALUES = 1 << 18


class Matrix(NamedTuple):
    """A tensor in the flat vector. Its bytes are an exponent, a weight for each column of the factors, and those."""

    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def rank(self) -> int:
        """An even number, or 0 if the matrix is too small to gain anything."""
        sides = max(1, self.rows + self.columns)
        rank = min(MOST_RANK, self.rows * self.columns // (16 * sides), 2 * MOST_BYTES // sides) // 2 * 2
        return rank if rank >= LEAST_RANK else 0

    @property
    def length(self) -> int:
        return 1 + self.rank + (self.rows + self.columns) * self.rank // 2

    def within(self, vector: Tensor) -> Tensor:
        return vector[self.start : self.stop].view(self.rows, self.columns)

    def fit(self, change: Tensor, sequence: int) -> tuple[bytes, float] | None:
        """The bytes for `change`, and the share of its squared length that they miss. None if it is out of range."""
        length = float(change.norm())
        if not length:
            return bytes(self.length), 0.0
        if not math.isfinite(length):
            return None
        change = change.div_(length)
        probes = torch.randn(self.columns, self.rank, generator=torch.Generator().manual_seed(sequence))
        with torch.autocast(change.device.type, enabled=False):
            basis = torch.linalg.qr(change @ probes.to(change.device)).Q
            left = _odd(torch.linalg.qr(change @ (change.T @ basis)).Q)
            along, gram = change.T @ left, left.T @ left
            # Given the rounded left factor, the right one is fitted by least squares.
            right = torch.linalg.solve(gram + torch.eye(self.rank, device=change.device), along.T).T
            units = right.square().mean(dim=0).sqrt() * (SPACING / 2)
            exponent = math.ceil(math.log2(max(1e-300, length * float(units.max())) / MOST_WEIGHT**2))
            if not LEAST_EXPONENT <= exponent <= MOST_EXPONENT:
                return None
            scale = 2.0**exponent / length
            weights = (units / scale).sqrt().round()
            right = _odd(right, 2 * scale * weights.square())
            sent = right * weights.square() * scale
            missed = 1 - 2 * float((along * sent).sum()) + float((gram * (sent.T @ sent)).sum())
        levels = torch.cat([left, right]).add_(TOP).div_(2).to(torch.uint8)
        codes = torch.cat([weights.to(torch.uint8), (levels[:, ::2] | levels[:, 1::2] << 4).flatten()])
        return exponent.to_bytes(signed=True) + codes.numpy(force=True).tobytes(), missed

    def add(self, data: bytes, vector: Tensor) -> None:
        codes = torch.frombuffer(bytearray(data), dtype=torch.uint8)[1:].to(vector.device)
        weights, packed = codes[: self.rank], codes[self.rank :]
        levels = torch.stack([packed & TOP, packed >> 4], dim=1).view(-1, self.rank)
        left, right = levels.float().mul_(2).sub_(TOP).mul_(weights).split([self.rows, self.columns])
        scale, height = 2.0 ** int.from_bytes(data[:1], signed=True), max(1, TILE_VALUES // self.columns)
        for tile, part in zip(self.within(vector).split(height), left.split(height), strict=True):
            # With `out`, autocast leaves a product alone.
            tile.add_(torch.mm(part, right.T, out=torch.empty_like(tile)), alpha=scale)


def _odd(factor: Tensor, spacing: Tensor | None = None) -> Tensor:
    """Each column on a grid of odd numbers, of which two in a row stand for `spacing`."""
    spacing = factor.square().mean(dim=0).sqrt() * SPACING if spacing is None else spacing
    return (factor / spacing).nan_to_num_().floor_().mul_(2).add_(1).clamp_(-TOP, TOP)
