"""Where a launcher plugs into a node, to watch it, to inject faults or to make it lie."""

from collections.abc import Awaitable, Callable
from typing import Any

from torch import Tensor

from phalanx.daemon.communicator import Communicator
from phalanx.learning.task import Task
from phalanx.protocol.work import Event, Step
from phalanx.run.config import Run
from phalanx.run.fields import Phase
from phalanx.store.results import Result
from phalanx.training.feeds import Address, Feeds
from phalanx.training.trainer import Trainer


class Hooks:
    """Each does nothing unless overridden. They may be called from the event loop or from the worker."""

    gate: Callable[[str], Awaitable[None]] | None = None
    """Awaited with a member's name before anything from that member is looked at."""

    stays = False
    """Whether a node that has finished keeps its links, to hand out the model, until it is stopped."""

    def task(self, task: Task) -> Task:
        """The task that the node will train on."""
        return task

    def weigh(self, run: Run, task: Task) -> Run:
        """The run with its members' rows, for a launcher that counts them."""
        return run

    def begin(self, step: Step) -> None:
        """The node is about to take this step."""

    def outgoing(self, trainer: Trainer, feeds: Feeds, halves: dict[str, Tensor]) -> dict[Address, Tensor]:
        """What the node will send, and to whom."""
        return {(sender, None): half for sender, half in halves.items()}

    def concluded(self, result: Result) -> None:
        """The results are written."""

    def attach(self, communicator: Communicator) -> None:
        """The node is listening. This is called on its event loop."""

    def phase(self, round: int, phase: Phase) -> None:
        """The round has reached this phase. Blocking in any but "send" delays the round but not heartbeats."""

    def event(self, event: Event) -> None:
        """The node recorded an event."""

    def overdue(self, members: list[str]) -> None:
        """The node has been waiting for these members for some seconds."""

    def metrics(self, values: dict[str, Any]) -> None:
        """The node evaluated its model."""
