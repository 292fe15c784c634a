"""A member's two ends of a circuit through a relay.

gRPC speaks TLS only over sockets, so each end copies the circuit's bytes to and from a socket on loopback.
Every call that works on a direct connection then works through a relay, with the same certificates.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc

from phalanx.errors import Violation
from phalanx.transport import channels, relay
from phalanx.transport.channels import LOOPBACK, Unreachable
from phalanx.transport.identity import Identity
from phalanx.transport.streams import BROKEN, begin, parse, until_one_ends
from phalanx.v1 import relay_pb2 as pb

OPENING_SECONDS = 8.0
REDIAL_SECONDS = 0.1, 1.0
FLUSH_SECONDS = 1.0
RINGS_PER_SECOND = 50

Dial = Callable[[], grpc.aio.Channel]
Socket = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Circuit:
    """The caller's end. `opened` gives a channel on which `member` itself has answered, or raises Unreachable."""

    def __init__(self, via: str, dial_relay: Dial, member: str, identity: Identity) -> None:
        self.via = via
        self.opened: asyncio.Future[grpc.aio.Channel] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(dial_relay, member, identity))

    def close(self) -> None:
        self.opened.cancel()
        self._task.cancel()

    async def _hold(self, dial_relay: Dial, member: str, identity: Identity) -> None:
        async with contextlib.AsyncExitStack() as held:
            try:
                async with asyncio.timeout(OPENING_SECONDS):
                    channel = await self._open(held, await held.enter_async_context(dial_relay()), member, identity)
            except (OSError, Violation, *BROKEN) as error:
                self.opened.set_exception(Unreachable(channels.diagnose(error)[0]))
                return
            self.opened.set_result(channel)
            # The channel outlives a broken circuit, so that its calls fail instead of being cancelled.
            await asyncio.Event().wait()

    async def _open(
        self, held: contextlib.AsyncExitStack, outer: grpc.aio.Channel, member: str, identity: Identity
    ) -> grpc.aio.Channel:
        call: Any = outer.stream_stream(f"/{relay.SERVICE}/Call")()
        await begin(call, pb.Packet(callee=member).SerializeToString())
        parse(pb.Packet, await call.read())

        offences: list[Violation] = []

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            held.callback(writer.close)
            if door.is_serving():
                door.close()
                held.callback(asyncio.create_task(_splice((reader, writer), call, offences.append)).cancel)

        door = await asyncio.start_server(accept, LOOPBACK, 0)
        held.callback(door.close)
        address = f"{LOOPBACK}:{door.sockets[0].getsockname()[1]}"
        inner: grpc.aio.Channel = await held.enter_async_context(channels.dial(address, member, identity, False))
        try:
            await channels.ping(inner)
        except grpc.aio.AioRpcError as error:
            raise offences[0] if offences else error from None
        return inner


async def attend(dial_relay: Dial, port: int, members: int, probe: bool) -> None:
    """The callee's end. Stay in touch with one relay for ever, and put each of its calls through to `port`."""
    shortest, longest = REDIAL_SECONDS
    pause, answering = shortest, set[asyncio.Task[None]]()
    try:
        while True:
            with contextlib.suppress(TimeoutError, Violation, *BROKEN):
                async with dial_relay() as channel:
                    rings: Any = channel.unary_stream(f"/{relay.SERVICE}/Attend", pb.Attendance.SerializeToString)
                    rings = rings(pb.Attendance(probe=probe))
                    while True:
                        async with asyncio.timeout(3 * relay.HEARTBEAT_SECONDS):
                            ticket = parse(pb.Ring, await rings.read()).ticket
                        if ticket and len(answering) < relay.CIRCUITS_PER_PAIR * members:
                            answering.add(task := asyncio.create_task(_answer(dial_relay, ticket, port)))
                            task.add_done_callback(answering.discard)
                        await asyncio.sleep(1 / RINGS_PER_SECOND)
            await asyncio.sleep(pause)
            pause = min(longest, 2 * pause)
    finally:
        for task in answering:
            task.cancel()


async def _answer(dial_relay: Dial, ticket: int, port: int) -> None:
    with contextlib.suppress(OSError, *BROKEN):
        async with dial_relay() as channel:
            call: Any = channel.stream_stream(f"/{relay.SERVICE}/Answer")()
            async with asyncio.timeout(OPENING_SECONDS):
                await call.write(pb.Packet(ticket=ticket).SerializeToString())
            await _splice(await asyncio.open_connection(LOOPBACK, port), call)


async def _splice(socket: Socket, call: Any, note: Callable[[Violation], None] = lambda _: None) -> None:
    """Copy both ways until either side ends, or the relay sends what `note` is then told of."""
    reader, writer = socket

    async def send() -> None:
        while data := await reader.read(relay.PACKET_BYTES):
            await call.write(pb.Packet(data=data).SerializeToString())
        await call.done_writing()
        await asyncio.sleep(FLUSH_SECONDS)  # The relay hangs up sooner, once it has passed on the last bytes.

    async def receive() -> None:
        while True:
            async with asyncio.timeout(relay.IDLE_SECONDS):
                if not isinstance(packet := await call.read(), bytes):
                    return
                writer.write(relay.payload(packet))
                await writer.drain()

    try:
        await until_one_ends(send(), receive())
    except Violation as violation:
        note(Violation(f"the relay broke the protocol: {violation}"))
    finally:
        writer.close()
