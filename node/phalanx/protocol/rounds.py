"""One node's rounds: whom to wait for, when to stop waiting, and what to mix."""

from dataclasses import dataclass, field, replace
from statistics import median_low

from phalanx.protocol import pace, start
from phalanx.protocol.inbox import Inbox
from phalanx.protocol.membership import Membership, Sign, State
from phalanx.protocol.messages import Decision, Event, Frame, Goodbye, Status
from phalanx.run.config import Network
from phalanx.run.topology import SLACK, Topology

MAX_AGE = 30
"""A frame is mixed for at most this many rounds after the one that first used it."""
OPENING_ROUNDS = 8
"""Every algorithm waits in these first rounds, because fill-in needs each neighbour's frames of them."""
MAX_TICK = 0.25
"""A longer gap between two calls means that this node was not running, which is no fault of its peers."""

FAREWELLS = {
    Goodbye.FINISHED: (Sign.FINISHED, "it finished"),
    Goodbye.STOPPING: (Sign.GONE, "it was stopped"),
    Goodbye.LEAVING: (Sign.LEFT, "it withdrew from the run"),
}


@dataclass
class Source:
    """A logical sender whose frames this node uses."""

    member: str
    """Who speaks for it: itself, or the host of its virtual agent."""
    paced: bool
    """Whether it may be waited for. Only the node's own, real neighbours are: agents hold nobody up."""
    inbox: Inbox = field(default_factory=Inbox)
    punctuality: pace.Punctuality = field(default_factory=pace.Punctuality)
    arrived: float = 0.0
    """When the frame for the current round came."""
    age: int | None = None
    """Rounds since its replica last changed. None if the replica is not to be used."""


