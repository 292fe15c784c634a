"""Who talks to whom, and what each edge weighs."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import networkx as nx
import numpy as np

from phalanx.errors import PhalanxError, unknown
from phalanx.run.config import Network, Run, name_order
from phalanx.run.weights import Weights

DRAWS = 200
SLACK = 1e-6
"""Budgets are larger by this share, so that three float32 weights of 0.1 fit a budget of 0.3."""


def most_liars(weights: Iterable[float], budget: float) -> int:
    """How many of the neighbours with these weights can lie without exceeding `budget`."""
    return sum(total <= budget * (1 + SLACK) for total in accumulate(sorted(weights)))


@dataclass(frozen=True)
class Topology:
    """An undirected graph over the members. Each list of neighbours is in name order."""

    neighbours: dict[str, list[str]]
    delta_max: float | None = None
    rows: dict[str, int] | None = None

    @cached_property
    def weights(self) -> Weights | None:
        """None where all sites count alike."""
        return Weights(self.rows, self.neighbours, self.complete) if self.rows else None

    @cached_property
    def weight(self) -> float:
        """The weight of an edge between equal sites, by equation 15 of Yang and Ghaderi. A node keeps the rest."""
        return 1 / (1 + max(map(len, self.neighbours.values())))

    @cached_property
    def diameter(self) -> int:
        """The most hops between any two members."""
        return int(nx.diameter(nx.from_dict_of_lists(self.neighbours)))

    def step_scale(self, node: str) -> float:
        return self.weights.step_scale(node) if self.weights else 1.0

    def liars(self, node: str) -> int:
        """How many of `node`'s neighbours may be lying."""
        return most_liars([self.weight] * len(self.neighbours[node]), self.budget(node))

    def outside(self, node: str, neighbour: str) -> float:
        """The share of the two closed neighbourhoods that they do not have in common: 0 in a complete graph."""
        ours, theirs = ({name, *self.neighbours[name]} for name in (node, neighbour))
        return len(ours ^ theirs) / len(ours | theirs)

    @cached_property
    def complete(self) -> bool:
        return all(len(each) == len(self.neighbours) - 1 for each in self.neighbours.values())

    @cached_property
    def spectrum(self) -> list[float]:
        """The factors by which one round of plain gossip multiplies each kind of disagreement, in rising order."""
        if self.complete:
            return [0.0]
        adjacency = nx.to_numpy_array(nx.from_dict_of_lists(self.neighbours), list(self.neighbours))
        if weights := self.weights:
            adjacency *= [[weights.heft(node, other) for other in self.neighbours] for node in self.neighbours]
        # Gossip is reversible, so this symmetric matrix has its eigenvalues. The last is that of agreement itself.
        laplacian = np.diag(adjacency.sum(axis=1)) - np.sqrt(adjacency * adjacency.T)
        return [float(each) for each in np.linalg.eigvalsh(np.eye(len(adjacency)) - self.weight * laplacian)[:-1]]

    def mixing_rounds(self) -> int:
        """How many rounds of plain gossip would shrink any disagreement a hundredfold, kept within 10 and 100.

        A complete graph needs one, and a second for what the rule has clipped in the first.
        """
        if self.complete:
            return 2
        slowest = max(0.01, *map(abs, self.spectrum))
        return min(100, max(10, math.ceil(math.log(0.01) / math.log(slowest) - 1e-6)))

    def budget(self, node: str) -> float:
        """δ: how much of the weight around `node` may belong to liars."""
        if self.delta_max is not None:
            return self.delta_max
        match self.neighbours[node]:
            case [] | [_]:
                return 0.0
            case [left, right] if right not in self.neighbours[left]:
                return 0.0  # Removing either would cut the only path between them.
            case several:
                return max(1, len(several) // 5) * self.weight


def _regular(count: int, network: Network, rng: random.Random) -> "nx.Graph[int]":
    if network.degree >= count or network.degree * count % 2:
        raise PhalanxError(
            f"no regular graph has {count} nodes of degree {network.degree}: "
            "network.degree must be below the number of nodes, and one of the two must be even"
        )
    return nx.Graph(nx.random_regular_graph(network.degree, count, seed=rng))


def _torus(count: int, network: Network, rng: random.Random) -> "nx.Graph[int]":
    rows = max(divisor for divisor in range(1, math.isqrt(count) + 1) if count % divisor == 0)
    if rows == 1:
        raise PhalanxError(f"a torus needs rows × columns nodes, at least 2 × 2, and {count} is no such product")
    return nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, count // rows, periodic=True))


GRAPHS: dict[str, Callable[[int, Network, random.Random], "nx.Graph[int]"]] = {
    "complete": lambda count, *_: nx.complete_graph(count),
    "ring": lambda count, *_: nx.cycle_graph(count),
    "star": lambda count, *_: nx.star_graph(count - 1),
    "torus": _torus,
    "regular": _regular,
    "exponential": lambda count, *_: nx.circulant_graph(count, [2**k for k in range((count - 1).bit_length())]),
    "erdos-renyi": lambda count, network, rng: nx.gnp_random_graph(count, network.p, seed=rng),
}
RANDOM = {"regular", "erdos-renyi"}


def build(run: Run) -> Topology:
    """The run's graph, the same at every site. Refuses a graph that is in pieces."""
    members, shape = run.members, run.network.topology
    if not isinstance(shape, str):
        graph = _from_edges(shape, members)
    elif shape not in GRAPHS:
        raise unknown("network.topology", shape, GRAPHS)
    else:
        graph = _draw(shape, run)
    if apart := sorted(set(graph) - nx.node_connected_component(graph, 0)):
        names = ", ".join(members[index] for index in apart)
        raise PhalanxError(f"the graph is disconnected: no path leads from {members[0]} to {names}")
    neighbours = {
        members[index]: sorted((members[other] for other in graph[index] if other != index), key=name_order)
        for index in range(len(members))
    }
    built = Topology(neighbours, run.aggregation.delta_max, run.rows)
    for name in members if run.aggregation.pre == "bucketing" else ():
        # A liar spoils its whole pair, and no rule withstands half of what it is given.
        if 0 < (len(neighbours[name]) + 1) // 2 <= 2 * built.liars(name):
            raise PhalanxError(f"{name} has too few neighbours to withstand a liar after bucketing; leave out `pre`")
    return built


def mixing_rounds(run: Run, graph: Topology) -> int:
    """The rounds with no step that follow the last one, so that sites leave with one model."""
    if run.training.mixing_rounds is not None:
        return run.training.mixing_rounds
    return graph.mixing_rounds() if len(graph.neighbours) > 1 else 0


def _draw(shape: str, run: Run) -> "nx.Graph[int]":
    rng = random.Random(run.seed)
    for _ in range(DRAWS):
        graph = GRAPHS[shape](len(run.members), run.network, rng)
        if shape not in RANDOM:
            return graph
        if nx.is_connected(graph) and nx.is_connected(graph.subgraph(range(len(run.honest)))):
            return graph
    knob = "network.degree" if shape == "regular" else "network.p"
    raise PhalanxError(f"{DRAWS} draws of the {shape} graph were all disconnected; raise {knob}")


def _from_edges(edges: Iterable[list[str | int]], members: list[str]) -> "nx.Graph[int]":
    indices: dict[str | int, int] = {key: index for index, name in enumerate(members) for key in (name, index)}
    graph: nx.Graph[int] = nx.empty_graph(len(members))
    for edge in edges:
        if strangers := [end for end in edge if end not in indices]:
            raise PhalanxError(f"network.topology: the edge {edge} names {strangers[0]!r}, which is not a node")
        if indices[edge[0]] == indices[edge[1]]:
            raise PhalanxError(f"network.topology: the edge {edge} joins a node to itself")
        graph.add_edge(indices[edge[0]], indices[edge[1]])
    return graph
