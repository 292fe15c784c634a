"""A node's folder: resuming from it, and keeping it up to date without holding up a round."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from phalanx.errors import PhalanxError
from phalanx.learning.flat import snapshot
from phalanx.protocol.work import Event
from phalanx.store import lock, results
from phalanx.store.checkpoint import Checkpoint, Store
from phalanx.store.first_layout import FirstLayout
from phalanx.training.trainer import Trainer

MIN_SECONDS = 5.0
MAX_SHARE = 0.02
"""Unless the run file sets an interval, writing checkpoints takes at most this share of the time."""


def reseeds(path: Path | None) -> bool:
    """False for a run begun by release 0.1.0, which seeded `build` only once.

    Its frozen parameters and its split of the rows must be drawn again as they were then.
    """
    values = Store(path / "checkpoints", {}).peek() if path else None
    return values is None or bool(values.get("reseeds"))


class Folder:
    def __init__(self, path: Path, trainer: Trainer, record: Callable[[Event], None]) -> None:
        run = trainer.run
        owner = {"name": run.name, "seed": run.seed, "layout": trainer.learner.layout(), "node": trainer.node.name}
        self.path, self._reseeds = path, reseeds(path)
        self._trainer, self._record = trainer, record
        self._first = FirstLayout(trainer.learner)
        self._checkpoints = Store(path / "checkpoints", owner, 2, self._first.digest)
        # Apart from checkpoints, because it is large and seldom changes. One copy, so that erasing is final.
        self._memory = Store(path / lock.MEMORY, owner, 1, self._first.digest)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writes: list[Future[None]] = []
        self._round: int | None = None
        self._next_time = 0.0
        self._failing = self._forgotten = False

    def resume(self) -> Checkpoint | None:
        """Restore the trainer from the newest whole checkpoint. Raises PhalanxError if the folder is another run's."""
        saved = self._checkpoints.load(self._note_damage)
        if saved is None:
            if (self.path / results.MODEL).exists():
                raise PhalanxError(f"{self.path} holds an earlier run's model; choose another --out")
            return None
        self._trainer.restore(self._first.convert(saved), saved.values)
        try:
            if memory := self._memory.load(self._note_damage):
                self._trainer.factory.restore(self._first.convert(memory), memory.values)
        except PhalanxError as error:
            self._note_damage(f"what it remembered of its neighbours is unusable: {error}")
        self._record(Event(saved.round, "resumed", None, f"from a checkpoint, at round {saved.round}"))
        return saved

    def offer(self, round: int, position: int = 0) -> None:
        """Start writing whatever is due. Never waits for the disk."""
        self.save_memory(round)
        while self._writes:
            if not self._writes[0].done():
                return
            self._writes.pop(0).result()
        every = self._trainer.run.checkpoint.every
        if self._round is None or (
            round // every > self._round // every if every else time.monotonic() >= self._next_time
        ):
            self._round = round
            self._start(self._checkpoints, self._checkpoint(round, position))

    def save_memory(self, round: int) -> None:
        if not self._forgotten and (state := self._trainer.factory.unsaved()):
            tensors = {name: each if each.is_cpu else snapshot(each) for name, each in state[0].items()}
            self._start(self._memory, Checkpoint(round, tensors, state[1]))

    def forget_neighbours(self) -> None:
        """The run is over, so nobody will need an agent."""
        self._forgotten = True
        self._await_writes()
        lock.erase_memory(self.path)

    def make_room(self) -> None:
        self._checkpoints.clear(but_newest=1)

    def close(self, round: int, position: int = 0) -> bool:
        """Write a last checkpoint and wait for it. False if the disk would not take it."""
        self.save_memory(round)
        self._start(self._checkpoints, self._checkpoint(round, position))
        self._await_writes()
        return not self._failing

    def _await_writes(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def _checkpoint(self, round: int, position: int) -> Checkpoint:
        tensors, values = self._trainer.state()
        return Checkpoint(
            round, tensors, values | {"reseeds": self._reseeds} | ({"steps": position} if position else {})
        )

    def _note_damage(self, damage: str) -> None:
        self._record(Event(0, "checkpoint-damaged", None, damage))

    def _start(self, store: Store, checkpoint: Checkpoint) -> None:
        self._writes.append(self._thread.submit(self._write, store, checkpoint))

    def _write(self, store: Store, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        try:
            store.save(checkpoint)
            self._failing = False
        except OSError as error:
            if store is self._memory:
                store.clear()  # The old copy may hold what a member that left has asked to have erased.
            if not self._failing:
                self._record(Event(checkpoint.round, "checkpoint-failed", None, f"{error}; earlier ones are kept"))
            self._failing = True
        now = time.monotonic()
        self._next_time = now + max(MIN_SECONDS, (now - started) / MAX_SHARE)
