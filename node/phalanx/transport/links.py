"""All of a node's links: who dials whom, the handshake, and redialling."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import grpc

from phalanx.errors import Violation
from phalanx.protocol import wire
from phalanx.protocol.core import Core
from phalanx.protocol.messages import Goodbye
from phalanx.run.config import Run
from phalanx.transport import channels
from phalanx.transport.identity import Identity
from phalanx.transport.link import BROKEN, Gate, Link, Stream
from phalanx.v1 import peer_pb2 as pb

HANDSHAKE_SECONDS = 8.0
REDIAL_SECONDS = 0.1, 1.0

Context = grpc.aio.ServicerContext[Any, Any]


class Links:
    """Keeps one link open to each wanted member.

    Of a pair, the earlier name dials, unless the later one has no address. The other side knocks,
    so that it too learns what is wrong, and so that a node that restarts is dialled at once.
    It calls `settle` whenever it has told `core` something.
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
        self._use_proxy = run.network.use_proxy
        self._addresses = {peer.name: peer.address for peer in run.peers}
        self._order = {name: index for index, name in enumerate(run.members)}
        self._server: grpc.aio.Server | None = None
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._knocked: dict[str, asyncio.Event] = {}
        self._greeting: set[str] = set()
        self._bytes_closed = 0
        self._closing = False

    @property
    def bytes_sent(self) -> int:
        """The length of all messages so far, without TLS and HTTP/2 framing."""
        return self._bytes_closed + sum(link.bytes_sent for link in list(self.open.values()))

    async def listen(self, address: str) -> None:
        handlers = {
            "Link": grpc.stream_stream_rpc_method_handler(self._serve_link),
            "Knock": grpc.unary_unary_rpc_method_handler(
                self._serve_knock, pb.Hello.FromString, pb.Hello.SerializeToString
            ),
            "Leave": grpc.unary_unary_rpc_method_handler(self._serve_leave),
        }
        self._server = channels.listen(address, self._identity)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(channels.SERVICE, handlers)])
        await self._server.start()

    def reachable(self, member: str) -> bool:
        return bool(self._addresses[member] or self._addresses[self._identity.name])

    def want(self, member: str) -> None:
        if member not in self._keepers and self._addresses[member] and not self._closing:
            self._knocked[member] = asyncio.Event()
            self._keepers[member] = asyncio.create_task(self._keep(member))

    def flush(self, member: str) -> None:
        if link := self.open.get(member):
            link.flush()

    def hang_up(self, member: str, reason: str) -> None:
        if link := self.open.get(member):
            link.close(reason)

    async def close(self) -> None:
        self._closing = True
        for link in self.open.values():
            link.close("this node is stopping")
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)
        if self._server:
            await self._server.stop(None)

    # Dialling

    def _dials(self, member: str) -> bool:
        name = self._identity.name
        return not self._addresses[name] or self._order[name] < self._order[member]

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
        address = self._addresses[member]
        assert address
        try:
            async with channels.dial(address, member, self._identity, self._use_proxy) as channel:
                if not self._dials(member):
                    self._agree(member, await knock(channel, self._core.hello))
                    return False
                call: Any = channel.stream_stream(f"/{channels.SERVICE}/Link")()
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    # If the call has failed, reading says why and writing does not.
                    with contextlib.suppress(*BROKEN):
                        await call.write(wire.pack(self._core.hello))
                    theirs = await self._read_hello(member, call)
                if theirs and self._agree(member, theirs):
                    await self._run(member, call, theirs)
                    return True
        except grpc.aio.AioRpcError as error:
            reason, lasting = channels.diagnose(error)
            # Once could be a peer that died at that very moment.
            if lasting and self.trouble.get(member) == reason:
                self._refuse(member, reason)
            self.trouble[member] = reason
        except (TimeoutError, Violation, *BROKEN) as error:
            self.trouble[member] = str(error) or "no answer"
        return False

    # Being dialled

    async def _caller(self, context: Context) -> str:
        [presented] = context.auth_context()["x509_pem_cert"]
        member = self._identity.member(presented)
        if member is None or member == self._identity.name:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this certificate is not listed in the run file")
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
        member = await self._caller(context)
        if member in self._greeting or not self._accepts(member):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "try again later")
        self._greeting.add(member)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if (theirs := await self._read_hello(member, context)) is None:
                    return
                await context.write(wire.pack(answer := self._answer(member, theirs)))
        except (TimeoutError, Violation, *BROKEN):
            return
        finally:
            self._greeting.discard(member)
        if not answer.name_taken and self._agree(member, theirs):
            await self._run(member, context, theirs)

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
