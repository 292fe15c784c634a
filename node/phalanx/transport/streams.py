"""What all gRPC streams have in common, and running the tasks that serve one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from phalanx.errors import Violation

# A finished call fails in a different way depending on the side, and on whether it is read or written.
BROKEN = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError, grpc._cython.cygrpc.ExecuteBatchError)  # type: ignore[attr-defined]

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)


class Stream(Protocol):
    """What the client's call and the server's context have in common."""

    def read(self) -> Awaitable[Any]: ...
    def write(self, message: bytes, /) -> Awaitable[None]: ...


async def until_one_ends(*works: Coroutine[Any, Any, object]) -> None:
    """Run `works` side by side, and cancel the rest when one returns or its connection breaks."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done() and not task.cancelled() and not isinstance(task.exception(), (OSError, *BROKEN)):
                task.result()  # Anything unexpected is a bug of ours, and must not pass for a lost peer.
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())


def parse(kind: type[M], data: object) -> M:
    """What a stream's `read` returned, as a message. Raises Violation."""
    if not isinstance(data, bytes):
        raise Violation("it hung up")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Violation("it sent bytes that are not a message") from None


async def begin(call: Stream, first: bytes) -> None:
    """Write a call's first message. If the call has failed, the next read says why, and writing does not."""
    with contextlib.suppress(*BROKEN):
        await call.write(first)
