"""What every quantiser has in common."""

from typing import Protocol

from torch import Tensor

BLOCK = 256
"""Values that share a scale."""
LEAST_SCALE = 1e-30
"""Processors differ in how they treat subnormal numbers, so no scale comes near them."""


class Quantiser(Protocol):
    """Works on n blocks: `change` is (n, BLOCK) float32, `codes` (n, BLOCK * bits / 8) int8, `scales` (n, 1) bfloat16.

    Both methods leave whole numbers of at most 16 bits in `change`. A scale has 8 significant bits, so their product
    is exact in float32, whether or not a processor fuses it with the addition to the replica.
    """

    bits: int
    keeps: float
    """The share of its unsent remainder that a site can keep without the errors growing from round to round."""

    def write(self, change: Tensor, codes: Tensor, scales: Tensor, sequence: int) -> None:
        """Fill in `codes` and `scales` for the frame with this sequence number."""

    def read(self, change: Tensor, codes: Tensor, sequence: int) -> None:
        """Give `change` the whole numbers that `write` left in it."""
