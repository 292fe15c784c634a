"""Where a launcher plugs into a node, to watch it or to inject faults."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from phalanx.config import Phase
from phalanx.protocol.messages import Event

if TYPE_CHECKING:
    from phalanx.daemon.node import Node


class Hooks:
    """Each does nothing unless overridden. They may be called from the event loop or from the worker thread."""

    gate: Callable[[str], Awaitable[None]] | None = None
    """Awaited with a member's name before anything from that member is looked at."""

    def attach(self, node: "Node") -> None:
        """The node is listening, and its event loop is running."""

    def phase(self, round: int, phase: Phase) -> None:
        """The round has reached this phase. Blocking in "step" or "mix" delays the round but not heartbeats."""

    def event(self, event: Event) -> None:
        """The node recorded an event."""

    def metrics(self, values: dict[str, Any]) -> None:
        """The node evaluated its model."""
