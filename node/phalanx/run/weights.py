"""How much each site counts, given its rows.

A rule judges every neighbour alike, so that no site can outvote the others by its size. The share that it then grants
a neighbour is multiplied by that neighbour's heft, which is 1 among equal sites.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

LEAST_MASS = 0.25
"""A site mixes with at least this share of the average site's rows, and lowers its learning rate to make up for it.

At the full rate it would fit its few rows within a round, and its change would then say too little about them.
It may also be the only path between two large sites.
"""
TOO_HEAVY = 1 / 3
"""A site with a greater share of the rows moves the model further with an ordinary step than the others can undo."""


@dataclass(frozen=True)
class Weights:
    rows: Mapping[str, int]
    neighbours: Mapping[str, list[str]]
    complete: bool

    @cached_property
    def _masses(self) -> dict[str, float]:
        least = fmean(self.rows.values()) * LEAST_MASS
        return {name: max(least, rows) for name, rows in self.rows.items()}

    @cached_property
    def _around(self) -> dict[str, float]:
        return {name: fmean(self._masses[each] for each in (name, *self.neighbours[name])) for name in self.rows}

    def step_scale(self, name: str) -> float:
        """The factor on a site's learning rate, which takes back what its mass gives it beyond its rows."""
        return self.rows[name] / self._masses[name]

    def heft(self, node: str, neighbour: str) -> float:
        """With everyone there. As in the Metropolis rule, gossip then keeps the mean by mass on any graph."""
        return self._masses[neighbour] / max(self._around[node], self._around[neighbour])

    def hefts(self, node: str, heard: Collection[str], unproven: Collection[str]) -> dict[str, float]:
        """For those `heard` in a round. Agents and distrusted sites are `unproven`, and count at most as the average.

        On a complete graph those who are there share out the weight, so that small sites still mix without a large one.
        """
        if not self.complete:
            return {name: min(self.heft(node, name), 1.0 if name in unproven else float("inf")) for name in heard}
        full = self._masses
        usual = fmean(full[name] for name in (node, *heard) if name not in unproven)
        masses = {name: min(usual, full[name]) if name in unproven else full[name] for name in heard}
        mean = fmean([full[node], *masses.values()])
        return {name: mass / mean for name, mass in masses.items()}

    def too_heavy(self) -> dict[str, float]:
        """The sites that no rule could defend the others against, with their shares of the rows."""
        total = sum(self.rows.values())
        limit = max(TOO_HEAVY, 1.2 / len(self.rows))  # Among two or three sites, the trouble is their number.
        return {name: rows / total for name, rows in self.rows.items() if rows / total > limit}
