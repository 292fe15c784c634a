"""Keeping one row's bad label or token from ending a run on a GPU.

A CPU raises an error for an index that is out of range, and that row is left out. A GPU becomes unusable instead, so
the neighbours would see in which step the row was drawn.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class GuardIndices(TorchFunctionMode):
    """An index that is out of range gives NaN, which is told from a good row without waiting for the device."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named = kwargs or {}
        if func is nn.functional.embedding:
            tokens, table = args
            bad = (tokens < 0) | (tokens >= len(table))
            vectors = func(tokens.masked_fill(bad, 0), table, **named)
            return vectors + torch.where(bad, torch.nan, 0.0)[..., None].to(vectors.dtype)
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss) and not args[1].is_floating_point():
            scores, labels = args
            classes = scores.shape[min(1, scores.ndim - 1)]
            bad = ((labels < 0) | (labels >= classes)) & (labels != named["ignore_index"])
            loss = func(scores, labels.masked_fill(bad, 0), **named)
            return loss + torch.where(bad if loss.ndim else bad.any(), torch.nan, 0.0).to(loss.dtype)
        return func(*args, **named)
