"""The protocol's state machines, joined to real links and the real clock."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from phalanx.daemon.trainer import Trainer
from phalanx.errors import PhalanxError
from phalanx.protocol.membership import State
from phalanx.protocol.messages import Decision, Event, Frame, Goodbye, Status
from phalanx.protocol.rounds import Rounds
from phalanx.protocol.stand_ins import StandIns
from phalanx.run.config import Run
from phalanx.run.topology import Topology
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

    def __init__(self, goodbye: Goodbye) -> None:
        self.goodbye = goodbye


class Stranded(Exception):
    """There is nobody left to train with."""


class Owner(Protocol):
    """The node, as far as its exchange needs it."""

    gate: Callable[[str], Awaitable[None]] | None

    def record(self, event: Event) -> None: ...
    def bar(self, peer: str) -> None: ...
    def inherit(self, peer: str, will: bytes) -> None: ...


class Exchange:
    """Sends this node's frames and says when a round may end. Everything here runs on the event loop."""

    def __init__(
        self,
        run: Run,
        graph: Topology,
        identity: Identity,
        hello: pb.Hello,
        trainer: Trainer,
        resume_at: int | None,
        owner: Owner,
    ) -> None:
        learner = trainer.learner
        self.rounds = Rounds(identity.name, graph, run.network, time.monotonic(), resume_at, learner.synchronous)
        self.links = Links(run, identity, hello, len(learner.model), self)
        self._owner = owner
        self._barred: set[str] = set()
        self._testators: set[str] = set()
        self._will: bytes | None = None
        self._stand_ins = StandIns(
            self.rounds, graph, lambda peer: peer not in self._barred and trainer.factory.allows(peer)
        )
        self._heartbeat = min(HEARTBEAT_SECONDS, self.rounds.deadline.seconds / 4)
        self._feeds: list[Feed] = []
        self._announced = self.rounds.status()
        self._refusals: dict[str, str] = {}
        self._waiter: tuple[Callable[[], Any], asyncio.Future[Any]] | None = None
        self._interruption: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reminded = 0.0

    @property
    def gate(self) -> Callable[[str], Awaitable[None]] | None:
        return self._owner.gate

    @property
    def duties(self) -> frozenset[str]:
        """The lost peers whose agents this node should host. Any thread may read it."""
        return self._stand_ins.duties

    async def open(self, listen: str | None, will: bytes | None) -> None:
        self._will = will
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
        if self._feeds != list(frames):
            self._feeds = list(frames)
            self._route()
        for feed, frame in frames.items():
            feed.publish(frame)
        for link in self.links.open.values():
            link.flush()
        self.rounds.open(round, time.monotonic())

    def wait(self) -> Awaitable[Decision]:
        """The end of the round that `send` opened. Raises Stopped or Stranded."""
        return self._until(self._decide)

    def stop(self, goodbye: Goodbye = Goodbye.STOPPING) -> None:
        self.fail(Stopped(goodbye))

    async def close(self, goodbye: Goodbye) -> None:
        members = self.rounds.membership.members.items()
        audience = [name for name, member in members if member.state is State.ALIVE]
        if self._timer:
            self._timer.cancel()  # From here on, silence says nothing about anyone.
        await self.links.close(goodbye, audience, self.rounds.deadline.seconds)

    # What the links report

    def link_opened(self, link: Link, theirs: pb.Hello) -> None:
        self._refusals.pop(link.member, None)
        self.rounds.on_link(link.member, time.monotonic())
        link.send(self.rounds.status())
        if theirs.refuses_fill_in:
            self.bar(link.member)
        if self._will and link.member in self.rounds.neighbours:
            link.send(wire.Will(self._will))
        self._route()
        self._settle()

    def bar(self, member: str) -> None:
        """It refused fill-in, left, or broke the protocol."""
        if member not in self._barred:
            self._barred.add(member)
            self._owner.bar(member)

    def left(self, member: str) -> None:
        self.rounds.membership.expect(member, self.rounds.clock)
        self.rounds.on_goodbye(member, Goodbye.LEAVING, time.monotonic())
        self.bar(member)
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

    def deliver(self, link: Link, message: wire.News) -> None:
        member, now = link.member, time.monotonic()
        match message:
            case Frame():
                self.rounds.on_frame(member, message, now)
            case Status():
                self.rounds.on_status(member, message, now)
            case Goodbye.LEAVING:
                self.left(member)
            case wire.Will(text):
                if member not in self._testators:
                    self._testators.add(member)
                    self._owner.inherit(member, text)
            case Goodbye():
                self.rounds.on_heard(member, now)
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

    def _route(self) -> None:
        """Follow a change in who is there, or in which agents run here."""
        if self.rounds.started:
            self._stand_ins.review({feed.sender for feed in self._feeds} - {self.rounds.name})
        for member in self.rounds.membership.members:
            self.links.want(member)
        audiences = [{feed.only} if feed.only else self._stand_ins.audience(feed.sender) for feed in self._feeds]
        for member, link in self.links.open.items():
            feeds = [feed for feed, audience in zip(self._feeds, audiences, strict=True) if member in audience]
            if feeds != link.feeds:
                link.feeds = feeds
                link.flush()

    def _settle(self) -> None:
        rounds = self.rounds
        if rounds.events:
            self._route()
        if self._waiter and not self._waiter[1].done():
            condition, future = self._waiter
            try:
                if self._interruption:
                    future.set_exception(self._interruption)
                elif outcome := condition():
                    future.set_result(outcome)
            except Exception as error:
                future.set_exception(error)
        while rounds.events:
            self._owner.record(rounds.events.pop(0))
        while rounds.resyncs:
            source = rounds.sources.get(sender := rounds.resyncs.pop())
            if source and (link := self.links.open.get(source.member)):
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
        if any(member.state is State.LOST for member in self.rounds.membership.members.values()):
            self._route()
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
