"""Telling members that a site has withdrawn, when its node is no longer running."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.run.config import Run
from phalanx.transport import channels
from phalanx.transport.channels import Unreachable
from phalanx.transport.circuits import REDIAL_SECONDS
from phalanx.transport.endpoint import Endpoint
from phalanx.transport.identity import Identity
from phalanx.v1 import peer_pb2 as pb

CALL_SECONDS = 5.0


async def tell(run: Run, identity: Identity, listen: str | None, members: Sequence[str]) -> dict[str, str]:
    """Returns those that did not confirm it, each with the cause."""
    endpoint = Endpoint(run, identity)
    if listen and not all(endpoint.addresses[member] for member in members):
        with contextlib.suppress(PhalanxError):  # Other relays may do.
            await endpoint.open(listen, [])  # This site may be the only one that the others dial.
    try:
        failures = await asyncio.gather(*(_tell(endpoint, member) for member in members))
    finally:
        await endpoint.close()
    return {member: failure for member, failure in zip(members, failures, strict=True) if failure}


async def _tell(endpoint: Endpoint, member: str) -> str | None:
    give_up = time.monotonic() + (0 if endpoint.addresses[member] else CALL_SECONDS)
    while True:
        try:
            async with endpoint.reach(member) as route:
                call: Any = route.channel.unary_unary(f"/{channels.SERVICE}/Leave", pb.Goodbye.SerializeToString)
                await call(pb.Goodbye(reason=pb.Goodbye.REASON_LEAVING), timeout=CALL_SECONDS)
            return None
        except Unreachable as failure:
            if time.monotonic() >= give_up:
                return str(failure)
        await asyncio.sleep(REDIAL_SECONDS[1] / 2)
