"""Attackers that know the victim's rule, memory included, and try messages on it before sending one."""

import copy

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregation.rule import Geometry, Neighbour, Rule
from phalanx.aggregation.vectors import Array, Offsets
from phalanx_cluster.attacks.scene import Scene

CANDIDATES = [(along, push) for along in (0.0, 1.0, 1.5) for push in (0.35, 0.7, 1.5, 4.0)]
"""How far to go from the victim towards the honest centre, and then uphill in units of the spread."""
FORESIGHT, PLAN_ROUNDS = 24, 12
"""A plan is tried for the first number of rounds, and followed for the second."""


def search(scene: Scene) -> Tensor:
    """The candidate that moves the victim farthest uphill in this round."""
    return _message(scene, *_most_harmful(scene, 1))


def plan(scene: Scene) -> Tensor:
    """The candidate that does most harm if kept up, which is one that stays just within the rule's trust."""
    if not scene.notes.get("left"):
        scene.notes.update(left=PLAN_ROUNDS, candidate=_most_harmful(scene, FORESIGHT))
    scene.notes["left"] -= 1
    return _message(scene, *scene.notes["candidate"])


def _most_harmful(scene: Scene, rounds: int) -> tuple[float, float]:
    """The honest are taken to go on as they do now, so only the rule's memory changes from round to round."""
    unit = scene.spread * scene.strength
    rows = [*scene.honest.values(), scene.before, scene.centre, torch.add(scene.own, scene.uphill, alpha=unit)]
    gram = Offsets(scene.own, rows).gram()

    def harm(candidate: tuple[float, float]) -> float:
        rule = copy.copy(scene.rule)
        rule.memory = copy.deepcopy(rule.memory)
        trial = _by_geometry if type(rule).apply is Rule.apply else _by_tensors
        return sum(trial(scene, rule, gram, *candidate) for _ in range(rounds))

    return max(CANDIDATES, key=harm)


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
