"""A site's place in the network: what it serves, and the way to each member, direct or through a relay."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import NamedTuple

import grpc

from phalanx.errors import Violation
from phalanx.run.config import Run
from phalanx.transport import channels, circuits
from phalanx.transport.channels import Unreachable
from phalanx.transport.circuits import Circuit
from phalanx.transport.identity import Identity
from phalanx.transport.relay import Relay
from phalanx.transport.streams import BROKEN

MAX_RELAYS = 16
"""A site that only dials keeps a connection to each."""
HEAD_START_SECONDS = 0.4
"""Each relay is given this long before the next is tried as well."""
BLAME_SECONDS = 60.0
"""A relay that has failed a pair is tried last for this long."""
STOP_SECONDS = 1.0


class Route(NamedTuple):
    channel: grpc.aio.Channel
    via: str | None


class Endpoint:
    def __init__(self, run: Run, identity: Identity) -> None:
        self.relay = Relay(identity)
        self.addresses = {peer.name: peer.address for peer in run.peers}
        dedicated = {each.name: each.address for each in run.relays if each.name in identity.relays}
        members = {name: address for name in run.members if (address := self.addresses.get(name))}
        self.relays = dict([*dedicated.items(), *members.items()][:MAX_RELAYS])
        """The address of each machine that carries links."""
        self._identity, self._use_proxy = identity, run.network.use_proxy
        self._server: grpc.aio.Server | None = None
        self._attending: list[asyncio.Task[None]] = []
        self._blamed: dict[tuple[str, str], float] = {}
        self._own_address: str | None = None

    async def open(self, listen: str | None, services: Sequence[grpc.GenericRpcHandler], probe: bool = False) -> None:
        """Serve at `listen`, and through every relay if this site only dials. `probe` yields to its running node."""
        dial_only = not self.addresses.get(self._identity.name) and self._identity.name in self.addresses
        if not listen and not dial_only:
            return
        self._own_address = listen and channels.on_this_machine(listen)
        server, port = channels.listen(listen, self._identity, inside=dial_only)
        server.add_generic_rpc_handlers([*services, *([] if dial_only else [self.relay.service()])])
        await server.start()
        self._server = server
        for via in self.relays if dial_only else ():
            attendance = circuits.attend(partial(self.dial, via), port, len(self.addresses), probe)
            self._attending.append(asyncio.create_task(attendance))

    async def close(self) -> None:
        if self._server:
            # The port and every call close at once. But gRPC then waits, for up to an hour, until it has written
            # what it had begun to write to a machine that has vanished.
            self._stopping = asyncio.create_task(self._server.stop(None))
            await asyncio.wait([self._stopping], timeout=STOP_SECONDS)
        for task in self._attending:
            task.cancel()
        await asyncio.gather(*self._attending, return_exceptions=True)

    def dial(self, name: str) -> grpc.aio.Channel:
        """A channel to a member or a relay that has an address."""
        if name == self._identity.name and self._own_address:
            return channels.dial(self._own_address, name, self._identity, use_proxy=False)
        return channels.dial(self.addresses.get(name) or self.relays[name], name, self._identity, self._use_proxy)

    @contextlib.asynccontextmanager
    async def reach(self, member: str, among: Collection[str] | None = None) -> AsyncIterator[Route]:
        """A channel to `member`, through a relay if it only dials. A call on it that fails raises Unreachable."""
        circuit = None if self.addresses[member] else await self.call(member, among)
        try:
            if circuit:
                yield Route(circuit.opened.result(), circuit.via)
            else:
                async with self.dial(member) as channel:
                    yield Route(channel, None)
        except (TimeoutError, Violation, *BROKEN) as error:
            reason, lasting = channels.diagnose(error)
            if circuit:
                # A relay can make a connection fail in any way that it likes, so none is held against the member.
                self.blame(member, circuit.via)
                raise Unreachable(f"through {circuit.via}: {reason}") from None
            raise Unreachable(reason, lasting) from None
        finally:
            if circuit:
                circuit.close()

    async def call(self, member: str, among: Collection[str] | None = None) -> Circuit:
        """An open circuit through the first relay that works, for the caller to close. Raises Unreachable."""
        waiting = self._in_order(member, self.relays if among is None else among)
        tried: list[Circuit] = []
        chosen = None
        try:
            while not chosen:
                if waiting:
                    via = waiting.pop(0)
                    tried.append(Circuit(via, partial(self.dial, via), member, self._identity))
                if not (opening := [each.opened for each in tried if not each.opened.done()]):
                    causes = "; ".join(f"through {each.via}: {each.opened.exception()}" for each in tried)
                    raise Unreachable(causes or "it only dials, and no other member or relay has an address")
                patience = HEAD_START_SECONDS if waiting else None
                await asyncio.wait(opening, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                chosen = next((each for each in tried if each.opened.done() and not each.opened.exception()), None)
            return chosen
        finally:
            for each in tried:
                if each is not chosen:
                    each.close()

    def blame(self, member: str, via: str) -> None:
        self._blamed[member, via] = time.monotonic()

    def _in_order(self, member: str, relays: Collection[str]) -> list[str]:
        """Machines that only relay come before members. Each pair has its own order of each, to spread the load."""
        name, forgiven = self._identity.name, time.monotonic() - BLAME_SECONDS

        def rank(via: str) -> tuple[float, bool, bytes]:
            lot = hashlib.sha256(repr((via, sorted((name, member)))).encode()).digest()
            return max(forgiven, self._blamed.get((member, via), forgiven)), via in self.addresses, lot

        return sorted((via for via in relays if via != name or self._own_address), key=rank)
