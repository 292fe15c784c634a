"""The part of `phalanx check` that tests links. It answers as well as knocks, so no node need be running yet."""

import asyncio
import errno
import sys
import time
from typing import Any

import grpc

from phalanx.daemon.site import Site
from phalanx.errors import PhalanxError
from phalanx.protocol import handshake
from phalanx.run import topology
from phalanx.transport import channels
from phalanx.transport.channels import Unreachable
from phalanx.transport.endpoint import Endpoint
from phalanx.transport.links import knock
from phalanx.transport.streams import Context
from phalanx.v1 import peer_pb2 as pb

PROBE_SECONDS = 4.0
RETRY_SECONDS = 0.5
COURTESY_SECONDS = 2.0
"""Long enough for another site's check to try once more, and for an answer to get there."""


async def check_links(site: Site, hello: pb.Hello, wait: float) -> bool:
    """Print a line for each neighbour and relay as soon as it is known, and return whether all is well."""
    return await LinkCheck(site, hello, wait).run()


class LinkCheck:
    def __init__(self, site: Site, hello: pb.Hello, wait: float) -> None:
        self._site, self._name, self._hello = site, site.identity.name, hello
        self._endpoint = Endpoint(site.run, site.identity)
        self._wait, self._until = wait, time.monotonic() + wait
        self._checking: set[str] = set()
        """The neighbours that answered from a check of their own, and so will want an answer too."""
        self._answered: set[str] = set()
        hello.probe = True

    async def run(self) -> bool:
        neighbours = topology.build(self._site.run).neighbours[self._name]
        try:
            await self._open()
            verdicts = {
                name: asyncio.create_task(self._judge(name)) for name in (*neighbours, *self._site.identity.relays)
            }
            if verdicts and self._wait > COURTESY_SECONDS:
                await asyncio.wait(verdicts.values(), timeout=COURTESY_SECONDS)
                if absent := ", ".join(name for name, verdict in verdicts.items() if not verdict.done()):
                    print(f"Waiting up to {self._wait:g} s for {absent} to start `check` or `run`.", file=sys.stderr)
            sound = all(await asyncio.gather(*verdicts.values()))
            await self._let_others_finish(sound)
            return sound
        finally:
            await self._endpoint.close()

    async def _open(self) -> None:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Knock": grpc.unary_unary_rpc_method_handler(self._answer, pb.Hello.FromString, pb.Hello.SerializeToString),
            "Link": grpc.stream_stream_rpc_method_handler(self._decline),
            "Leave": grpc.unary_unary_rpc_method_handler(self._decline),
        }
        peer = grpc.method_handlers_generic_handler(channels.SERVICE, handlers)
        try:
            await self._endpoint.open(self._site.listen, [peer], probe=True)
        except PhalanxError as error:
            if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                raise
            try:  # If this site's own node holds the port, it answers for the site.
                async with self._endpoint.dial(self._name) as channel:
                    await channels.ping(channel, PROBE_SECONDS)
            except grpc.aio.AioRpcError:
                raise error from None

    async def _answer(self, theirs: pb.Hello | None, context: Context) -> pb.Hello:
        member = await channels.caller(context, self._site.identity)
        if not theirs or not theirs.probe:
            await self._decline(theirs, context)
        self._answered.add(member)
        return self._hello

    async def _decline(self, _: object, context: Context) -> None:
        await context.abort(channels.CHECKING, "this is `phalanx check`")

    async def _judge(self, name: str) -> bool:
        address, failure = self._endpoint.addresses.get(name) or self._endpoint.relays.get(name), None
        while True:
            try:
                sound, words = await (
                    self._probe(name) if name in self._endpoint.addresses else self._probe_relay(name)
                )
                break
            except Unreachable as latest:
                # Once could be a site that stopped at that very moment.
                certain = (latest.lasting and str(latest) == str(failure)) or not self._endpoint.relays
                failure = latest
                if certain or time.monotonic() >= self._until + COURTESY_SECONDS:
                    sound, words = False, f"{latest}{self._advice(address, latest)}"
                    break
            await asyncio.sleep(RETRY_SECONDS)
        print(f"{name}: {'ok' if sound else 'FAILED'}: {f'{address}: ' if address else ''}{words}", flush=True)
        return sound

    async def _probe(self, member: str) -> tuple[bool, str]:
        # A neighbour that only dials must dial a site that has an address itself, so no other relay will do.
        among = [self._name] if self._endpoint.addresses[self._name] else None
        try:
            async with self._endpoint.reach(member, among) as route:
                theirs = await knock(route.channel, self._hello, PROBE_SECONDS)
        except Unreachable:
            if among and not self._endpoint.addresses[member]:
                raise Unreachable("it only dials, and has not reached this site") from None
            raise
        if theirs.probe:
            self._checking.add(member)
        way = "it dials this site" if route.via == self._name else f"through {route.via}" if route.via else "reachable"
        reason = handshake.mismatch(self._hello, theirs)
        return not reason, reason or f"{way}, with the same run and model"

    async def _probe_relay(self, name: str) -> tuple[bool, str]:
        try:
            async with self._endpoint.dial(name) as channel:
                await channels.ping(channel, PROBE_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise Unreachable(*channels.diagnose(error)) from None
        return True, "the relay is reachable"

    def _advice(self, address: str | None, failure: Unreachable) -> str:
        if not address or failure.lasting or not channels.proxy(address):
            return ""
        if self._site.run.network.use_proxy:
            return " (dialled through the proxy)"
        return "; to go through this site's proxy, add --set network.use_proxy=true"

    async def _let_others_finish(self, sound: bool) -> None:
        """Other sites' checks need this one's answer, and may need it as their relay."""
        limit = max(self._until, time.monotonic() + PROBE_SECONDS) + COURTESY_SECONDS
        while (self._checking - self._answered or self._endpoint.relay.checking) and time.monotonic() < limit:
            await asyncio.sleep(0.05)
        if self._answered or not sound:
            await asyncio.sleep(COURTESY_SECONDS)
