"""The model that a node takes from its neighbours when it is far behind, so that its own is no guide to theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.aggregation.vectors import TILE_FLOATS, tiles


def adopt(model: Tensor, halves: Sequence[Tensor]) -> None:
    """Overwrite `model` with the median of the finite `halves`, value by value.

    While most are honest, every value lies between honest ones. With an even number the node's own breaks the tie,
    so one liar of two can hold a value back, but cannot choose it.
    """
    rows = [half for half in halves if half.isfinite().all()]
    rows += [model] * (1 - len(rows) % 2)
    for tile, *pieces in tiles([model, *rows], TILE_FLOATS // len(rows) + 1):
        tile.copy_(torch.stack(pieces, dim=1).median(dim=1).values)
