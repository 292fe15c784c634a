"""Who hosts a lost peer's virtual agent. Every node works it out alone, from its own view of the members."""

import hashlib
from collections.abc import Callable

from phalanx.run.topology import Topology


def order(graph: Topology, peer: str) -> list[str]:
    """`peer`'s neighbours, shuffled by a hash of both names so that agents spread over the hosts."""
    return sorted(graph.neighbours[peer], key=lambda host: hashlib.sha256(f"{peer}/{host}".encode()).digest())


def rightful(graph: Topology, peer: str, gone: Callable[[str], bool]) -> str | None:
    return next((host for host in order(graph, peer) if not gone(host)), None)
