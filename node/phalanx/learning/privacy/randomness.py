"""Random numbers that nobody can predict or replay. Torch's generator keeps only 32 bits of its seed."""

import math
import random
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 1 << 16
"""Noise is made this many values at a time, which keeps the work in the processor's cache."""


def uniform(count: int) -> NDArray[np.float64]:
    """Values in (0, 1], from AES-256 in counter mode.

    Each call takes a new key from the operating system, so there is no state for a fork or a checkpoint to copy.
    """
    stream = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16))).encryptor()
    words = np.frombuffer(stream.update(bytes(8 * count)), np.int64) & (2**63 - 1)
    return (words + 0.5) * 2.0**-63


def normal(count: int) -> Tensor:
    """Standard normal float64 values, by the Box-Muller transform. Their tails reach 9.4."""
    lengths, turns = torch.from_numpy(uniform(count + count % 2)).view(2, -1)
    lengths, angles = lengths.log_().mul_(-2).sqrt_(), turns.mul_(2 * math.pi)
    return torch.cat([angles.cos().mul_(lengths), angles.sin_().mul_(lengths)])[:count]


def add_noise(vector: Tensor, deviation: float) -> None:
    """Add in float64 and then round, because the last bits of a floating-point sum can give away its terms."""
    for block in vector.split(BLOCK):
        block.copy_(normal(len(block)).mul_(deviation).to(block.device).add_(block))


def poisson_sample(rows: int, rate: float) -> Tensor:
    """The numbers of a sample that holds each of `rows` rows with probability `rate`, independently."""
    if rate >= 1:
        return torch.arange(rows)
    # The gaps between chosen rows are geometric, so the cost follows the sample's size and not the data's.
    places = np.array([-1.0])
    while places[-1] < rows:
        gaps = np.floor(np.log(uniform(int(1.2 * rate * rows) + 32)) / math.log1p(-rate)) + 1
        places = np.concatenate([places, places[-1] + gaps.cumsum()])
    return torch.from_numpy(places[1 : places.searchsorted(rows)].astype(np.int64))


def seed_model(device: torch.device, seed: int | None = None) -> None:
    """Seed the generators that dropout and augmentation use, in secret unless `seed` is given.

    Under a seed that others know, one more row would shift the masks of all the rows after it in a known way.
    """
    seed = secrets.randbits(63) if seed is None else seed
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
