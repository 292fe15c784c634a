"""One open stream to one member. It moves bytes between gRPC and the protocol, and looks at none of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from phalanx.protocol.core import Core
from phalanx.transport.streams import Stream, until_one_ends

Gate = Callable[[str], Awaitable[None]]


class Link:
    """A reader task, and the single writer task that a gRPC stream allows.

    Nothing else waits for a write, so a peer that never reads blocks only this link's writer.
    """

    def __init__(self, member: str, stream: Stream, core: Core) -> None:
        self.member = member
        self.bytes_sent = 0
        self._stream, self._core = stream, core
        self._wake = asyncio.Event()
        self._closed, self._reason = asyncio.Event(), ""

    def flush(self) -> None:
        self._wake.set()

    def close(self, reason: str) -> None:
        if not self._closed.is_set():
            self._reason = reason
            self._closed.set()

    async def run(self, settle: Callable[[], None], gate: Gate | None) -> str:
        """Call `settle` after each message that arrives, until the link ends, and say why it did."""
        try:
            await until_one_ends(self._read(settle, gate), self._write(), self._closed.wait())
        finally:
            self.close("the link closed")
        return self._reason

    async def _read(self, settle: Callable[[], None], gate: Gate | None) -> None:
        while isinstance(data := await self._stream.read(), bytes):
            if gate:
                await gate(self.member)
            if self._closed.is_set():
                return
            pause = self._core.receive(self.member, data, time.monotonic())
            settle()
            if pause:
                await asyncio.sleep(pause)

    async def _write(self) -> None:
        while not self._closed.is_set():
            if data := self._core.transmit(self.member, time.monotonic()):
                self.bytes_sent += len(data)
                await self._stream.write(data)
            else:
                self._wake.clear()
                await self._wake.wait()
