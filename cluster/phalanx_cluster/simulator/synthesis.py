"""Making agents in simulated time."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
ROUNDS = 20
"""Stands in for the time that a real host spends on synthesis."""


class Delayed(Executor):
    """Runs each job in the caller's thread, ROUNDS rounds of one step after it was submitted, or fewer longer ones."""

    def __init__(self) -> None:
        self._steps = 0
        self._jobs: list[tuple[int, Callable[[], Any], Future[Any]]] = []

    def submit(self, job: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.append((self._steps + ROUNDS, partial(job, *arguments, **named), future))
        return future

    def advance(self, steps: int) -> None:
        """A round of so many local steps has passed."""
        self._steps += steps
        while self._jobs and self._jobs[0][0] <= self._steps:
            _, job, future = self._jobs.pop(0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
