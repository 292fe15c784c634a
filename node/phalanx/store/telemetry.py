"""What a node writes down about its run: events, metrics and timing."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.protocol.work import Event

log = logging.getLogger("phalanx")
WARM_UP_ROUNDS = 3


def describe(event: Event) -> str:
    subject = f"{event.peer} " if event.peer else ""
    return f"round {event.round}: {subject}{event.kind}: {event.reason}"


def duration(seconds: float) -> str:
    """An estimate, in the unit that a person would use."""
    if seconds < 100:
        return f"about {max(1, seconds):.0f} s"
    return f"about {seconds / 60:.0f} min" if seconds < 6000 else f"about {seconds / 3600:.1f} h"


def _open_board(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise PhalanxError(
            "telemetry.tensorboard needs TensorBoard: install Phalanx with its `tensorboard` extra"
        ) from None
    return SummaryWriter(str(folder / "tensorboard"))


class Journal:
    """Appends to events.jsonl and metrics.jsonl. A full disk costs these lines, not the run."""

    def __init__(self, folder: Path | None, node: str, tensorboard: bool = False) -> None:
        self._folder, self._node = folder, node
        self._warned = False
        self._board = _open_board(folder) if folder and tensorboard else None

    def event(self, event: Event) -> None:
        log.warning("%s", describe(event))
        self._append("events.jsonl", asdict(event))

    def metrics(self, values: dict[str, Any]) -> None:
        figures = (f"{key} {values[key]:.4g}" for key in ("train_loss", "loss", "accuracy") if values[key] is not None)
        place = f"step {values['step']}" if "step" in values else f"round {values['round']}"
        left = f"; {duration(values['seconds_left'])} left" if values.get("seconds_left") else ""
        log.info("%s: %s%s", place, ", ".join(figures), left)
        self._append("metrics.jsonl", values)
        if self._board:
            for key in ("train_loss", "loss", "accuracy"):
                if values[key] is not None:
                    self._board.add_scalar(key, values[key], values["round"])
            self._board.flush()

    def _append(self, name: str, values: dict[str, Any]) -> None:
        if self._folder is None:
            return
        try:
            with (self._folder / name).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"node": self._node, **values}) + "\n")
        except OSError as error:
            if not self._warned:
                log.warning("cannot write %s: %s", self._folder / name, error.strerror)
            self._warned = True


@dataclass
class Timing:
    """The pace of the rounds that this process has run."""

    ran: int = 0
    advanced: int = 0
    seconds: float = 0.0
    longest: float | None = None
    phases: dict[str, float] = field(default_factory=lambda: {"step": 0.0, "wait": 0.0, "mix": 0.0})
    """Seconds spent in each, in all."""
    last: dict[str, float] = field(default_factory=lambda: {"mix": 0.0})
    """The same, the last time."""
    recent: float = 0.0
    """The seconds that a round has lately taken."""
    _mark: float = 0.0
    _round: float = 0.0

    def resume(self, now: float) -> None:
        """The time since the last lap, spent starting or evaluating, does not count."""
        self._mark = now

    def lap(self, phase: str, now: float) -> None:
        self.phases[phase] += now - self._mark
        self.last[phase] = now - self._mark
        self._round, self._mark = self._round + now - self._mark, now

    def end_round(self, advanced: int) -> None:
        """The round moved the round number on by `advanced`."""
        seconds, self._round = self._round, 0.0
        self.ran += 1
        # A round of another order of length means a new cadence, of which the earlier ones say nothing.
        self.recent = 0.8 * self.recent + 0.2 * seconds if seconds < 2 * self.recent else seconds
        if self.ran > 1:
            self.longest = max(self.longest or 0.0, seconds)
        if self.ran > WARM_UP_ROUNDS:
            self.advanced += advanced
            self.seconds += seconds

    @property
    def rounds_per_second(self) -> float | None:
        return self.advanced / self.seconds if self.seconds else None
