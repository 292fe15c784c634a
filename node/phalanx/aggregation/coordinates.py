"""Rules that work coordinate by coordinate (Yin, Chen, Ramchandran and Bartlett), and ignore edge weights."""

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregation.rtc import nearness
from phalanx.aggregation.rule import Geometry, Models, Rule
from phalanx.aggregation.vectors import Array, tile_floats, tiles


class TrimmedMean(Rule):
    angles = False

    def trim(self, around: Geometry) -> int:
        """How many of the k + 1 values go at each end."""
        return min(self.liars(around), len(around.names) // 2)

    def apply(self, around: Geometry, models: Models, out: Tensor) -> Array:
        rows, trim = [models.own, *models.halves], self.trim(around)
        for tile, *pieces in tiles([out, *rows], tile_floats(out) // len(rows) + 1):
            # Numpy sorts short rows many times faster than torch does.
            ordered = torch.from_numpy(np.sort(torch.stack(pieces, dim=1).numpy(force=True)))
            tile.copy_(ordered[:, trim : len(rows) - trim].div(len(rows) - 2 * trim).sum(dim=1))
        return nearness(around, self.delta_max)


class Median(TrimmedMean):
    def trim(self, around: Geometry) -> int:
        return len(around.names) // 2
