"""One second moment for all sites, so that an adaptive optimiser weighs their gradients as it would pooled ones.

Each site's optimiser divides by its own moment, so the sites that lack a class would outvote the one that holds it.
The optimiser's state is only read. Its change is multiplied by √(own moment / shared moment) instead, which leaves
nothing that a liar could feed back into what honest sites report.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from phalanx.learning.flat import FlatModel, real
from phalanx.run.limits import MAX_MOMENT_BYTES

SLOTS = ("exp_avg_sq", "square_avg", "sum", "exp_inf")
"""Where torch's optimisers, and most others, keep their second moment."""
TINY = 1e-30
HEADROOM, TRUSTING_HEADROOM = 4.0, 100.0
"""A site's moment counts for at most this many times, per site, the largest that is surely honest.
The second is for a site whose rule allows for no liar."""
MOST_FACTOR = 2.0
"""Per site. A value that one site alone moves needs a factor of 1 per site."""
MOST_GAIN = 3.0
"""The mean of n gradients is about √n times shorter than each, so pooled training takes steps that much longer.
That is not so where all sites pull one way, hence the limit."""


def is_due(round: int, steps: float) -> bool:
    """Whether frames carry moments in this round. They change quickly at first, and then over hundreds of steps."""
    longest = 4 if steps >= 8 else 32
    return round % min(longest, 1 << int(round * steps / 16).bit_length()) == 0


class SharedMoment:
    """A matrix's moment travels as the means of its rows and of its columns, as in Adafactor, in bfloat16."""

    def __init__(self, flat: FlatModel) -> None:
        self._flat = flat
        self._shapes = [_as_matrix(view.shape) for view in flat.views]
        sides, group = [side for shape in self._shapes for side in shape], 1
        # In a huge model, neighbouring rows or columns share one mean.
        while 2 * sum(lengths := [math.ceil(side / group) for side in sides]) > MAX_MOMENT_BYTES and group < max(sides):
            group *= 2
        self._lengths = lengths
        self.size = 2 * sum(lengths) if 2 * sum(lengths) <= MAX_MOMENT_BYTES else 0
        """The bytes of a summary."""
        self.factors: Tensor | None = None
        """(d,): what the optimiser's change is multiplied by."""

    def summarise(self, optimizer: Optimizer) -> bytes | None:
        """None if the optimiser keeps no second moment."""
        summary, found = torch.zeros(sum(self._lengths)), False
        parts = summary.split(self._lengths)
        for index, moment, _ in self._moments(optimizer) if self.size else ():
            found = True
            for part, means in zip(parts[2 * index : 2 * index + 2], (moment.mean(1), moment.mean(0)), strict=True):
                part.copy_(functional.adaptive_avg_pool1d(means[None], len(part))[0])
        return summary.bfloat16().view(torch.uint8).numpy().tobytes() if found else None

    def agree(self, optimizer: Optimizer, summaries: Sequence[bytes], liars: int, steps: float) -> None:
        """Set `factors` from the summaries of this site and its neighbours, of whom `liars` may be lying."""
        parts = pool(summaries, liars).to(self._flat.vector.device).split(self._lengths)
        self.factors = torch.ones_like(self._flat.vector[: self._flat.size])
        views, most = self._flat.split(self.factors), MOST_FACTOR * len(summaries)
        # Over several local steps the sites' noise has averaged out already, and outer momentum takes over.
        gain = max(1.0, min(MOST_GAIN, math.sqrt(len(summaries))) / math.sqrt(steps))
        for index, own, eps in self._moments(optimizer):
            rows, columns = map(_spread, parts[2 * index : 2 * index + 2], own.shape)
            shared = torch.outer(rows, columns / columns.mean().clamp_min(TINY))
            factors = own.sqrt_().add_(eps).div_(shared.sqrt_().add_(eps))
            views[index].copy_(factors.nan_to_num_(1.0).clamp_(max=most).mul_(gain).view_as(views[index]))

    def _moments(self, optimizer: Optimizer) -> Iterator[tuple[int, Tensor, float]]:
        """For each parameter that has one: its index, a copy of its moment as a matrix, and the optimiser's ε."""
        groups = {each: group for group in optimizer.param_groups for each in group["params"]}
        states = getattr(optimizer, "state", {})  # One that wraps others may have none of its own.
        for index, (parameter, view) in enumerate(zip(self._flat.parameters, self._flat.views, strict=True)):
            state, group = states.get(parameter, {}), groups.get(parameter, {})
            slot = next((slot for slot in SLOTS if isinstance(state.get(slot), Tensor)), None)
            if slot is None or not view.numel() or real(state[slot]).shape != view.shape:
                continue
            moment = real(state[slot]).to(view, copy=True).reshape(self._shapes[index])
            if slot == "exp_inf":
                moment.square_()
            elif slot == "exp_avg_sq" and "betas" in group and (steps := float(state.get("step", 0))):
                moment.div_(1 - float(group["betas"][1]) ** steps)  # Sites may have taken different numbers of steps.
            yield index, moment, eps if isinstance(eps := group.get("eps"), float) else 1e-8


def pool(summaries: Sequence[bytes], liars: int) -> Tensor:
    """The square of the mean root of two summaries or more, each cut to a limit that no liar can raise.

    A median would not do: the moment that matters is often that of the one site that holds a class.
    """
    rows = torch.stack([torch.frombuffer(bytearray(each), dtype=torch.bfloat16) for each in summaries])
    rows = rows.float().nan_to_num_(0.0).clamp_(0.0, 1 / TINY)
    honest = rows.topk(max(1, liars) + 1, dim=0).values[-1]
    return rows.minimum((HEADROOM if liars else TRUSTING_HEADROOM) * len(rows) * honest).sqrt_().mean(dim=0).square_()


def _as_matrix(shape: torch.Size) -> tuple[int, int]:
    rows = shape[0] if shape else 1
    return rows, shape.numel() // max(1, rows)


def _spread(means: Tensor, length: int) -> Tensor:
    return means[torch.arange(length, device=means.device) * len(means) // length]
