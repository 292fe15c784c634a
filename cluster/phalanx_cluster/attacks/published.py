"""The three attacks of Yang and Ghaderi's experiments: equations 17 to 19, and a second reading of the first."""

from statistics import NormalDist

import torch
from torch import Tensor

from phalanx_cluster.attacks.scene import Scene


def ipm(scene: Scene) -> Tensor:
    """Inner product manipulation: undo a multiple of what the honest neighbours contribute."""
    return torch.add(scene.own, scene.offsets.sum(dim=0), alpha=-scene.strength * scene.weight)


def ipm_mean(scene: Scene) -> Tensor:
    """IPM as in the code of He, Karimireddy and Jaggi, which the paper says it follows: −0.1 times the mean model."""
    return scene.centre * (-0.1 * scene.strength)


def alie(scene: Scene) -> Tensor:
    """A little is enough: stay within z standard deviations of the honest models in every coordinate."""
    mean = scene.centre - scene.own
    variance = (scene.offsets.square().sum(dim=0) / (len(scene.honest) + 1) - mean.square()).relu_()
    z = alie_z(len(scene.run.members), scene.run.attack.nodes)
    return torch.add(scene.centre, variance.sqrt_(), alpha=-scene.strength * z)


def alie_z(nodes: int, attackers: int) -> float:
    supporters = nodes // 2 + 1 - attackers
    share = (nodes - attackers - supporters) / (nodes - attackers)
    # In a small group the formula gives z ≤ 0, which would leave `strength` nothing to multiply.
    return NormalDist().inv_cdf(min(0.99, share)) if share > 0.5 else 0.1


def dissensus(scene: Scene) -> Tensor:
    """As IPM, but scaled so that the attackers together cancel ε of the gossip."""
    return torch.add(scene.own, scene.offsets.sum(dim=0), alpha=-scene.strength / len(scene.attackers))
