"""The wait in each round: whom to wait for, when to stop waiting, and what to mix."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from phalanx.protocol import catch_up, pace
from phalanx.protocol.inbox import Inbox
from phalanx.protocol.membership import Membership, Sign, State
from phalanx.protocol.messages import ChunkSizes, Frame
from phalanx.run.config import Network
from phalanx.run.limits import MAX_AGE, OPENING_ROUNDS
from phalanx.run.topology import Topology


@dataclass
class Source:
    """A logical sender whose frames this node uses."""

    member: str
    """Who speaks for it: itself, or the host of its virtual agent."""
    paced: bool
    """Whether it may be waited for. Only the node's own, real neighbours are: agents hold nobody up."""
    inbox: Inbox
    punctuality: pace.Punctuality = field(default_factory=pace.Punctuality)
    arrived: float = 0.0
    """When the frame for the current round came."""
    age: int | None = None
    """Rounds since its replica last changed. None if the replica is not to be used."""
    since: int = 0
    """This node's round when the sender last came back. A frame from well before that holds a stale model."""


class Outcome(NamedTuple):
    """How a round ends. The first four fields are those of a Decision."""

    frames: list[Frame]
    lags: dict[str, int]
    virtual: dict[str, str]
    leaders: list[str]
    next_round: int


class Barrier:
    """Times are seconds for which this node has been running."""

    def __init__(
        self,
        name: str,
        graph: Topology,
        network: Network,
        sizes: ChunkSizes,
        synchronous: bool,
        record: Callable[[str, str | None, str], None],
    ) -> None:
        self.name, self.neighbours = name, graph.neighbours[name]
        self.round, self.waiting = 0, False
        self.membership = Membership(self.neighbours, network, record)
        self.sources = {each: Source(each, True, Inbox(sizes.window)) for each in self.neighbours}
        self.deadline = pace.Deadline(network.round_timeout)
        self.liars = graph.liars(name)
        self.awaited: list[str] = []
        """The members that the open round was waiting for at the last `poll`."""
        self.opened = 0.0
        self.alone_since: float | None = None
        self.beside_agent = False
        """Whether it goes on with no live neighbour, because it is one of two sites and hosts the other's agent."""
        self.was_away = False
        """Whether this node may have missed rounds since it was last in step with every live neighbour."""
        self._network, self._sizes, self._synchronous, self._record = network, sizes, synchronous, record
        self._lockstep = network.wait == "all"
        self._first_round = True
        self._closed = self._polled = 0.0
        self._apart = dict.fromkeys(self.neighbours, 0)
        """For each neighbour, the rounds that this node has run since the two were last in step."""

    def begin(self, now: float) -> None:
        self._closed = now
        for name in self.neighbours:
            self.membership.expect(name, now)
            member = self.membership[name]
            if member.state is not State.ALIVE or member.status.round < self.round - pace.KEEP_UP_LAG:
                self.sources[name].punctuality.awaited = False

    def listen(self, sender: str, member: str) -> bool:
        """From now on take `sender`'s frames from `member` alone. Returns whether that is a change."""
        if sender in self.sources and self.sources[sender].member == member:
            return False
        paced, inbox = sender == member and sender in self.neighbours, Inbox(self._sizes.window)
        self.sources[sender] = Source(member, paced, inbox, pace.Punctuality(awaited=False), since=self.round)
        return True

    def on_link(self, member: str, started: bool, now: float) -> None:
        """A new link begins with full frames."""
        for source in self.sources.values():
            if source.member == member:
                source.inbox, source.age, source.since = Inbox(self._sizes.window), None, self.round
                if started:
                    source.punctuality.stop_waiting(0.0, now)

    def on_frame(self, member: str, frame: Frame, now: float) -> None:
        """Frames in the name of anyone that `member` does not speak for are ignored. May raise Violation."""
        source = self.sources.get(frame.sender)
        if source and source.member == member:
            if source.inbox.newest < self.round:
                source.arrived = now
            source.inbox.put(frame)

    def tick(self, now: float) -> None:
        transfers = [each.transfer for each in self.membership.members.values() if each.state is State.ALIVE]
        self.deadline.transfer = median_low(transfers) if transfers else 0.0
        self.membership.tick(now, self.round, self.deadline.seconds)

    def open(self, round: int, now: float, unclocked: float) -> None:
        """This node has sent its frame for `round`. Its step also took `unclocked` seconds in which no tick came."""
        self.round, self.waiting, self.opened, self._polled = round, True, now, now
        self.deadline.work = now - self._closed + unclocked
        for member in self.membership.members.values():
            member.received = 0

    def poll(self, now: float) -> Outcome | None:
        """End the open round, if there is nothing more to wait for."""
        for name in self.awaited:
            self.membership[name].waited += now - self._polled
        self._polled, company = now, self._has_company()
        self.awaited = self._due(now)
        if not self.awaited and not company:
            self.awaited = sorted({source.member for source in self.sources.values() if self.alive(source)})
        if self.awaited and now - self.opened >= self._network.patience:
            self.awaited = [name for name in self.awaited if not self._stalls(name, now)]
        if company or self.awaited:
            self.alone_since = None
        elif self.alone_since is None:
            self.alone_since = now
            self._record("alone", None, "no neighbour is alive, so training pauses")
        return self._close(now) if company and not self.awaited else None

    def make_room(self) -> list[Frame]:
        """Old frames that would otherwise fill their window, and so keep out the one that this round waits for."""
        frames = []
        for source in self.sources.values():
            if source.inbox.newest < self.round and source.inbox.frames and source.inbox.crowded():
                frames += source.inbox.take(self.round)
                source.age = 0
        return frames

    def alive(self, source: Source) -> bool:
        return self.membership[source.member].state is State.ALIVE

    # Whom to wait for

    def _keeps_step(self) -> bool:
        return self._synchronous or self.round < OPENING_ROUNDS or self._first_round

    def _due(self, now: float) -> list[str]:
        if not self._keeps_step():
            return []
        missing = {name: each for name, each in self.sources.items() if each.paced and each.inbox.newest < self.round}
        # A node that starts late must hear all its neighbours, so that it does not catch up with a liar alone.
        if self._first_round and self.was_away:
            return [name for name in missing if self.membership[name].state in (State.ALIVE, State.EXPECTED)]
        if self._lockstep:
            live = (name for name, source in missing.items() if self.alive(source))
            return [name for name in live if self._first_round or self.membership[name].status.started]
        return self._due_in_time(missing, now)

    def _due_in_time(self, missing: dict[str, Source], now: float) -> list[str]:
        """To keep the pace, wait only for the punctual, and only until the deadline."""
        waited, due = now - self.opened, []
        for name, source in missing.items():
            if source.punctuality.awaited and self.alive(source):
                due.append(name)
            elif source.punctuality.awaited:
                source.punctuality.stop_waiting(waited, now)
        # More absentees than there can be liars, or one that is itself held up, deserve longer.
        excused = len(due) > self.liars or any(self.membership[name].status.waiting for name in due)
        if waited < self.deadline.seconds * (pace.EXTENSION if excused else 1):
            return due
        for name in due:
            missing[name].punctuality.stop_waiting(waited, now)
            self._record("late", name, f"no frame after {waited:.1f} s")
        return []

    def _stalls(self, name: str, now: float) -> bool:
        """Give up on a live member that has held up this round for longer than any honest one should."""
        member, waited = self.membership[name], now - self.opened
        limit = max(self._network.patience, pace.DEADLINE_ROUNDS * self.deadline.work)
        if member.status.waiting or not member.status.started:
            limit *= pace.EXTENSION  # Its own patience with whoever holds it up must run out first.
        if waited < limit + min(member.received, sum(self._sizes.full)) / pace.SLOWEST_LINK:
            return False
        self.membership.observe(name, Sign.OVERDUE, f"it held up the run for {waited:.0f} s", now, self.round)
        return True

    def _has_company(self) -> bool:
        """A round needs something new to mix. Training on without it would only overfit this node's data."""
        for source in self.sources.values():
            inbox = source.inbox
            if (inbox.frames and self._current(source)) or (inbox.newest >= self.round and self._present(source)):
                return True
        return self.beside_agent or not self.sources

    # What to mix

    def _close(self, now: float) -> Outcome:
        self._judge(now)
        frames, lags, virtual = [], {}, {}
        for name, source in self.sources.items():
            taken = source.inbox.take(self.round)
            frames += taken
            if taken or source.age is not None:
                source.age = 0 if taken else (source.age or 0) + 1
            if self._usable(source):
                lags[name] = self.round - source.inbox.applied
                if source.member != name:
                    virtual[name] = source.member
        next_round, leaders = self._catch_up(lags, virtual)
        self.waiting, self._first_round, self._closed = False, False, now
        return Outcome(frames, lags, virtual, leaders, next_round)

    def _present(self, source: Source) -> bool:
        return self.membership[source.member].state in (State.ALIVE, State.FINISHED)

    def _current(self, source: Source) -> bool:
        return source.inbox.newest >= source.since - pace.KEEP_UP_LAG

    def _usable(self, source: Source) -> bool:
        if source.age is None or not self._current(source):
            return False
        if source.inbox.newest >= self.round:
            return source.age == 0 or self._present(source)
        return source.age <= MAX_AGE and self.alive(source)

    def _catch_up(self, lags: dict[str, int], virtual: dict[str, str]) -> tuple[int, list[str]]:
        """The next round, and the neighbours whose model this node should adopt, if any."""
        real = {name: lags[name] for name in self.neighbours if name in lags and name not in virtual}
        ahead = [name for name, lag in real.items() if lag < -1 and self._present(self.sources[name])]
        target, leaders = None, []
        if ahead:
            rounds, starting = [self.round - real[name] for name in ahead], self._first_round and self.was_away
            live = sum(self._present(self.sources[name]) for name in self.neighbours if name not in virtual)
            target = catch_up.target(rounds, live, self.liars, starting, self.was_away)
        # Where the others keep their pace, a slow node makes short jumps all the time, and the rule keeps it close.
        routine = 0 if self._first_round or (self._lockstep and self._synchronous) else MAX_AGE
        if target and catch_up.adopts(target - self.round - routine, min(self._apart[name] for name in ahead)):
            leaders = ahead
        for name in self.neighbours:
            self._apart[name] = 0 if name in leaders or real.get(name, -math.inf) >= -1 else self._apart[name] + 1
        self.was_away &= bool(ahead)
        return target or self.round + 1, leaders

    def _judge(self, now: float) -> None:
        """Compare each neighbour's arrival with the median neighbour's, so that a slow network blames nobody."""
        delays = {
            name: max(0.0, source.arrived - self.opened)
            for name, source in self.sources.items()
            if source.paced and (self._lockstep or source.punctuality.awaited) and source.inbox.newest >= self.round
        }
        typical = median_low(delays.values()) if delays else 0.0
        round_seconds = self.opened - self._closed + typical
        self.deadline.note_round(round_seconds)
        if self._lockstep or not self._keeps_step():
            return
        for name, source in self.sources.items():
            punctuality, lag = source.punctuality, self.round - source.inbox.newest
            unawaited = source.paced and not punctuality.awaited and self.alive(source) and source.inbox.newest >= 0
            if name in delays:
                allowance = round_seconds + (self.membership[source.member].round_trip or 0.0)
                if punctuality.note_delay(delays[name] - typical, allowance):
                    self._record("late", name, f"it held up {punctuality.late_rounds} recent rounds")
                    punctuality.stop_waiting(0.0, now)
            elif unawaited and punctuality.note_lag(lag, self.deadline.seconds, now):
                self._record("on-time", name, "it keeps up, and is waited for")
