"""Which of a task's tensors are shared, which stay at the site, and what they are called."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from phalanx.errors import PhalanxError, nearest

SPARE_VALUES = 100_000
"""Frozen parameters of no more values than this are cheap enough to exchange in case they are unfrozen."""


@dataclass(frozen=True)
class Parts:
    """Each is by its path in the objective, and a tied tensor appears once."""

    shared: dict[str, nn.Parameter]
    buffers: dict[str, Tensor]
    """The model's statistics, which are exchanged too."""
    frozen: dict[str, nn.Parameter]
    """Never sent, but the same at every site."""
    local: dict[str, nn.Parameter]
    local_buffers: list[str]
    """The statistics that stay at the site."""


def label(path: str) -> str:
    """A tensor's name for people, files and other sites. Compiling a model does not change it."""
    owner, _, name = uncompiled(path).partition(".")
    return name if owner == "model" else f"{owner}:{name}"


def uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def divide(objective: nn.Module, local: Sequence[str], unfreezes: Sequence[str] | None, may_unfreeze: bool) -> Parts:
    parameters = {path: each for path, each in objective.named_parameters() if _counts(objective, path, each)}
    kept, later = _named(objective, "local", local), _named(objective, "unfreezes", unfreezes or ())
    common = {path: each for path, each in parameters.items() if id(each) not in kept}
    frozen = {path: each for path, each in common.items() if not each.requires_grad}
    if unfreezes is None and may_unfreeze and sum(each.numel() for each in frozen.values()) <= SPARE_VALUES:
        later = {id(each) for each in frozen.values()}
    frozen = {path: each for path, each in frozen.items() if id(each) not in later or not _inexact(each)}
    shared = {path: each for path, each in common.items() if path not in frozen}
    if not shared:
        raise PhalanxError("every trainable parameter is `local`, so the sites have nothing to exchange")
    saved = {uncompiled(name) for name in objective.state_dict(keep_vars=True)}
    statistics = {
        path: each
        for path, each in objective.named_buffers()
        if path.startswith("model.") and uncompiled(path) in saved and _statistic(each)
    }
    return Parts(
        shared,
        {path: each for path, each in statistics.items() if id(each) not in kept},
        frozen,
        {path: each for path, each in parameters.items() if id(each) in kept},
        [path for path, each in statistics.items() if id(each) in kept],
    )


def trainable(objective: nn.Module, unfreezes: Sequence[str] | None) -> list[nn.Parameter]:
    """What a task's optimiser is made from."""
    later = _named(objective, "unfreezes", unfreezes or ())
    parameters = (each for path, each in objective.named_parameters() if _counts(objective, path, each))
    return [each for each in parameters if each.requires_grad or id(each) in later]


def _counts(objective: nn.Module, path: str, parameter: nn.Parameter) -> bool:
    """A network inside a loss is a fixed judge, such as a teacher, if it is frozen or in evaluation mode."""
    if is_lazy(parameter):
        return False
    return path.startswith("model.") or (
        parameter.requires_grad and objective.get_submodule(path.rpartition(".")[0]).training
    )


def _inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _statistic(buffer: Tensor) -> bool:
    """Masks hold infinities, and sparse tensors hold structure."""
    dense = not is_lazy(buffer) and buffer.layout == torch.strided
    return dense and buffer.is_floating_point() and buffer.numel() > 0 and bool(buffer.isfinite().all())


def _named(objective: nn.Module, key: str, patterns: Iterable[str]) -> set[int]:
    """The identities of the tensors that the patterns name, or that lie in modules that they name."""
    every = *objective.named_parameters(remove_duplicate=False), *objective.named_buffers(remove_duplicate=False)
    tensors, found = {label(path): each for path, each in every}, set()
    for pattern in patterns:
        names = (
            [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(f"{name}.", f"{pattern}.*")]
        )
        matches = {id(tensors[name]) for name in names}
        if not matches:
            raise PhalanxError(
                f"`{key}` names {pattern!r}, which the model lacks; is it {nearest(pattern, tensors)!r}?"
            )
        found |= matches
    return found
