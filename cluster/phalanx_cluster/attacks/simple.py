"""Attacks of a line or two."""

import math

import torch
from torch import Tensor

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
