"""The protocol's state machines, joined to real links and the real clock."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from phalanx.config import Run
from phalanx.errors import PhalanxError
from phalanx.protocol.membership import State
from phalanx.protocol.messages import Decision, Event, Frame, Goodbye, Status
from phalanx.protocol.rounds import Rounds
from phalanx.topology import Topology
from phalanx.transport import wire
from phalanx.transport.feed import Feed, Packed
from phalanx.transport.identity import Identity
from phalanx.transport.link import Link
from phalanx.transport.links import REDIAL_SECONDS, Links
from phalanx.v1 import peer_pb2 as pb

log = logging.getLogger("phalanx")
T = TypeVar("T")

TICK_SECONDS = 0.1
HEARTBEAT_SECONDS = 0.5
REMINDER_SECONDS = 10.0


class Stopped(Exception):
    """The node was asked to stop while it waited."""


class Stranded(Exception):
    """There is nobody left to train with."""


class Exchange:
    """Sends this node's frames and says when a round may end. Everything here runs on the event loop."""

    def __init__(
        self,
        run: Run,
        topology: Topology,
        identity: Identity,
        hello: pb.Hello,
        size: int,
        resume_at: int | None,
        record: Callable[[Event], None],
        gate: Callable[[str], Awaitable[None]] | None,
    ) -> None:
        self.rounds = Rounds(identity.name, topology, run.network, time.monotonic(), resume_at)
        self.links = Links(run, identity, hello, size, self, gate)
        self._record = record
        self._heartbeat = min(HEARTBEAT_SECONDS, self.rounds.deadline.seconds / 4)
        self._feeds: list[Feed] = []
        self._announced = self.rounds.status()
        self._refusals: dict[str, str] = {}
        self._waiter: tuple[Callable[[], Any], asyncio.Future[Any]] | None = None
        self._interruption: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reminded = 0.0

    async def open(self, listen: str | None) -> None:
        for neighbour in self.rounds.neighbours:
            if not self.links.reachable(neighbour):
                raise PhalanxError(f"{self.rounds.name} and {neighbour} are neighbours, but neither has an address")
        if listen:
            await self.links.listen(listen)
        for neighbour in self.rounds.neighbours:
            self.links.want(neighbour)
        self._tick()

    async def start(self) -> None:
        """Wait until the run may begin. Raises Stopped, or PhalanxError if every neighbour is incompatible."""
        await self._until(lambda: self._all_refused() or self.rounds.begin())
        if not self.rounds.started:
            await asyncio.sleep(2 * REDIAL_SECONDS[1])  # They too should get to see what is wrong.
            causes = "; ".join(f"{member}: {reason}" for member, reason in self._refusals.items())
            raise PhalanxError(f"no neighbour can train with this node. {causes}")
        self._announce()

    def send(self, round: int, frames: dict[Feed, Packed]) -> None:
        self._feeds[:] = frames
        for feed, frame in frames.items():
            feed.publish(frame)
        for link in self.links.open.values():
            link.flush()
        self.rounds.open(round, time.monotonic())

    def wait(self) -> Awaitable[Decision]:
        """The end of the round that `send` opened. Raises Stopped or Stranded."""
        return self._until(self._decide)

    def stop(self) -> None:
        self.fail(Stopped())

    async def close(self, goodbye: Goodbye) -> None:
        members = self.rounds.membership.members.items()
        audience = [name for name, member in members if member.state is State.ALIVE]
        await self.links.close(goodbye, audience, self.rounds.deadline.seconds)
        if self._timer:
            self._timer.cancel()

    # What the links report

    def link_opened(self, link: Link) -> None:
        self._refusals.pop(link.member, None)
        link.send(self.rounds.status())
        if link.member in self.rounds.membership.members:
            link.feeds = self._feeds
            self.rounds.on_link(link.member, time.monotonic())
            self._settle()

    def link_closed(self, member: str, reason: str) -> None:
        if member in self.rounds.membership.members:
            self.rounds.on_gone(member, reason, time.monotonic())
            self._settle()

    def link_refused(self, member: str, reason: str) -> None:
        if member not in self._refusals:
            self.rounds.record("refused", member, reason)
        self._refusals[member] = reason
        self.link_closed(member, "its link was refused")

    def deliver(self, link: Link, message: Frame | Status | Goodbye | None) -> None:
        member, now = link.member, time.monotonic()
        if member not in self.rounds.membership.members:
            return
        match message:
            case Frame():
                self.rounds.on_frame(member, message, now)
            case Status():
                self.rounds.on_status(member, message, now)
            case Goodbye():
                self.rounds.on_goodbye(member, message, now)
            case None:
                self.rounds.on_heard(member, now)
                if link.round_trip:
                    self.rounds.on_round_trip(member, link.round_trip)
        self._settle()

    def fail(self, error: Exception) -> None:
        self._interruption = self._interruption or error
        self._settle()

    # Driving the state machines

    def _until(self, condition: Callable[[], T | None]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiter = condition, future
        self._settle()
        return future

    def _settle(self) -> None:
        if self._waiter and not self._waiter[1].done():
            condition, future = self._waiter
            try:
                if self._interruption:
                    future.set_exception(self._interruption)
                elif outcome := condition():
                    future.set_result(outcome)
            except Exception as error:
                future.set_exception(error)
        rounds = self.rounds
        while rounds.events:
            self._record(rounds.events.pop(0))
        while rounds.resyncs:
            sender = rounds.resyncs.pop()
            if link := self.links.open.get(rounds.sources[sender].member):
                link.send(wire.Resync(sender))
        if not rounds.started:
            self._announce()

    def _decide(self) -> Decision | None:
        decision = self.rounds.poll()
        if not decision and (reason := self.rounds.stranded()):
            raise Stranded(reason)
        return decision

    def _all_refused(self) -> bool:
        return bool(self._refusals) and self._refusals.keys() >= set(self.rounds.neighbours) != set()

    def _announce(self) -> None:
        if (status := self.rounds.status()) != self._announced:
            self._announced = status
            for link in self.links.open.values():
                link.send(status)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(min(TICK_SECONDS, self._heartbeat / 2), self._tick)
        now = time.monotonic()
        self.rounds.tick(now)
        self._settle()
        for link in self.links.open.values():
            if now - link.last_write >= self._heartbeat:
                link.send(self.rounds.status())
            link.ping()
        if not self.rounds.started and self.rounds.clock - self._reminded >= REMINDER_SECONDS:
            self._reminded = self.rounds.clock
            missing = [name for name in self.rounds.neighbours if name not in self.links.open]
            causes = (f"{name} ({self.links.trouble.get(name, 'it has not dialled')})" for name in missing)
            log.info("waiting for %s", ", ".join(causes) or "members that are farther away")
