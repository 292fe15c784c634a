"""The protocol, joined to real links and the real clock. Everything here runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from queue import SimpleQueue

from phalanx.daemon.progress import Progress
from phalanx.errors import PhalanxError
from phalanx.protocol.core import Core, Setup
from phalanx.protocol.messages import Goodbye
from phalanx.protocol.work import Event, Offer, Order
from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.store import lock
from phalanx.transport.identity import Identity
from phalanx.transport.links import Links

log = logging.getLogger("phalanx")

STAY_SECONDS = 30.0
"""A node that has finished carries the links of others for up to this long, and for two deadlines more."""


class Communicator:
    """It hears from the worker through `tell` and `offer`, and answers through `orders`. They share nothing else."""

    def __init__(
        self,
        run: Run,
        graph: Topology,
        identity: Identity,
        setup: Setup,
        progress: Progress,
        record: Callable[[Event], None],
        folder: Path | None,
        note_overdue: Callable[[list[str]], None],
        gate: Callable[[str], Awaitable[None]] | None,
    ) -> None:
        self.core = Core(run, graph, setup, time.monotonic())
        self.links = Links(run, identity, self.core, self._settle, self.fail, gate)
        self.orders: SimpleQueue[Order | Exception] = SimpleQueue()
        self.progress = progress
        """The worker's last word on itself."""
        self._record, self._folder, self._note_overdue = record, folder, note_overdue
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False

    async def open(self, listen: str | None) -> None:
        for neighbour in self.core.barrier.neighbours:
            if not self.links.reachable(neighbour):
                raise PhalanxError(
                    f"{self.core.name} and {neighbour} cannot link, because no site has an address; "
                    "give one an address, or list a machine that all can reach in [[relays]]"
                )
        await self.links.listen(listen)
        self._tick()

    def tell(self, news: Callable[[Core], object]) -> None:
        """Call one of the protocol's methods, and do the work that follows from it."""
        try:
            news(self.core)
            self._settle()
        except Exception as error:
            self.fail(error)

    def offer(self, offer: Offer, progress: Progress) -> None:
        self.progress = progress
        self.tell(lambda core: core.offer(offer, time.monotonic()))

    def stop(self, goodbye: Goodbye = Goodbye.STOPPING) -> None:
        self._stopped = True
        self.tell(lambda core: core.stop(goodbye))

    def fail(self, error: Exception) -> None:
        """An error on the event loop is raised in the worker, and so ends the node."""
        self.orders.put(error)

    async def close(self, finished: bool) -> None:
        self.tell(lambda core: core.close(finished))
        while not self.core.closed:
            await asyncio.sleep(0.005)
        if self._timer:
            self._timer.cancel()
        limit = time.monotonic() + STAY_SECONDS + 2 * self.core.barrier.deadline.seconds
        await self.links.close(stay=lambda: finished and not self._stopped and time.monotonic() < limit)

    def _settle(self) -> None:
        if (work := self.core.drain()) is None:
            return
        for member in work.flush:
            self.links.flush(member)
        for member, reason in work.close.items():
            self.links.hang_up(member, reason)
        for member in work.dial:
            self.links.want(member)
        for event in work.events:
            self._record(event)
        if work.departed is not None and self._folder:
            lock.note_departed(self._folder, work.departed)  # It is on disk before the leaver gets its confirmation.
        if work.overdue is not None:
            self._remind(work.overdue)
        for order in work.orders:
            self.orders.put(order)

    def _remind(self, members: list[str]) -> None:
        core = self.core
        if core.started:
            seconds = core.clock - core.barrier.opened
            log.warning("round %d: waiting for %s, %.0f s so far", core.barrier.round, ", ".join(members), seconds)
            self._note_overdue(members)
        else:
            causes = (f"{name} ({self.links.trouble.get(name, 'it has not dialled')})" for name in members)
            log.warning("waiting for %s", ", ".join(causes) or "members that are farther away")

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self.core.tick_seconds, self._tick)
        self.tell(lambda core: core.tick(time.monotonic()))