class Rounds:
    """Feed it what the links report, call `tick` at least every MAX_TICK, and `poll` after either.

    Times are seconds on any monotonic clock. `events` and `resyncs` are for the caller to drain.
    """

    def __init__(
        self,
        name: str,
        topology: Topology,
        network: Network,
        now: float,
        resume_at: int | None,
        synchronous: bool = True,
    ) -> None:
        self.name = name
        self.round = resume_at or 0
        self.started = False
        self.waiting = False
        self.events: list[Event] = []
        self.resyncs: list[str] = []
        self.neighbours = topology.neighbours[name]
        self.membership = Membership(self.neighbours, network, self.record)
        self.sources = {neighbour: Source(neighbour, paced=True) for neighbour in self.neighbours}
        self.deadline = pace.Deadline(network.round_timeout)
        self.alone_since: float | None = None
        self.clock = 0.0
        """Seconds for which this node has been running."""
        self._patience = network.patience
        self._synchronous = synchronous
        self._lockstep = network.wait == "all"
        self._weight, self._budget = topology.weight, topology.budget(name)
        self._diameter = topology.reach(name)
        self._resumed = resume_at is not None
        self._now = now
        self._opened = self._closed = 0.0

    # What the links report

    def on_link(self, member: str, now: float) -> None:
        self.membership.expect(member, self.clock)
        self.on_heard(member, now)
        self.membership[member].status, self.membership[member].round_trip = Status(), None
        for source in self.sources.values():
            if source.member == member:
                source.inbox.restart()
                source.age = None
                if self.started and not self._lockstep:
                    source.punctuality.stop_waiting(0.0, self.clock)

    def on_heard(self, member: str, now: float) -> None:
        self._advance(now)
        self.membership.observe(member, Sign.HEARD, "heard from it again", self.clock, self.round)

    def on_gone(self, member: str, reason: str, now: float) -> None:
        self._advance(now)
        self.membership.observe(member, Sign.GONE, reason, self.clock, self.round)

    def on_goodbye(self, member: str, goodbye: Goodbye, now: float) -> None:
        self._advance(now)
        self.membership.observe(member, *FAREWELLS[goodbye], self.clock, self.round)

    def on_status(self, member: str, status: Status, now: float) -> None:
        self.on_heard(member, now)
        self.membership[member].status = status

    def on_round_trip(self, member: str, seconds: float) -> None:
        peer = self.membership[member]
        peer.round_trip = min(seconds, peer.round_trip or pace.MAX_ROUND_TRIP)

    def on_frame(self, member: str, frame: Frame, now: float) -> None:
        """Frames in the name of anyone that `member` does not speak for are ignored. May raise Violation."""
        self.on_heard(member, now)
        peer = self.membership[member]
        if peer.status.waiting:
            peer.status = replace(peer.status, waiting=False)
        source = self.sources.get(frame.sender)
        if source and source.member == member:
            if source.inbox.newest < self.round:
                source.arrived = self.clock
            source.inbox.put(frame)
            if source.inbox.wants_full_frame():
                self.resyncs.append(frame.sender)

    def tick(self, now: float) -> None:
        self._advance(now)
        self.membership.tick(self.clock, self.round, self.deadline.seconds)

    # What the round loop asks

    def status(self) -> Status:
        reach = 0 if self.started else start.reach([self.membership[name] for name in self.neighbours])
        return Status(self.round, self.started, reach, self.waiting)

    def begin(self) -> bool:
        """Start the run, if everyone is linked, or it is already under way, or patience has run out."""
        members = [self.membership[name] for name in self.neighbours]
        ready = start.reach(members) > self._diameter or self.clock >= self._patience
        if not ready and not start.under_way(members, self._weight, self._budget, self._resumed):
            return False
        self.started, self._closed = True, self.clock
        for name, member in zip(self.neighbours, members, strict=True):
            self.membership.expect(name, self.clock)
            if member.state is not State.ALIVE or member.status.round < self.round - pace.KEEP_UP_LAG:
                self.sources[name].punctuality.awaited = self._lockstep
        return True

    def open(self, round: int, now: float) -> None:
        """This node has sent its frame for `round`, and now waits."""
        self.round, self.waiting = round, True
        # The real gap, not the clock's: a long step is work even if it kept the caller from ticking.
        self.deadline.note_work(self.clock - self._closed + now - self._now)
        self.tick(now)
        self._opened = self.clock

    def poll(self) -> Decision | None:
        """End the open round, if there is nothing more to wait for."""
        if self._someone_is_due() or not self._has_company():
            return None
        self._judge()
        frames, present = [], []
        for name, source in self.sources.items():
            taken = source.inbox.take(self.round)
            frames += taken
            if taken or source.age is not None:
                source.age = 0 if taken else (source.age or 0) + 1
            if self._usable(source):
                present.append(name)
            if source.inbox.wants_full_frame():
                self.resyncs.append(name)
        self.waiting, self._closed = False, self.clock
        virtual = {name: host for name in present if (host := self.sources[name].member) != name}
        return Decision(self.round, frames, present, virtual, self._next_round())

    def stranded(self) -> str | None:
        """Why the open round can never end, if that is so."""
        if self.alone_since is None:
            return None
        if all(self.membership[name].state in (State.FINISHED, State.LEFT) for name in self.neighbours):
            return "every neighbour has finished or left"
        if self.clock - self.alone_since >= self._patience:
            return f"no neighbour for {self.clock - self.alone_since:.0f} s"
        return None

    def lose_patience(self) -> None:
        """Stop waiting for members that are not there: the caller knows that they will not come."""
        self._patience = 0.0

    def listen(self, sender: str, member: str) -> None:
        """From now on take `sender`'s frames from `member` alone."""
        if sender not in self.sources or self.sources[sender].member != member:
            paced = sender == member and sender in self.neighbours
            self.sources[sender] = Source(member, paced, punctuality=pace.Punctuality(awaited=self._lockstep))
            self.resyncs.append(sender)

    def record(self, kind: str, peer: str | None, reason: str) -> None:
        self.events.append(Event(self.round, kind, peer, reason))

    def alive(self, source: Source) -> bool:
        return self.membership[source.member].state is State.ALIVE

    # How it decides

    def _advance(self, now: float) -> None:
        self.clock += min(now - self._now, MAX_TICK)
        self._now = now

    def _keeps_step(self) -> bool:
        return self._synchronous or self.round < OPENING_ROUNDS

    def _someone_is_due(self) -> bool:
        if not self._keeps_step():
            return False
        waited = self.clock - self._opened
        due = {}
        for name, source in self.sources.items():
            if source.inbox.newest >= self.round or not (source.paced and source.punctuality.awaited):
                continue
            if self.alive(source):
                due[name] = source
            elif not self._lockstep:
                source.punctuality.stop_waiting(waited, self.clock)
        if not due or self._lockstep or waited < self.deadline.seconds:
            return bool(due)
        # More absentees than there can be liars, or one that is itself held up, deserve longer.
        too_many = len(due) * self._weight > self._budget + SLACK
        held_up = any(self.membership[source.member].status.waiting for source in due.values())
        if (too_many or held_up) and waited < pace.EXTENSION * self.deadline.seconds:
            return True
        for name, source in due.items():
            source.punctuality.stop_waiting(waited, self.clock)
            self.record("late", name, f"no frame after {waited:.1f} s")
        return False

    def _has_company(self) -> bool:
        """A round needs something new to mix. Training on without it would only overfit this node's data."""
        sources = self.sources.values()
        company = not sources or any(
            source.inbox.frames or (source.inbox.newest >= self.round and self._present(source)) for source in sources
        )
        if company or any(self.alive(source) for source in sources):
            self.alone_since = None
        elif self.alone_since is None:
            self.alone_since = self.clock
            self.record("alone", None, "no neighbour is alive, so training pauses")
        return company

    def _present(self, source: Source) -> bool:
        return self.membership[source.member].state in (State.ALIVE, State.FINISHED)

    def _usable(self, source: Source) -> bool:
        if source.age is None:
            return False
        if source.inbox.newest >= self.round:
            return source.age == 0 or self._present(source)
        return source.age <= (MAX_AGE if self.alive(source) else -1)

    def _judge(self) -> None:
        """Compare each neighbour's arrival with the median neighbour's, so that a slow network blames nobody."""
        delays = {
            name: max(0.0, source.arrived - self._opened)
            for name, source in self.sources.items()
            if source.paced and source.punctuality.awaited and source.inbox.newest >= self.round
        }
        typical = median_low(delays.values()) if delays else 0.0
        round_seconds = self._opened - self._closed + typical
        self.deadline.note_round(round_seconds)
        if self._lockstep or not self._keeps_step():
            return
        for name, source in self.sources.items():
            punctuality = source.punctuality
            if name in delays:
                allowance = round_seconds + (self.membership[source.member].round_trip or 0.0)
                if punctuality.note_delay(delays[name] - typical, allowance):
                    self.record("late", name, f"it held up {punctuality.late_rounds} recent rounds")
                    punctuality.stop_waiting(0.0, self.clock)
            elif source.paced and not punctuality.awaited and self.alive(source) and source.inbox.newest >= 0:
                lag = self.round - source.inbox.newest
                if punctuality.note_lag(lag, self.deadline.seconds, self.clock):
                    self.record("on-time", name, "it keeps up, and is waited for")

    def _next_round(self) -> int:
        """Jump ahead only behind more neighbours than can be liars, and never behind a single one."""
        witnesses = max(2, int((self._budget + SLACK) / self._weight) + 1)
        ahead = sorted(
            source.inbox.newest
            for name in self.neighbours
            if (source := self.sources[name]).inbox.newest > self.round + 1
            and source.member == name
            and self._present(source)
        )
        return ahead[-witnesses] if len(ahead) >= witnesses else self.round + 1
