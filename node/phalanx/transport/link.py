"""One open stream to one member."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import grpc

from phalanx.errors import Violation
from phalanx.protocol.messages import Frame, Goodbye, Status
from phalanx.transport import wire
from phalanx.transport.feed import Feed

# A finished call fails in a different way depending on the side, and on whether it is read or written.
BROKEN = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError, grpc._cython.cygrpc.ExecuteBatchError)  # type: ignore[attr-defined]

CONTROL_PER_SECOND = 200
"""Messages other than chunks are read no faster than this, after a burst of as many."""


class Stream(Protocol):
    """What the client's call and the server's context have in common."""

    def read(self) -> Awaitable[Any]: ...
    def write(self, message: bytes, /) -> Awaitable[None]: ...


class Link:
    """A reader task, and the single writer task that a gRPC stream allows.

    Nothing here waits for a write: a peer that never reads blocks only this link's writer, and
    what is waiting to be sent is one message of each kind plus whatever the feeds hold anyway.
    """

    def __init__(self, member: str, stream: Stream, size: int) -> None:
        self.member = member
        self.feeds: list[Feed] = []
        self.round_trip: float | None = None
        self.last_write = time.monotonic()
        self.bytes_sent = 0
        self.violated = False
        self._stream = stream
        self._reader = wire.Reader(size)
        self._pending: dict[object, wire.Control] = {}
        self._sent: dict[Feed, int] = {}
        self._stale: set[str] = set()
        self._wake = asyncio.Event()
        self._closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._pings, self._pinged = 0, 0.0
        self._allowance_at = 0.0

    def send(self, message: wire.Control) -> None:
        """Queue `message`, in place of any unsent one of its kind."""
        self._pending[message if isinstance(message, wire.Resync) else type(message)] = message
        self._wake.set()

    def flush(self) -> None:
        """The feeds have something new."""
        self._wake.set()

    def ping(self) -> None:
        """Measure the round trip: often on a new link, and then seldom."""
        now = time.monotonic()
        if now - self._pinged >= (0.25 if self._pings < 4 else 10):
            self._pings, self._pinged = self._pings + 1, now
            self.send(wire.Ping(self._pings))

    def close(self, reason: str) -> None:
        if not self._closed.done():
            self._closed.set_result(reason)

    async def run(
        self,
        deliver: Callable[["Link", wire.News], None],
        gate: Callable[[str], Awaitable[None]] | None,
    ) -> str:
        """Hand each message to `deliver` until the link ends, and say why it did."""
        tasks = [asyncio.create_task(self._guard(work)) for work in (self._read(deliver, gate), self._write())]
        endings: list[asyncio.Future[Any]] = [self._closed, *tasks]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled():
                    task.result()  # Anything unexpected is a bug of ours, and must not pass for a lost peer.
        finally:
            self.close("the link closed")
            for task in tasks:
                task.cancel()
        return self._closed.result()

    async def _guard(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Violation as violation:
            self.violated = True
            self.close(f"it broke the protocol: {violation}")
        except BROKEN:
            pass

    async def _read(
        self,
        deliver: Callable[["Link", wire.News], None],
        gate: Callable[[str], Awaitable[None]] | None,
    ) -> None:
        while isinstance(data := await self._stream.read(), bytes):
            if gate:
                await gate(self.member)
            if self._closed.done():
                return
            message = self._reader.read(data)
            if message is None or isinstance(message, Frame):
                deliver(self, message)
                continue
            deliver(self, self._handle(message))
            if isinstance(message, Goodbye):
                return
            now = time.monotonic()
            self._allowance_at = max(self._allowance_at, now - 1) + 1 / CONTROL_PER_SECOND
            if self._allowance_at > now:
                await asyncio.sleep(self._allowance_at - now)

    def _handle(self, message: wire.Control) -> wire.News:
        match message:
            case wire.Ping(number):
                self.send(wire.Pong(number))
            case wire.Pong(number) if number == self._pings:
                self.round_trip = time.monotonic() - self._pinged
            case wire.Resync(sender) if any(feed.sender == sender for feed in self._sent):
                self._stale.add(sender)
                self._wake.set()
            case Status() | Goodbye() | wire.Will():
                return message
        return None

    async def _write(self) -> None:
        resent: dict[Feed, int] = {}
        while True:
            await self._wake.wait()
            self._wake.clear()
            pending, self._pending = self._pending, {}
            goodbye = pending.pop(Goodbye, None)
            for message in pending.values():
                await self._put(wire.pack(message))
            if len(self._sent) > len(self.feeds):
                self._sent = {feed: self._sent[feed] for feed in self.feeds if feed in self._sent}
                resent.clear()
            for feed in self.feeds:
                sent = self._sent.get(feed, 0)
                frames = feed.after(sent)
                # However often a peer asks, it gets one snapshot per frame.
                if frames is None or (feed.sender in self._stale and (frames or resent.get(feed, 0) < sent)):
                    self._stale.discard(feed.sender)
                    frames = [await asyncio.to_thread(feed.snapshot)]
                    resent[feed] = frames[0].sequence
                for frame in frames:
                    for data in frame.messages:
                        await self._put(data)
                    self._sent[feed] = frame.sequence
                del frames  # A snapshot is as large as the model.
            if goodbye:
                await self._put(wire.pack(goodbye))

    def _put(self, data: bytes) -> Awaitable[None]:
        self.last_write = time.monotonic()
        self.bytes_sent += len(data)
        return self._stream.write(data)
