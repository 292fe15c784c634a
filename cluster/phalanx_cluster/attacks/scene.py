"""What the attackers around one victim know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from phalanx.aggregation.rule import Rule
from phalanx.run.config import Run


@dataclass
class Scene:
    """Every vector is (d,). In the simulator they are of this round; in a cluster, the last that the attacker got."""

    run: Run
    own: Tensor
    """The victim's half-step."""
    before: Tensor
    """The victim's model before that step."""
    honest: dict[str, Tensor]
    """The half-steps of its honest neighbours."""
    attackers: list[str]
    weight: float
    """Of each edge."""
    uphill: Tensor
    """The mean of all honest nodes' momentum, as a unit vector."""
    initial: Tensor
    rule: Rule
    """The victim's rule. An attack may try things on a copy."""
    victim: str = ""
    split: Callable[[Tensor], list[Tensor]] = lambda vector: [vector]
    """Views of a vector that are shaped like the model's parameters."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Whatever the attack keeps about this victim from round to round."""

    @property
    def strength(self) -> float:
        return self.run.attack.strength

    @cached_property
    def offsets(self) -> Tensor:
        """(k, d): the honest neighbours' half-steps, less the victim's."""
        return torch.stack(list(self.honest.values()) or [self.own]).sub_(self.own)

    @cached_property
    def centre(self) -> Tensor:
        """The mean of the victim and its honest neighbours."""
        return torch.add(self.own, self.offsets.sum(dim=0), alpha=1 / (len(self.honest) + 1))

    @cached_property
    def spread(self) -> float:
        """The victim's median distance to its honest neighbours."""
        return float(self.offsets.norm(dim=1).median())
