"""Copying a user's model, for a virtual agent."""

import copy

from torch import nn


def of_model(module: nn.Module) -> nn.Module:
    """A copy that shares the frozen parameters, which may be most of the model."""
    return copy.deepcopy(module, {id(each): each for each in module.parameters() if not each.requires_grad})
