"""Four bits a value or fewer. A random rotation makes any block look normal, so one fixed grid suits them all.

The way back multiplies small whole numbers by ±1 and adds them up. That is exact in any order, and also where a
device rounds a product's inputs to TF32 or bfloat16.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from phalanx.training.quantisers.quantiser import BLOCK, LEAST_SCALE

SIDE = math.isqrt(BLOCK)


@dataclass
class Rotated:
    bits: int
    spacing: float
    """Between the grid's points, as a multiple of the block's root mean square."""
    keeps: float

    def write(self, change: Tensor, codes: Tensor, scales: Tensor, sequence: int) -> None:
        flips, top = _flips(sequence, change.device), 2**self.bits - 1
        rotated = _transform(change.mul_(flips), change)
        unit = rotated.norm(dim=1, keepdim=True).mul_(self.spacing / BLOCK**0.5).clamp_min_(LEAST_SCALE)
        levels = rotated.div_(unit).add((top + 1) / 2).floor_().clamp_(0, top)
        first, *others = levels.split(codes.shape[1], dim=1)
        packed = first.clone()
        for index, part in enumerate(others, start=1):
            packed.add_(part, alpha=1 << index * self.bits)
        codes.copy_(packed.to(torch.int16))
        odd = levels.mul_(2).sub_(top)
        # The least-squares scale never makes the error longer than the change.
        fitted = rotated.mul_(odd).sum(dim=1, keepdim=True).div_(odd.norm(dim=1, keepdim=True).square_())
        fitted.mul_(unit / BLOCK)
        scales.copy_(fitted.masked_fill_(fitted < LEAST_SCALE, 0.0))
        _transform(odd, change).mul_(flips)

    def read(self, change: Tensor, codes: Tensor, sequence: int) -> None:
        top = 2**self.bits - 1
        levels = torch.cat([codes >> shift for shift in range(0, 8, self.bits)], dim=1).bitwise_and_(top)
        odd = levels.add_(levels).sub_(top).float()
        _transform(odd, change).mul_(_flips(sequence, change.device))


def _transform(blocks: Tensor, out: Tensor) -> Tensor:
    """The Hadamard transform of each block: as a square, along its rows and then its columns. `out` may be `blocks`."""
    matrix = _hadamard(blocks.device)
    # With `out`, autocast leaves a product alone.
    rows = torch.mm(blocks.view(-1, SIDE), matrix, out=torch.empty_like(blocks).view(-1, SIDE))
    torch.bmm(matrix.expand(len(blocks), -1, -1), rows.view(-1, SIDE, SIDE), out=out.view(-1, SIDE, SIDE))
    return out


@lru_cache(maxsize=8)
def _flips(sequence: int, device: torch.device) -> Tensor:
    """Signs that differ by frame, or what one frame misses the next would too."""
    bits = np.unpackbits(np.frombuffer(hashlib.sha256(sequence.to_bytes(8, "little")).digest(), np.uint8))
    return torch.from_numpy(1 - 2 * bits.astype(np.float32)).to(device)


@cache
def _hadamard(device: torch.device) -> Tensor:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < SIDE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix).to(device)
