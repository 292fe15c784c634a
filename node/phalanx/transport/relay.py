"""The relay's side of relay.proto. It copies bytes that it cannot read, one packet at a time."""

import asyncio
import contextlib
import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import grpc

from phalanx.errors import Violation
from phalanx.transport import channels
from phalanx.transport.identity import Identity
from phalanx.transport.streams import BROKEN, Context, Stream, parse, until_one_ends
from phalanx.v1 import relay_pb2 as pb

SERVICE = "phalanx.v1.Relay"
PACKET_BYTES = 32 << 10
"""gRPC hands over only whole messages, so a longer packet would make a slow link seem silent."""
CIRCUITS_PER_PAIR = 4
"""A link, the one that is replacing it, a knock and a check."""
ATTENDANTS_PER_MEMBER = 4
HEARTBEAT_SECONDS = 5.0
ANSWER_SECONDS = 5.0
IDLE_SECONDS = 60.0
"""A link sends heartbeats, so a circuit that carries nothing for this long has lost an end."""


@dataclass(eq=False)
class _Attendant:
    probe: bool
    tickets: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    replaced: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Ringing:
    callee: str
    answer: asyncio.Future[Stream]
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self, identity: Identity) -> None:
        self.circuits: Counter[tuple[str, str]] = Counter()
        """How many each caller has to each callee."""
        self.carried = 0
        """Bytes so far."""
        self._identity = identity
        self._attendants: defaultdict[str, list[_Attendant]] = defaultdict(list)
        self._ringing: dict[int, _Ringing] = {}

    @property
    def checking(self) -> bool:
        """Whether a site's `phalanx check` is relying on this relay."""
        return any(each.probe for attendants in self._attendants.values() for each in attendants)

    def service(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Attend": grpc.unary_stream_rpc_method_handler(self._attend, pb.Attendance.FromString),
            "Call": grpc.stream_stream_rpc_method_handler(self._call),
            "Answer": grpc.stream_stream_rpc_method_handler(self._answer),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def _attend(self, attendance: pb.Attendance | None, context: Context) -> None:
        attendants = self._attendants[await channels.caller(context, self._identity)]
        attendants.append(attendant := _Attendant(bool(attendance and attendance.probe)))
        for oldest in attendants[:-ATTENDANTS_PER_MEMBER]:
            oldest.replaced.set()  # Most likely its machine vanished without closing the connection.
        try:
            await until_one_ends(self._ring(attendant, context), attendant.replaced.wait())
        finally:
            attendants.remove(attendant)

    async def _ring(self, attendant: _Attendant, context: Context) -> None:
        ticket = 0
        while True:
            async with asyncio.timeout(IDLE_SECONDS):
                await context.write(pb.Ring(ticket=ticket).SerializeToString())
            ticket = 0
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    ticket = await attendant.tickets.get()

    async def _call(self, _: object, context: Context) -> None:
        caller = await channels.caller(context, self._identity)
        callee = (await _first_packet(context)).callee
        if callee not in self._identity.certificates or callee == caller:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the relay's run file lists no such other member")
        if not (attendants := self._attendants[callee]):
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has not dialled the relay")
        if self.circuits[caller, callee] >= CIRCUITS_PER_PAIR:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the two have too many circuits")
        ticket = secrets.randbits(63) + 1
        ringing = self._ringing[ticket] = _Ringing(callee, asyncio.get_running_loop().create_future())
        self.circuits[caller, callee] += 1
        try:
            for attendant in [each for each in attendants if not each.probe] or attendants:
                if attendant.tickets.qsize() < CIRCUITS_PER_PAIR * len(self._identity.certificates):
                    attendant.tickets.put_nowait(ticket)
            if not (await asyncio.wait([ringing.answer], timeout=ANSWER_SECONDS))[0]:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "it did not answer")
            with contextlib.suppress(TimeoutError, Violation, *BROKEN):
                await self._join(context, ringing.answer.result())
        finally:
            self.circuits[caller, callee] -= 1
            del self._ringing[ticket]
            ringing.over.set()

    async def _answer(self, _: object, context: Context) -> None:
        member = await channels.caller(context, self._identity)
        ringing = self._ringing.get((await _first_packet(context)).ticket)
        if not ringing or ringing.callee != member or ringing.answer.done():
            await context.abort(grpc.StatusCode.NOT_FOUND, "nobody is calling with that ticket")
        ringing.answer.set_result(context)
        await ringing.over.wait()

    async def _join(self, caller: Stream, callee: Stream) -> None:
        async def copy(source: Stream, sink: Stream) -> None:
            # The next packet is read only when this one is written, so a slow end holds up its sender.
            while isinstance(packet := await source.read(), bytes):
                self.carried += len(payload(packet))
                await sink.write(packet)
                if not idle.expired():
                    idle.reschedule(asyncio.get_running_loop().time() + IDLE_SECONDS)

        async with asyncio.timeout(IDLE_SECONDS) as idle:
            await caller.write(b"")
            await until_one_ends(copy(caller, callee), copy(callee, caller))


def payload(packet: bytes) -> bytes:
    """Raises Violation."""
    data = parse(pb.Packet, packet).data
    if not 0 < len(data) <= PACKET_BYTES or len(packet) > len(data) + 8:
        raise Violation(f"it sent a packet that does not hold 1 to {PACKET_BYTES} bytes")
    return data


async def _first_packet(context: Context) -> pb.Packet:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return parse(pb.Packet, await context.read())
    except (TimeoutError, Violation):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be a packet")
