"""The sum of clipped gradients, to which no row adds more than the clipping norm."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.learning import batches
from phalanx.learning.privacy.indices import GuardIndices
from phalanx.learning.privacy.per_row import RowGradients, Way


@dataclass
class Tally:
    """What became of the rows. None of it may leave the site as it is."""

    used: int = 0
    clipped: int = 0
    loss: float = 0.0
    """Summed over the rows that were used."""
    fault: Exception | None = None
    """Why a row was left out, if one was."""


@dataclass(frozen=True)
class Clipper:
    alone: Way
    together: Way | None
    """A quicker way to the same gradients, if the model allows one."""
    rows_at_once: int
    device: torch.device

    def add(self, data: object, rows: Tensor, norm: float, totals: Sequence[Tensor]) -> Tally:
        """Add the clipped gradients of these `rows` of `data` to `totals`, one tensor for each parameter.

        A row that is not finite, or that makes the task's code raise, adds nothing. If it stopped the step instead,
        the neighbours would see whenever it was drawn.
        """
        tally = Tally()
        pieces = math.ceil(len(rows) / self.rows_at_once) if self.together else len(rows)
        pending = list(rows.tensor_split(pieces)) if pieces else []
        while pending:
            piece = pending.pop()
            way = self.together if self.together and len(piece) > 1 else self.alone
            try:
                with nullcontext() if self.device.type == "cpu" else GuardIndices():
                    gradients = way(batches.gather(data, piece).to(self.device))
            except Exception as error:
                if len(piece) > 1:
                    pending += piece.split(1)
                else:
                    tally.fault = error
            else:
                accumulate(gradients, norm, totals, tally)
        return tally


def zeros(parameters: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An empty sum in float32, and views of it that are shaped like the parameters."""
    sizes = [each.numel() for each in parameters]
    total = torch.zeros(sum(sizes), device=parameters[0].device)
    return total, [part.view(each.shape) for part, each in zip(total.split(sizes), parameters, strict=True)]


def accumulate(gradients: RowGradients, norm: float, totals: Sequence[Tensor], tally: Tally) -> None:
    losses, parts = gradients
    norms = [part.norms() for part in parts if part is not None]
    lengths = torch.linalg.vector_norm(torch.stack(norms), dim=0) if norms else torch.zeros_like(losses)
    if not math.isfinite(float(lengths.sum()) + (loss := float(losses.sum()))):
        sound = lengths.isfinite() & losses.isfinite()
        tally.fault = ValueError("its loss or gradient is not finite")
        if not sound.any():
            return
        parts = [None if part is None else type(part)(*(each[sound] for each in part)) for part in parts]
        lengths, loss = lengths[sound], float(losses[sound].sum())
    weights = (norm / lengths.clamp(min=1e-30)).clamp_(max=1.0)
    for part, total in zip(parts, totals, strict=True):
        if part is not None:
            part.add_to(total, weights)
    tally.used += len(lengths)
    tally.clipped += int((lengths > norm).sum())
    tally.loss += loss
