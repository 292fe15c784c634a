"""When to write a checkpoint, and the thread that writes it."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from phalanx.checkpoint import Checkpoint, Store
from phalanx.protocol.messages import Event

MIN_SECONDS = 5.0
MAX_SHARE = 0.02
"""Unless the run file sets an interval, writing takes at most this share of the time."""


class Saver:
    def __init__(self, store: Store, every: int | None, record: Callable[[Event], None]) -> None:
        self._store, self._every, self._record = store, every, record
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._round: int | None = None
        self._next_time = 0.0
        self._failing = False

    def offer(self, round: int, state: Callable[[int], Checkpoint]) -> None:
        """Start writing `state(round)` if a checkpoint is due and the last one is done. Never waits for the disk."""
        if self._writing:
            if not self._writing.done():
                return
            self._writing.result()
        if self._round is None or (
            round // self._every > self._round // self._every if self._every else time.monotonic() >= self._next_time
        ):
            self._round = round
            self._writing = self._thread.submit(self._write, state(round))

    def save(self, round: int, state: Callable[[int], Checkpoint]) -> None:
        """Write a last checkpoint and wait for it. Raises OSError."""
        self._thread.shutdown()
        self._store.save(state(round))

    def _write(self, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        try:
            self._store.save(checkpoint)
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._record(Event(checkpoint.round, "checkpoint-failed", None, f"{error}; earlier ones are kept"))
            self._failing = True
        now = time.monotonic()
        self._next_time = now + max(MIN_SECONDS, (now - started) / MAX_SHARE)
