"""Where a launcher plugs into a node, to watch it, to inject faults or to make it lie."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from phalanx.daemon.trainer import Frames, Trainer
from phalanx.learning.task import Task
from phalanx.protocol.messages import Event
from phalanx.run.config import Phase

if TYPE_CHECKING:
    from phalanx.daemon.node import Node


class Hooks:
    """Each does nothing unless overridden. They may be called from the event loop or from the worker thread."""

    gate: Callable[[str], Awaitable[None]] | None = None
    """Awaited with a member's name before anything from that member is looked at."""

    def task(self, task: Task) -> Task:
        """The task that the node will train on."""
        return task

    def outgoing(self, trainer: Trainer, round: int, frames: Frames) -> Frames:
        """The frames that the node will send."""
        return frames

    def attach(self, node: "Node") -> None:
        """The node is listening, and its event loop is running."""

    def phase(self, round: int, phase: Phase) -> None:
        """The round has reached this phase. Blocking in any but "send" delays the round but not heartbeats."""

    def event(self, event: Event) -> None:
        """The node recorded an event."""

    def metrics(self, values: dict[str, Any]) -> None:
        """The node evaluated its model."""
