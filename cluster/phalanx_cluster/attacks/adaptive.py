"""An attacker that knows the victim's rule, memory included, and tries messages on it before sending one."""

import copy

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregation.rule import Geometry, Neighbour, Rule
from phalanx.aggregation.vectors import Array, Offsets
from phalanx_cluster.attacks.scene import Scene

CANDIDATES = [(along, push) for along in (0.0, 1.0, 1.5) for push in (0.35, 0.7, 1.5, 4.0)]
"""How far to go from the victim towards the honest centre, and then uphill in units of the spread."""


def search(scene: Scene) -> Tensor:
    """The candidate that moves the victim farthest uphill in this round."""
    unit = scene.spread * scene.strength
    rows = [*scene.honest.values(), scene.before, scene.centre, torch.add(scene.own, scene.uphill, alpha=unit)]
    gram = Offsets(scene.own, rows).gram()

    def harm(candidate: tuple[float, float]) -> float:
        rule = copy.copy(scene.rule)
        rule.memory = copy.deepcopy(rule.memory)
        return (_by_geometry if type(rule).apply is Rule.apply else _by_tensors)(scene, rule, gram, *candidate)

    return _message(scene, *max(CANDIDATES, key=harm))


def _message(scene: Scene, along: float, push: float) -> Tensor:
    return scene.own.lerp(scene.centre, along).add_(scene.uphill, alpha=push * scene.spread * scene.strength)


def _neighbours(scene: Scene, message: Tensor) -> list[Neighbour]:
    halves = scene.honest | dict.fromkeys(scene.attackers, message)
    return [Neighbour(name, half, scene.weight) for name, half in halves.items()]


def _by_geometry(scene: Scene, rule: Rule, gram: Array, along: float, push: float) -> float:
    """Every candidate is a combination of vectors already in `gram`, so trying one touches no model."""
    honest, basis = len(scene.honest), np.eye(len(gram))
    points = np.vstack([basis[:honest], *[along * basis[-2] + push * basis[-1]] * len(scene.attackers), basis[-3]])
    products = points @ gram @ points.T
    np.fill_diagonal(products, np.abs(products.diagonal()))
    shares = rule.weigh(Geometry.of(_neighbours(scene, scene.own), products)).shares
    return float(shares @ points[:-1] @ gram[-1])


def _by_tensors(scene: Scene, rule: Rule, gram: Array, along: float, push: float) -> float:
    out = torch.empty_like(scene.own)
    rule.mix(scene.own, _neighbours(scene, _message(scene, along, push)), scene.before, out)
    return float((out - scene.own) @ scene.uphill)
