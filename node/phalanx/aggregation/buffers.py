"""Mixing a model's running statistics, such as BatchNorm's.

They move on another scale than parameters do, so the rule's radius says nothing about them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def mix(own: Tensor, halves: Sequence[Tensor], shares: Sequence[float], liars: int) -> Tensor:
    """One buffer's new value, from the node's and those of k neighbours, each (n,).

    Each coordinate is clipped to the range that is left when the `liars` most extreme values on each side
    are set aside, and then moves by at most half the buffer's own size. A variance stays positive.
    """
    if not halves:
        return own
    values = torch.stack(list(halves))
    values = torch.where(values.isfinite(), values, own)
    ordered = torch.cat([values, own[None]]).sort(dim=0).values
    trim = min(liars, len(halves) // 2)
    low, high = torch.minimum(ordered[trim], own), torch.maximum(ordered[-1 - trim], own)
    limit = own.abs() / 2 if (own >= 0).all() else (own.abs() + own.abs().mean()) / 2
    offsets = (values.clamp(low, high) - own).clamp(-limit, limit)
    return own + own.new_tensor(shares) @ offsets
