"""Running a model for a moment in another way than it trains, and leaving no trace."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    return _training(model, lambda _: False)


def for_loss(model: nn.Module) -> AbstractContextManager[None]:
    """The model takes its training branches, but its layers, such as dropout and BatchNorm, act as in evaluation."""
    return _training(model, lambda module: module is model or next(module.children(), None) is not None)


@contextmanager
def _training(model: nn.Module, which: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Put the modules that `which` picks in training mode, and the others in evaluation mode."""
    before = [(module, module.training) for module in model.modules()]
    model.eval()
    for module, _ in before:
        module.training = which(module)
    try:
        yield
    finally:
        # A module may override `train` to do more than set the flag, as LoRA layers do to unmerge their weights.
        model.train(before[0][1])
        for module, mode in before:
            module.training = mode


@contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Afterwards the model's buffers and torch's generators are as they were."""
    buffers = [(each, each.clone()) for each in model.buffers() if not is_lazy(each) and each.layout == torch.strided]
    devices = {each.device for each in model.parameters() if each.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices), torch.enable_grad():
            yield
    finally:
        for buffer, value in buffers:
            buffer.data = value
