"""All of a node's links: who dials whom, the handshake, and redialling."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from phalanx.errors import Violation
from phalanx.protocol import wire
from phalanx.protocol.core import Core
from phalanx.protocol.membership import Sign, State
from phalanx.protocol.messages import Goodbye
from phalanx.run.config import Run
from phalanx.transport import channels
from phalanx.transport.channels import Unreachable
from phalanx.transport.circuits import REDIAL_SECONDS
from phalanx.transport.endpoint import Endpoint
from phalanx.transport.identity import Identity
from phalanx.transport.link import Gate, Link
from phalanx.transport.relayed import RelayedLinks
from phalanx.transport.streams import BROKEN, Context, Stream, begin
from phalanx.v1 import peer_pb2 as pb

HANDSHAKE_SECONDS = 8.0


class Links:
    """Keeps one link open to each wanted member.

    Of a pair, the earlier name dials, unless only it has an address. If neither has, it dials through a relay.
    The other side knocks, so that it too learns what is wrong, and so that a node that restarts is
    dialled at once. It calls `settle` whenever it has told `core` something.
    """

    def __init__(
        self,
        run: Run,
        identity: Identity,
        core: Core,
        settle: Callable[[], None],
        fail: Callable[[Exception], None],
        gate: Gate | None,
    ) -> None:
        self.open: dict[str, Link] = {}
        self.trouble: dict[str, str] = {}
        """Why the last attempt to reach each member failed."""
        self._identity, self._core, self._settle, self._fail, self._gate = identity, core, settle, fail, gate
        self.endpoint = Endpoint(run, identity)
        self.relayed = RelayedLinks(self.endpoint, identity, self._greet, self._excuse)
        self._addresses = self.endpoint.addresses
        self._order = {name: index for index, name in enumerate(run.members)}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._knocked: dict[str, asyncio.Event] = {}
        self._greeting: set[str] = set()
        self._bytes_closed = 0
        self._closing = False

    @property
    def bytes_sent(self) -> int:
        """The length of all messages so far, without TLS and HTTP/2 framing."""
        return self._bytes_closed + sum(link.bytes_sent for link in list(self.open.values()))

    async def listen(self, address: str | None) -> None:
        """`address` is None for a site that only dials, which is then reached through relays."""
        handlers = {
            "Link": grpc.stream_stream_rpc_method_handler(self._serve_link),
            "Knock": grpc.unary_unary_rpc_method_handler(
                self._serve_knock, pb.Hello.FromString, pb.Hello.SerializeToString
            ),
            "Leave": grpc.unary_unary_rpc_method_handler(self._serve_leave),
        }
        peer = grpc.method_handlers_generic_handler(channels.SERVICE, handlers)
        await self.endpoint.open(address, [peer, self.relayed.service()])

    def reachable(self, member: str) -> bool:
        return bool(self._addresses[member] or self._addresses[self._identity.name] or self.endpoint.relays)

    def want(self, member: str) -> None:
        comes_by_itself = self._addresses[self._identity.name] and not self._addresses[member]
        if member not in self._keepers and not comes_by_itself and not self._closing:
            self._knocked[member] = asyncio.Event()
            self._keepers[member] = asyncio.create_task(self._keep(member))

    def flush(self, member: str) -> None:
        if link := self.open.get(member):
            link.flush()

    def hang_up(self, member: str, reason: str) -> None:
        if link := self.open.get(member):
            link.close(reason)

    async def close(self, stay: Callable[[], bool]) -> None:
        """End this node's own links, and go on carrying those of others for as long as `stay` says so."""
        self._closing = True
        for link in self.open.values():
            link.close("this node is stopping")
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)
        await self.relayed.close()
        while self.endpoint.relay.circuits.total() and stay():
            await asyncio.sleep(0.02)
        await self.endpoint.close()

    # Dialling

    def _dials(self, member: str) -> bool:
        name = self._identity.name
        if bool(self._addresses[name]) != bool(self._addresses[member]):
            return not self._addresses[name]
        return self._order[name] < self._order[member]

    async def _keep(self, member: str) -> None:
        shortest, longest = REDIAL_SECONDS
        pause, knocked = shortest, self._knocked[member]
        while not self._closing:
            knocked.clear()
            if member in self.open or not self._accepts(member) or await self._attempt(member):
                pause = shortest
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if member not in self.open else longest / 4):
                    await knocked.wait()
            pause = min(longest, 2 * pause)

    async def _attempt(self, member: str) -> bool:
        """Dial or knock once. True if a link was opened, and has now ended."""
        try:
            if not self._dials(member):
                async with self.endpoint.reach(member) as route:
                    self._agree(member, await knock(route.channel, self._core.hello))
                return False
            async with self._dial(member) as stream:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    await begin(stream, wire.pack(self._core.hello))
                    theirs = await self._read_hello(member, stream)
                if theirs and self._agree(member, theirs):
                    await self._run(member, stream, theirs)
                    return True
        except Unreachable as failure:
            # Once could be a peer that died at that very moment.
            if failure.lasting and self.trouble.get(member) == str(failure):
                self._refuse(member, str(failure))
            self.trouble[member] = str(failure)
        return False

    @contextlib.asynccontextmanager
    async def _dial(self, member: str) -> AsyncIterator[Stream]:
        if self._addresses[member]:
            async with self.endpoint.reach(member) as route:
                call: Any = route.channel.stream_stream(f"/{channels.SERVICE}/Link")()
                yield call
        else:
            async with self.relayed.dial(member) as stream:
                yield stream

    # Being dialled

    async def _caller(self, context: Context) -> str:
        if (member := await channels.caller(context, self._identity)) == self._identity.name:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "a member has no link to itself")
        return member

    async def _serve_knock(self, theirs: pb.Hello | None, context: Context) -> pb.Hello:
        member = await self._caller(context)
        if theirs and not theirs.probe and self._agree(member, theirs) and not self._closing:
            self.want(member)
            if member in self._knocked:
                self._knocked[member].set()
        return self._answer(member, theirs) if theirs else self._core.hello

    async def _serve_leave(self, _: bytes, context: Context) -> bytes:
        self._core.on_goodbye(await self._caller(context), Goodbye.LEAVING, time.monotonic())
        self._settle()
        return b""

    async def _serve_link(self, _: object, context: Context) -> None:
        await self._greet(await self._caller(context), context)

    async def _greet(self, member: str, stream: Stream) -> None:
        if member in self._greeting or not self._accepts(member):
            return
        self._greeting.add(member)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if (theirs := await self._read_hello(member, stream)) is None:
                    return
                await stream.write(wire.pack(answer := self._answer(member, theirs)))
        except (TimeoutError, Violation, *BROKEN):
            return
        finally:
            self._greeting.discard(member)
        if not answer.name_taken and self._agree(member, theirs):
            await self._run(member, stream, theirs)

    # Both sides

    async def _read_hello(self, member: str, stream: Stream) -> pb.Hello | None:
        data = await stream.read()
        if self._gate:
            await self._gate(member)
        return wire.unpack_hello(data) if isinstance(data, bytes) else None

    def _agree(self, member: str, theirs: pb.Hello) -> bool:
        if reason := self._core.admission.objection(theirs):
            self.trouble[member] = reason
            self._refuse(member, reason)
        return not reason

    def _refuse(self, member: str, reason: str) -> None:
        self._core.on_refused(member, reason, time.monotonic())
        self._settle()

    def _answer(self, member: str, theirs: pb.Hello) -> pb.Hello:
        answer = self._core.answer(member, theirs)
        self._settle()
        return answer

    def _excuse(self, member: str) -> None:
        """While a link may be between two relays, its member counts as heard, and so is still waited for."""
        membership = self._core.membership
        if member in self.open and membership[member].state is State.ALIVE:
            membership.observe(member, Sign.HEARD, "", self._core.clock, self._core.barrier.round)

    def _accepts(self, member: str) -> bool:
        return self._core.accepts(member, time.monotonic())

    async def _run(self, member: str, stream: Stream, theirs: pb.Hello) -> None:
        if self._closing:
            return
        self.hang_up(member, "a newer link replaced it")  # The member restarted, or saw the old link die first.
        link = self.open[member] = Link(member, stream, self._core)
        self.trouble.pop(member, None)
        reason = "the link closed"
        try:
            self._core.on_link(member, theirs, time.monotonic())
            self._settle()
            reason = await link.run(self._settle, self._gate)
        except Exception as error:
            self._fail(error)  # gRPC would swallow it.
        finally:
            self._bytes_closed += link.bytes_sent
            if self.open.get(member) is link:
                del self.open[member]
                self._core.on_closed(member, reason, time.monotonic())
                self._settle()


async def knock(channel: grpc.aio.Channel, hello: pb.Hello, seconds: float = HANDSHAKE_SECONDS) -> pb.Hello:
    """Trade hellos without opening a link. Raises AioRpcError or Violation."""
    call: Any = channel.unary_unary(f"/{channels.SERVICE}/Knock", pb.Hello.SerializeToString, pb.Hello.FromString)
    if not isinstance(theirs := await call(hello, timeout=seconds), pb.Hello):
        raise Violation("its answer was not a hello")
    return theirs
