"""Refusing, by name, the parts of a model that are known to break the bound on one row's influence."""

from collections.abc import Sequence

from torch import nn

from phalanx.errors import PhalanxError
from phalanx.learning.flat import FlatModel
from phalanx.learning.parts import label

BatchNorm = nn.modules.batchnorm._BatchNorm
FIXES: dict[type, str] = {
    nn.LSTM: "opacus.layers.DPLSTM",
    nn.GRU: "opacus.layers.DPGRU",
    BatchNorm: "nn.GroupNorm or nn.LayerNorm",
    nn.modules.instancenorm._InstanceNorm: "track_running_stats=False",
    nn.Embedding: "no max_norm, which changes the entries that a row looks up",
    nn.EmbeddingBag: "no max_norm, which changes the entries that a row looks up",
}


def validate(flat: FlatModel, trained: Sequence[nn.Parameter]) -> None:
    for path, layer in flat.module.named_modules():
        if _unfit(layer):
            fixes = (fix for kind, fix in FIXES.items() if isinstance(layer, kind))
            fix = next(fixes, "the layer that opacus.validators.ModuleValidator.fix puts in its place")
            where = f" ({label(path)})" if "." in path else ""
            raise PhalanxError(f"[privacy] cannot train with nn.{type(layer).__name__}{where}; use {fix}")
    if flat.buffers:
        raise PhalanxError(
            f"[privacy] cannot protect the buffer {label(next(iter(flat.buffers)))}, which would be sent as it is; "
            "if it is a constant that owes nothing to the rows, name it in Task.local"
        )
    if any(each.is_complex() or each.is_sparse or each.device != flat.vector.device for each in trained):
        raise PhalanxError("[privacy] needs the trained parameters to be real, dense and on one device")


def _unfit(layer: nn.Module) -> bool:
    from opacus.validators import ModuleValidator

    if isinstance(layer, BatchNorm):
        # Opacus passes over one that has nothing to train. One that uses stored statistics treats each row alone.
        return layer.training or layer.running_mean is None
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return layer.max_norm is not None
    if isinstance(layer, nn.MultiheadAttention):
        return False  # Opacus objects only because its hooks cannot follow it, and `vmap` can.
    if not any(each.requires_grad for each in layer.parameters()):
        return False
    validator = ModuleValidator.VALIDATORS.get(type(layer))
    return type(layer) is nn.GRU or bool(validator and validator(layer))  # Older releases of Opacus miss a GRU.
