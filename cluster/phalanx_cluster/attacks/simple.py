"""Attacks of a line or two."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.errors import PhalanxError
from phalanx.learning.task import Task
from phalanx_cluster.attacks.scene import Scene


def mimic(scene: Scene) -> Tensor:
    """Copy one honest neighbour, so that its data counts several times."""
    return next(iter(scene.honest.values()), scene.own)


def ascent(scene: Scene) -> Tensor:
    return torch.add(scene.own, scene.uphill, alpha=scene.strength * scene.spread)


def centred_ascent(scene: Scene) -> Tensor:
    return torch.add(scene.centre, scene.uphill, alpha=scene.strength * scene.spread)


def anchor(scene: Scene) -> Tensor:
    """Never learn anything: what a stuck site sends, too."""
    return scene.initial


def huge(scene: Scene) -> Tensor:
    return torch.full_like(scene.own, 1e6 * scene.strength / math.sqrt(len(scene.own)))


def nan(scene: Scene) -> Tensor:
    return torch.full_like(scene.own, math.nan)


def echo(scene: Scene) -> Tensor:
    return scene.own


def flipped(task: Task) -> Task:
    """`task` with every label c taken as C − 1 − c."""

    if task.step:
        raise PhalanxError("attack.kind = 'label-flip' cannot see the labels of a task that has its own `step`")

    def flip(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if targets.is_floating_point():
            raise PhalanxError("attack.kind = 'label-flip' needs a classification task")
        return outputs, outputs.shape[1] - 1 - targets

    if isinstance(task.loss, torch.nn.Module):  # It must stay the loss, since it may have parameters.
        task.loss.register_forward_pre_hook(lambda _, arguments: flip(*arguments))
        return task
    return replace(task, loss=lambda outputs, targets: task.loss(*flip(outputs, targets)))
