"""Keeping a loss's class weights when it is taken on one row.

Torch divides a weighted loss by the sum of its batch's weights. That couples the rows, and for one row it cancels
the weight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class KeepClassWeights(TorchFunctionMode):
    """Divides by the weights' harmonic mean instead, which a batch averages if they balance its classes."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named = dict(kwargs or {})
        weighted = func in (nn.functional.cross_entropy, nn.functional.nll_loss) and named.get("weight") is not None
        if not weighted or named["reduction"] != "mean" or args[1].is_floating_point():
            return func(*args, **named)
        weights: Tensor = named["weight"]
        counted = (args[1] != named["ignore_index"]).sum()
        return func(*args, **named | {"reduction": "sum"}) * weights[weights > 0].reciprocal().mean() / counted
