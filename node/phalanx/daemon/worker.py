"""The thread that does a node's computing, so that the event loop is always free for heartbeats."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Like a one-thread executor, without the second future and the locks that one adds to every round."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self.lock = threading.Lock()
        """Held during each job."""
        threading.Thread(target=self._serve, name="worker", daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while item := self._jobs.get():
            job, future = item
            try:
                with self.lock:
                    outcome = job()
                self._loop.call_soon_threadsafe(_settle, future, future.set_result, outcome)
            except BaseException as error:
                self._loop.call_soon_threadsafe(_settle, future, future.set_exception, error)


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], outcome: object) -> None:
    if not future.cancelled():
        setter(outcome)
