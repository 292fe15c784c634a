"""Copying a user's task, for a virtual agent."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from phalanx.learning.learner import Learner
from phalanx.learning.parts import label
from phalanx.learning.task import Task

Memo = dict[int, Any]


def of_task(host: Learner) -> Task:
    """A task whose training changes nothing of the host's. It shares the frozen parameters, which may be most."""
    task, flat = host.task, host.flat
    fixed = {each for each in host.objective.parameters() if not each.requires_grad} - set(flat.parameters)
    fixed -= {each for path, each in flat.parts.frozen.items() if flat.has_changed(path, each)}
    memo: Memo = {id(each): each for each in fixed}
    # Whatever has been frozen, filled in or resized since the start, the copy must be laid out as the host is.
    unfreezes = [label(path) for path, each in flat.parts.shared.items() if not each.requires_grad]
    local = list(task.local)
    for path, buffer in host.objective.named_buffers():
        if path in flat.buffers:
            memo[id(buffer)] = flat.vector[flat.buffers[path]].view(flat.shapes[path]).to(buffer, copy=True)
        else:
            local.append(label(path))
    model, loss, step = (_copy(part, memo) for part in (task.model, task.loss, task.step))
    make = task.optimizer
    optimizer = make and (lambda parameters: _optimizer(make(parameters), parameters, memo))
    copied = replace(task, model=model, loss=loss, step=step, optimizer=optimizer)
    return replace(copied, test=None, local=local, unfreezes=unfreezes)


def _copy(value: Any, memo: Memo) -> Any:
    if not isinstance(value, nn.Module):
        return _or_shared(value, memo)
    # TorchScript keeps a module's state outside Python, and copies it by itself.
    modules = [
        each for each in value.modules() if id(each) not in memo and not isinstance(each, torch.jit.ScriptModule)
    ]
    eager = [each for each in modules if "_orig_mod" not in each._modules]
    memo |= {id(each): object.__new__(type(each)) for each in eager}
    # A compiled module cannot be differentiated twice, so the copy is of the module inside it.
    memo |= {id(each): memo[id(each._orig_mod)] for each in modules if "_orig_mod" in each._modules}
    for module in reversed(eager):
        try:
            # A module says what a copy should lack, as Lightning's does of its trainer.
            memo[id(module)].__setstate__(_or_shared(module.__getstate__(), memo))
        except RuntimeError:  # A reparametrised one refuses to.
            _fill(module, memo, without=["_compiled_call_impl"])
    return copy.deepcopy(value, memo)


def _optimizer(optimizer: Any, parameters: list[nn.Parameter], memo: Memo) -> Any:
    """The user's function may ignore its argument, and give an optimiser of the host's own parameters."""
    if isinstance(optimizer, list | tuple):
        return [_optimizer(each, parameters, memo) for each in optimizer]
    own = set(parameters)
    if all(each in own for group in optimizer.param_groups for each in group["params"]):
        return optimizer
    memo = memo | {id(each): each for each in parameters} | {id(optimizer): object.__new__(type(optimizer))}
    _fill(optimizer, memo, without=["step"])  # A scheduler binds `step` to the optimiser that it was made for.
    return memo[id(optimizer)]


def _fill(original: object, memo: Memo, without: Iterable[str]) -> None:
    attributes = {name: each for name, each in vars(original).items() if name not in without}
    memo[id(original)].__dict__.update({name: _or_shared(each, memo) for name, each in attributes.items()})


def _or_shared(value: Any, memo: Memo) -> Any:
    """A deep copy, or the thing itself if it is a lock, a file or the like."""
    known = len(memo)
    try:
        with _Detaching():
            return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > known:
            memo.popitem()
        # Sharing a container would share the modules, parameters or hooks that are in it.
        if isinstance(value, dict):
            shallow = copy.copy(value)
            shallow.update({key: _or_shared(each, memo) for key, each in value.items()})
            return shallow
        return [_or_shared(each, memo) for each in value] if isinstance(value, list) else value


class _Detaching(TorchFunctionMode):
    """Torch refuses to copy a tensor that is part of a graph, such as an activation kept as an attribute."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
