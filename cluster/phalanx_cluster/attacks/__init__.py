"""What attackers send. They plug into the simulator and into a cluster's nodes from outside."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.protocol.work import Step
from phalanx.run import plugins, topology
from phalanx.run.config import Run
from phalanx_cluster.attacks import adaptive, aimed, poison, published, simple
from phalanx_cluster.attacks.scene import Scene

Attack = Callable[[Scene], Tensor]
TWO_FACED = "two-faced"

ATTACKS: dict[str, Attack] = {
    "ipm": published.ipm,
    "ipm-mean": published.ipm_mean,
    "alie": published.alie,
    "dissensus": published.dissensus,
    "mimic": simple.mimic,
    "ascent": simple.ascent,
    "centred-ascent": simple.centred_ascent,
    "anchor": simple.anchor,
    "huge": simple.huge,
    "nan": simple.nan,
    "echo": simple.echo,
    "one-class": aimed.one_class,
    "one-site": aimed.one_site,
    "stories": aimed.stories,
    "adaptive": adaptive.search,
    "planner": adaptive.plan,
    TWO_FACED: simple.echo,  # These train honestly, and lie in the closing alone.
    **dict.fromkeys(poison.KINDS, simple.echo),  # These lie in their data instead.
}


def find(run: Run) -> Attack | None:
    """The run's attack on messages, if it has one."""
    if run.attack.kind in ("none", TWO_FACED, *poison.KINDS):
        return None
    return plugins.choose("attack.kind", run.attack.kind, ATTACKS)


def poison_of(run: Run) -> poison.Poison | None:
    return poison.Poison(run.attack.kind) if run.attack.kind in poison.KINDS else None


def is_on(run: Run, step: Step) -> bool:
    """Whether the attack's schedule has it lie in this round. In the others, attackers train and mix honestly."""
    attack, done, length = run.attack, step.round, step.horizon
    if attack.start == "closing":
        return done >= length
    if run.steps and step.position is not None:
        done, length = step.position, run.steps
    since = done - (attack.start if attack.start >= 0 else length + attack.start)
    return since >= 0 and (since % attack.every if attack.every else since) < (attack.lasts or math.inf)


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
