"""`phalanx leave`: withdrawing a site for good."""

import asyncio
from typing import Any

import grpc

from phalanx.daemon.site import Site
from phalanx.run import topology
from phalanx.store import lock
from phalanx.transport import channels
from phalanx.v1 import peer_pb2 as pb

CALL_SECONDS = 5.0


def leave(site: Site) -> tuple[bool, dict[str, str]]:
    """Stop the site's node if it runs, and tell the neighbours. Returns whether it ran, and who was not reached."""
    was_running = lock.withdraw(site.folder)
    return was_running, asyncio.run(_tell_all(site))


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
