"""One open stream to one member. It moves bytes between gRPC and the protocol, and looks at none of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import grpc

from phalanx.protocol.core import Core

# A finished call fails in a different way depending on the side, and on whether it is read or written.
BROKEN = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError, grpc._cython.cygrpc.ExecuteBatchError)  # type: ignore[attr-defined]

Gate = Callable[[str], Awaitable[None]]


class Stream(Protocol):
    """What the client's call and the server's context have in common."""

    def read(self) -> Awaitable[Any]: ...
    def write(self, message: bytes, /) -> Awaitable[None]: ...


class Link:
    """A reader task, and the single writer task that a gRPC stream allows.

    Nothing else waits for a write, so a peer that never reads blocks only this link's writer.
    """

    def __init__(self, member: str, stream: Stream, core: Core) -> None:
        self.member = member
        self.bytes_sent = 0
        self._stream, self._core = stream, core
        self._wake = asyncio.Event()
        self._closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def flush(self) -> None:
        self._wake.set()

    def close(self, reason: str) -> None:
        if not self._closed.done():
            self._closed.set_result(reason)

    async def run(self, settle: Callable[[], None], gate: Gate | None) -> str:
        """Call `settle` after each message that arrives, until the link ends, and say why it did."""
        tasks = [asyncio.create_task(work) for work in (self._read(settle, gate), self._write())]
        endings: list[asyncio.Future[Any]] = [self._closed, *tasks]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled() and not isinstance(task.exception(), BROKEN):
                    task.result()  # Anything unexpected is a bug of ours, and must not pass for a lost peer.
        finally:
            self.close("the link closed")
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._closed.result()

    async def _read(self, settle: Callable[[], None], gate: Gate | None) -> None:
        while isinstance(data := await self._stream.read(), bytes):
            if gate:
                await gate(self.member)
            if self._closed.done():
                return
            pause = self._core.receive(self.member, data, time.monotonic())
            settle()
            if pause:
                await asyncio.sleep(pause)

    async def _write(self) -> None:
        while not self._closed.done():
            if data := self._core.transmit(self.member, time.monotonic()):
                self.bytes_sent += len(data)
                await self._stream.write(data)
            else:
                self._wake.clear()
                await self._wake.wait()
