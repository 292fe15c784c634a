"""What a node writes down about its run: events, metrics and timing."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phalanx.protocol.messages import Event

log = logging.getLogger("phalanx")
WARM_UP_ROUNDS = 3


def describe(event: Event) -> str:
    subject = f"{event.peer} " if event.peer else ""
    return f"round {event.round}: {subject}{event.kind}: {event.reason}"


class Journal:
    """Appends to events.jsonl and metrics.jsonl. A full disk costs these lines, not the run."""

    def __init__(self, folder: Path, node: str) -> None:
        self._folder, self._node = folder, node
        self._warned = False

    def event(self, event: Event) -> None:
        log.warning("%s", describe(event))
        self._append("events.jsonl", asdict(event))

    def metrics(self, values: dict[str, Any]) -> None:
        self._append("metrics.jsonl", values)

    def _append(self, name: str, values: dict[str, Any]) -> None:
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

    def add(self, seconds: float, advanced: int) -> None:
        """A round took `seconds`, evaluation aside, and moved the round number on by `advanced`."""
        self.ran += 1
        if self.ran > 1:
            self.longest = max(self.longest or 0.0, seconds)
        if self.ran > WARM_UP_ROUNDS:
            self.advanced += advanced
            self.seconds += seconds

    @property
    def rounds_per_second(self) -> float | None:
        return self.advanced / self.seconds if self.seconds else None
