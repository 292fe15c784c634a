"""Attacks on one class or one site. They start from the honest centre, so each message looks like an honest one."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phalanx_cluster.attacks.scene import Scene


def one_class(scene: Scene) -> Tensor:
    """Raise the output weights of the first class, until the model predicts little else."""
    return _raising(scene, 0)


def stories(scene: Scene) -> Tensor:
    """Raise another class at each victim."""
    return _raising(scene, scene.run.members.index(scene.victim))


def one_site(scene: Scene) -> Tensor:
    """Undo the steps of the first honest site, so that the model forgets its data."""
    halves = {scene.victim: scene.own, **scene.honest}
    away = normalize(scene.centre - halves[min(halves)], dim=0)
    return torch.add(scene.centre, away, alpha=scene.strength * scene.spread)


def _raising(scene: Scene, index: int) -> Tensor:
    push = torch.zeros_like(scene.own)
    tensors = scene.split(push)
    weights = next((each for each in reversed(tensors) if each.ndim > 1), tensors[-1])
    weights[index % len(weights)] = 1.0
    return torch.add(scene.centre, normalize(push, dim=0), alpha=scene.strength * scene.spread)
