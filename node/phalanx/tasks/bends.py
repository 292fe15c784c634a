"""Inputs with which a weighted sum can bend: each number is cut into ramps between its knots."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from phalanx.run.task_section import Schema
from phalanx.tables import encoding

USUAL = 4.0
"""Where a number has too few knots to tell, its usual values lie within this many times its scale."""
MANY_KNOTS = 7


class Bends(nn.Module):
    """From (inputs, rows) to (width, rows): the inputs, held within their usual values, and then the ramps."""

    limits: Tensor
    places: Tensor
    ramps: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        limits = torch.tensor([-USUAL, USUAL]).view(2, 1, 1).repeat(1, encoding.width(schema), 1)
        places, ramps = [], []
        for name, place in encoding.places(schema).items():
            spec = schema.columns[name]
            knots = [(knot - spec.mean) / spec.scale for knot in spec.knots]
            if len(knots) >= MANY_KNOTS:
                # The outer knots are extremes, which a long tail would put far from nearly all rows.
                knots[0] = max(knots[0], knots[1] - (knots[2] - knots[1]) / 2)
                knots[-1] = min(knots[-1], knots[-2] + (knots[-2] - knots[-3]) / 2)
                limits[:, place.start, 0] = torch.tensor([knots[0], knots[-1]])
            for index, (low, high) in enumerate(pairwise(knots)):
                places.append(place.start)
                ramps.append((low, 1 / max(1e-6, high - low), 1 - (index + 0.5) / (len(knots) - 1)))
        self.width = limits.shape[1] + len(ramps)
        self.register_buffer("limits", limits, persistent=False)
        self.register_buffer("places", torch.tensor(places, dtype=torch.int64), persistent=False)
        self.register_buffer("ramps", torch.tensor(ramps).view(-1, 3).T[..., None], persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        low, slope, mean = self.ramps
        return torch.cat([inputs.clamp(*self.limits), ((inputs[self.places] - low) * slope).clamp(0, 1) - mean])
