"""A stream of messages that outlives the circuits that carry it.

Each side keeps what it has sent until the other has confirmed it, and sends that again over the next circuit.
All of this is inside the members' own TLS, so a relay cannot feign progress.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from phalanx.errors import Violation
from phalanx.transport.streams import Stream, parse, until_one_ends
from phalanx.v1 import relay_pb2 as pb

WINDOW_BYTES, CONFIRM_BYTES = 16 << 20, 1 << 20
"""The most that is kept unconfirmed, and how much is confirmed without waiting for a message that goes back."""
MESSAGE_BYTES = 256
"""What keeping a message costs besides its length, so that short ones fill the window too."""
TICK_SECONDS = 0.1
SILENT_SECONDS = 1.5
"""Three heartbeats. After that another relay is looked for."""
GRACE_SECONDS = 5.0
"""Until then silence is put down to the relay, and after that to the member."""
FAREWELL_SECONDS = 0.5
IDLE_RECORD_SECONDS = 0.005
"""The pause after a record that brings no new message, so that a flood of them costs little."""


class _Sent(NamedTuple):
    message: bytes
    at: float


class Resumable:
    """`excuse` is called at every tick of a silence that may be the relay's fault."""

    def __init__(self, excuse: Callable[[], None]) -> None:
        self.ended = False
        self._excuse = excuse
        self._clock = 0.0
        """It counts ticks, so that a pause of this process is nobody's silence."""
        self._heard = self._moved = self._their_quiet = 0.0
        self._unconfirmed: deque[_Sent] = deque()
        self._confirmed = self._written = self._held = 0
        self._arrived: bytes | None = None
        self._received = self._owed = 0
        self._path: Stream | None = None
        self._ending = False
        self._changed = asyncio.Event()
        self._ticker = asyncio.create_task(self._tick())

    @property
    def silent(self) -> bool:
        """Whether there is no circuit, or one that has stopped carrying in either direction."""
        quiet = max(self._clock - max(self._heard, self._moved), self._their_quiet)
        return self._path is None or quiet >= SILENT_SECONDS

    @property
    def lag(self) -> float:
        """The seconds for which the present circuit has left a message unconfirmed."""
        return self._clock - max(self._unconfirmed[0].at, self._moved) if self._unconfirmed else 0.0

    async def read(self) -> bytes | None:
        await self.until(lambda: self._arrived is not None)
        message, self._arrived = self._arrived, None
        self._notify()
        return message

    async def write(self, message: bytes, /) -> None:
        """Like gRPC's, it returns only when the message is on its way, so that urgent ones can overtake the rest."""
        await self.until(lambda: self._held < WINDOW_BYTES)
        if not self.ended:
            self._unconfirmed.append(_Sent(message, self._clock))
            self._held += len(message) + MESSAGE_BYTES
            self._notify()
            await self.until(lambda: self._written >= self._last)

    async def carry(self, path: Stream) -> None:
        """Use `path` until it breaks, another takes its place or the stream ends."""
        self._path, self._written, self._moved, self._their_quiet = path, self._confirmed, self._clock, 0.0
        self._notify()
        try:
            await until_one_ends(self._receive(path), self._send(path), self.until(lambda: self._path is not path))
        finally:
            if self._path is path:
                self._path = None
                self._notify()

    async def close(self) -> None:
        """Tell the other side, which would otherwise wait for another relay."""
        self._ending = True
        self._notify()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await self.until(lambda: self._path is None)
        finally:
            self.end()

    def end(self) -> None:
        self.ended = True
        self._ticker.cancel()
        self._notify()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or for the end."""
        while not (self.ended or condition()):
            await self._changed.wait()

    @property
    def _last(self) -> int:
        return self._confirmed + len(self._unconfirmed)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._clock += TICK_SECONDS
            if self._arrived is not None:
                self._heard = self._clock  # This side is not reading, which says nothing about the other.
            elif self._clock - self._heard < GRACE_SECONDS:
                self._excuse()
            elif self._path is None:
                self.end()
            self._notify()

    async def _send(self, path: Stream) -> None:
        self._owed = CONFIRM_BYTES  # The other side should learn at once what it need not send again.
        while self._path is path and not self.ended:
            quiet = self._clock - max(self._heard, self._moved)
            record = pb.Record(received=self._received, quiet=quiet, end=self._ending)
            if self._written < self._last and not record.end:
                record.sequence = self._written + 1
                record.envelope = self._unconfirmed[self._written - self._confirmed].message
            self._owed = 0
            await path.write(record.SerializeToString())
            if self._path is path:
                self._written = max(self._written, record.sequence)
                self._notify()
            await self.until(
                lambda said=record.end: (  # type: ignore[misc]
                    not said and (self._ending or self._written < self._last or self._owed >= CONFIRM_BYTES)
                )
            )

    async def _receive(self, path: Stream) -> None:
        while isinstance(data := await path.read(), bytes):
            await self.until(lambda: self._arrived is None or self._ending)
            if self._path is not path:
                return
            try:
                fresh = self._take(parse(pb.Record, data))
            except Violation:
                self.end()
                return
            if not fresh:
                await asyncio.sleep(IDLE_RECORD_SECONDS)

    def _take(self, record: pb.Record) -> bool:
        """Returns whether it held a new message."""
        if record.received > self._last or record.sequence > self._received + 1:
            raise Violation("it numbered its records wrongly")
        if record.end:
            self.end()
        self._heard, self._their_quiet = self._clock, record.quiet
        while self._confirmed < record.received:
            self._held -= len(self._unconfirmed.popleft().message) + MESSAGE_BYTES
            self._confirmed += 1
        self._written = max(self._written, self._confirmed)
        if fresh := record.sequence > self._received:
            self._arrived, self._received = record.envelope, record.sequence
            self._owed += len(self._arrived) + MESSAGE_BYTES
        self._notify()
        return fresh
