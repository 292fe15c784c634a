"""What attackers send. They plug into the simulator and into a cluster's nodes from outside."""

from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.run import plugins, topology
from phalanx.run.config import Run
from phalanx_cluster.attacks import adaptive, published, simple
from phalanx_cluster.attacks.scene import Scene

Attack = Callable[[Scene], Tensor]
LABEL_FLIP, TWO_FACED = "label-flip", "two-faced"

ATTACKS: dict[str, Attack] = {
    "ipm": published.ipm,
    "alie": published.alie,
    "dissensus": published.dissensus,
    "mimic": simple.mimic,
    "ascent": simple.ascent,
    "centred-ascent": simple.centred_ascent,
    "anchor": simple.anchor,
    "huge": simple.huge,
    "nan": simple.nan,
    "echo": simple.echo,
    "adaptive": adaptive.search,
    TWO_FACED: simple.echo,  # These train honestly, and lie in the closing alone.
    LABEL_FLIP: simple.echo,  # These attackers lie in their data instead: see `flipped`.
}


def find(run: Run) -> Attack | None:
    """The run's attack on messages, if it has one."""
    if run.attack.kind in ("none", LABEL_FLIP, TWO_FACED):
        return None
    return plugins.choose("attack.kind", run.attack.kind, ATTACKS)


def over_budget(run: Run) -> list[str]:
    """The honest nodes whose attackers together weigh more than they allow for."""
    graph, honest = topology.build(run), set(run.honest)
    return [name for name in run.honest if len(set(graph.neighbours[name]) - honest) > graph.liars(name)]


def messages(attack: Attack, scene: Scene, noise: float, generator: torch.Generator) -> list[Tensor]:
    """One message for each of the victim's attackers, who agree but for independent noise."""
    message = attack(scene)
    if not noise:
        return [message] * len(scene.attackers)
    draws = torch.randn(len(scene.attackers), len(message), generator=generator).to(message)
    return list(torch.add(message, draws, alpha=noise * scene.spread / len(message) ** 0.5))
