"""`phalanx leave`: withdrawing a site for good."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from phalanx.daemon.site import Site
from phalanx.errors import PhalanxError
from phalanx.run import topology
from phalanx.store import lock, results
from phalanx.transport import channels
from phalanx.v1 import peer_pb2 as pb

CALL_SECONDS = 5.0
MARKS = (lock.LOCK, "checkpoints")
"""Either shows that a folder is a node's."""


def leave(site: Site) -> tuple[bool, dict[str, str], list[str]]:
    """Stop the site's node if it runs, and tell the neighbours.

    Returns whether it ran, who was not reached, and who need not be: a site erases its memory as it ends with a model.
    """
    was_running, unreached = lock.withdraw(site.folder), asyncio.run(_tell_all(site))
    result = results.finished(site.folder, site.run)
    over = [name for name in unreached if result and name in result.signers]
    return was_running, {name: cause for name, cause in unreached.items() if name not in over}, over


def forget(place: Path) -> Iterator[Path]:
    """Erase the memory of the node, or of each of the nodes, in `place`."""
    folders = [each for each in (place, *sorted(place.glob("*/"))) if any((each / name).exists() for name in MARKS)]
    if not folders:
        raise PhalanxError(f"no node has run in {place}")
    for folder in folders:
        with lock.exclusive(folder):
            lock.erase_memory(folder)
        yield folder


async def _tell_all(site: Site) -> dict[str, str]:
    neighbours = topology.build(site.run).neighbours[site.identity.name]
    failures = await asyncio.gather(*(_tell(site, name) for name in neighbours))
    return {name: failure for name, failure in zip(neighbours, failures, strict=True) if failure}


async def _tell(site: Site, member: str) -> str | None:
    address = next(peer.address for peer in site.run.peers if peer.name == member)
    if not address:
        return "it only dials"
    try:
        async with channels.dial(address, member, site.identity, site.run.network.use_proxy) as channel:
            call: Any = channel.unary_unary(f"/{channels.SERVICE}/Leave", pb.Goodbye.SerializeToString)
            await call(pb.Goodbye(reason=pb.Goodbye.REASON_LEAVING), timeout=CALL_SECONDS)
    except grpc.aio.AioRpcError as error:
        return channels.diagnose(error)[0]
    return None
