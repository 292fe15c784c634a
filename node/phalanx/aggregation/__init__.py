"""Rules: how a node combines its own half-step with its neighbours'."""

import torch
from torch import Tensor

from phalanx.aggregation import clipping, coordinates, ios, krum, mean, pre_steps, rfa, rtc, rtc_plus, ubar
from phalanx.aggregation.rule import Neighbour, Rule
from phalanx.errors import PhalanxError
from phalanx.run import plugins

RULES: dict[str, type[Rule]] = {
    "rtc+": rtc_plus.RemoveThenClipPlus,
    "rtc": rtc.RemoveThenClip,
    "mean": mean.Mean,
    "scclip": clipping.SelfCentredClipping,
    "cs+": clipping.ClippedSummation,
    "rfa": rfa.GeometricMedian,
    "ubar": ubar.Ubar,
    "trimmed-mean": coordinates.TrimmedMean,
    "median": coordinates.Median,
    "krum": krum.Krum,
    "ios": ios.OutlierScissor,
}


def create(name: str, delta_max: float, pre: str | None = None) -> Rule:
    if "oracle" in name and ":" not in name:
        raise PhalanxError(f"the rule {name!r} must know who is honest, so only `phalanx simulate` can run it")
    rule = plugins.choose("aggregation.rule", name, RULES)(delta_max)
    if not isinstance(rule, Rule):
        raise PhalanxError(f"aggregation.rule: {name} must be a subclass of phalanx.Rule")
    return pre_steps.PRE_STEPS[pre](rule) if pre else rule


@torch.no_grad()
def aggregate(
    own: Tensor,
    neighbours: Tensor,
    weights: Tensor,
    rule: str = "rtc+",
    delta_max: float = 0.2,
    *,
    before: Tensor | None = None,
) -> Tensor:
    """Apply a rule once: `own` (d,), `neighbours` (k, d) and `weights` (k,) give a new (d,) tensor.

    The node itself weighs what `weights` leave of 1, and `delta_max` is the weight that liars may hold.
    `before` is the node's model before its step; without it `rtc+` skips what depends on that step.
    Neighbours that are not finite are ignored. Raises PhalanxError for inputs that do not fit together.
    """
    shares = torch.as_tensor(weights, dtype=torch.float64)
    if own.ndim != 1 or shares.ndim != 1 or neighbours.shape != (len(shares), len(own)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (own, neighbours, shares))
        raise PhalanxError(f"own, neighbours and weights must have shapes (d,), (k, d) and (k,), not {shapes}")
    if before is not None and before.shape != own.shape:
        raise PhalanxError(f"before must have the shape of own, {tuple(own.shape)}, not {tuple(before.shape)}")
    if not (shares >= 0).all() or shares.sum() > 1 + 1e-6:
        raise PhalanxError("weights must not be negative, and must sum to at most 1")
    if not 0 <= delta_max <= 1:
        raise PhalanxError(f"delta_max must be between 0 and 1, not {delta_max}")
    dtype = torch.promote_types(own.dtype, torch.float32)
    rows = zip(neighbours.to(dtype), shares.tolist(), strict=True)
    present = [Neighbour(str(index), row, weight) for index, (row, weight) in enumerate(rows) if weight]
    out = torch.empty_like(own, dtype=dtype)
    create(rule, delta_max).mix(own.to(dtype), present, None if before is None else before.to(dtype), out)
    return out.to(own.dtype) if own.is_floating_point() else out
