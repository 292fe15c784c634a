"""One node's whole protocol: bytes, offers and time go in, and one batch of work comes out."""

import math

from phalanx.errors import Violation
from phalanx.protocol import pace, start
from phalanx.protocol.admission import Admission
from phalanx.protocol.barrier import Barrier, Outcome
from phalanx.protocol.cadence import Cadence
from phalanx.protocol.closing import Closing
from phalanx.protocol.connections import Connections
from phalanx.protocol.course import Course
from phalanx.protocol.events import EventFilter
from phalanx.protocol.horizon import Horizon
from phalanx.protocol.listener import Listener
from phalanx.protocol.membership import FAREWELLS, Member, Sign, State, all_diverged
from phalanx.protocol.messages import Frame, Goodbye, Resync, Status, Taken, Will
from phalanx.protocol.setup import Setup
from phalanx.protocol.speakers import Speakers
from phalanx.protocol.statements import Scores, Signed
from phalanx.protocol.work import (
    Apply,
    Decision,
    Encode,
    Ending,
    Event,
    Exclude,
    Holding,
    Offer,
    Parcel,
    Step,
    Work,
)
from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.v1 import peer_pb2 as pb

__all__ = ["Core", "Setup"]

MAX_TICK = 0.25
"""A longer gap between two calls means that this node was not running, which is no fault of its peers."""
HEARTBEAT_SECONDS = 0.5
DEAD_LINK_SECONDS = 30.0
"""A link that is silent for this long is closed, so that it can be dialled again."""
REMINDER_SECONDS = 10.0

_NOTHING = Work()


class Core:
    """Tell it what happens, call `tick` every `tick_seconds`, and do what `drain` returns after either.

    `now` is in seconds, on any monotonic clock.
    """

    def __init__(self, run: Run, graph: Topology, setup: Setup, now: float) -> None:
        self.name, self.hello = setup.name, setup.hello
        self.clock = 0.0
        """Seconds for which this node has been running."""
        self.started = False
        self.barrier = Barrier(self.name, graph, run.network, setup.sizes, setup.synchronous, self._record)
        self.barrier.round = setup.resume_at or 0
        self.membership = self.barrier.membership
        self.admission = Admission(self.name, setup.hello, self._record)
        self.speakers = Speakers(self.barrier, graph)
        self._hops = graph.diameter
        self.horizon = Horizon(run, graph, self.name, setup.hello.rounds or None, self.barrier.round)
        cadence = Cadence(run, graph, setup.size, setup.position) if setup.hello.counts_steps else None
        self.course = Course(self.horizon, cadence, self.barrier.round, self._record)
        self._offer = Offer([], frozenset(), 0)
        self._heartbeat = min(HEARTBEAT_SECONDS, self.barrier.deadline.seconds / 4)
        self.tick_seconds = min(0.1, self._heartbeat / 2)
        self._setup, self._patience, self._now = setup, run.network.patience, now
        self._work, self._filter = Work(), EventFilter()
        self._links = Connections(setup.sizes, lambda: self._work)
        self.closing = Closing(run, graph, setup, self.barrier, self._links, lambda: self._work)
        self._listener = Listener(self.barrier, self._links, cadence, self.closing, lambda: self._work, self._patience)
        self._unfit, self._excluded = setup.unfit, set[str]()
        self._agentless = set(run.members) if run.fill_in.method == "drop" else run.refusers
        self._dialled: set[str] = set()
        self._departed = frozenset(setup.departed) & self.membership.members.keys()
        for name in self._departed:
            self.membership[name].state = State.LEFT
        self._applying = self._ended = self._diverged = self._mixed = False
        self._announced, self._reviewed = self._status(), -1
        self._linger_until = math.inf
        self._reminded = -math.inf
        self._goodbye: Goodbye | None = None

    # Opening and closing links

    def accepts(self, member: str, now: float) -> bool:
        return self._linger_until == math.inf and not self.admission.backing_off(member, now)

    def answer(self, member: str, theirs: pb.Hello) -> pb.Hello:
        linked = member in self._links.open and self.clock - self.membership[member].heard < 3 * HEARTBEAT_SECONDS
        return self.admission.answer(member, theirs, linked)

    def on_refused(self, member: str, reason: str, now: float) -> None:
        if member not in self._links.open:
            self.admission.refuse(member, reason)
            self.on_closed(member, "its link was refused", now)

    def on_link(self, member: str, theirs: pb.Hello, now: float) -> None:
        self._advance(now)
        self.admission.note_link(member, theirs, now)
        self.horizon.planned = max(self.horizon.planned, theirs.rounds)
        self.membership.expect(member, self.clock)
        self._observe(member, Sign.LINKED, "it has a link again")
        peer = self.membership[member]
        peer.status, peer.round_trip, peer.transfer = Status(), None, 0.0
        self.barrier.on_link(member, self.started, self.clock)
        self._links.add(member, theirs.initial_digest == self.hello.initial_digest)
        self._links.send(member, self._status())
        if self.course.cadence:
            self._links.send(member, self.course.cadence.told)
        self._reviewed = -1
        if theirs.refuses_fill_in:
            self._exclude(member)
        if self._setup.will and member in self.barrier.neighbours:
            self._links.send(member, Will(self._setup.will))
        self.closing.board.on_link(member, theirs.process)
        if self.closing.begun:
            self._links.send(member, Goodbye.FINISHED)

    def on_closed(self, member: str, reason: str, now: float) -> None:
        self._advance(now)
        self._links.remove(member)
        if member in self.membership.members and self._linger_until == math.inf:
            self._observe(member, Sign.GONE, reason)

    def on_goodbye(self, member: str, goodbye: Goodbye, now: float) -> None:
        self._advance(now)
        self.membership.expect(member, self.clock)
        self._observe(member, *FAREWELLS[goodbye])
        if goodbye is not Goodbye.FINISHED:
            self._hang_up(member, FAREWELLS[goodbye][1])
        if goodbye is Goodbye.LEAVING:
            self._exclude(member)

    # Bytes

    def receive(self, member: str, data: bytes, now: float) -> float:
        """Returns the seconds for which to stop reading this link."""
        if (link := self._links.open.get(member)) is None:
            return 0.0
        self._advance(now)
        self._observe(member, Sign.HEARD, "heard from it again")
        try:
            message = link.reader.read(data)
            if message is None or isinstance(message, Frame):
                self._listener.on_piece(member, link, len(data), message, self.clock)
                return 0.0
            if isinstance(message, Goodbye):
                self.on_goodbye(member, message, now)
            if not self._listener.on_control(member, link, message, self.clock, now):
                return link.pause(now)
        except Violation as violation:
            self.admission.note_violation(member, now)
            self._exclude(member)
            self._hang_up(member, f"it broke the protocol: {violation}")
        return 0.0

    def transmit(self, member: str, now: float) -> bytes | None:
        """The next message for a link that is ready to write one."""
        link = self._links.open.get(member)
        return link.outbox.pull(now) if link else None

    # The worker's answers

    def offer(self, offer: Offer, now: float) -> None:
        """The step is taken, and the wait begins."""
        unclocked = now - self._now
        unclocked -= self._advance(now)
        self.barrier.liars, feeds = offer.liars, [(parcel.sender, parcel.only) for parcel in offer.parcels]
        if (feeds, offer.unfit) != (self._links.feeds, self._unfit):
            self._links.feeds, self._unfit = feeds, offer.unfit
            self._review()
        self._offer = offer._replace(parcels=[]) if self.course.cadence else self._offer
        self.barrier.beside_agent &= bool(offer.agents)
        if offer.diverged != self._diverged:
            self._diverged = offer.diverged
            self._links.broadcast(self._status())
        self._links.publish(offer.parcels)
        self._links.request(self.clock)
        self.barrier.open(self.course.round, self.clock, unclocked)

    def supply(self, order: Encode, parcel: Parcel) -> None:
        self._links.supply(order, parcel)

    def applied(self) -> None:
        self._applying = False

    def out_of_steps(self, obstacle: str | None) -> None:
        """The site's own loop has ended instead of taking the last Step. It is given another, or else an Ending."""
        self.horizon.own, self.horizon.obstacle = self.course.round, self.horizon.obstacle or obstacle
        self._order_step()

    def begin_closing(self, own: Holding | None) -> None:
        self._ended = True
        self.closing.begin(own)

    # The operator, and time

    def stop(self, goodbye: Goodbye) -> None:
        self._ended &= self._goodbye is not None or self._linger_until < math.inf  # It also cuts the closing short.
        self._goodbye = self._goodbye or goodbye
        self._end(Ending("stopped", "the site has left the run" if goodbye is Goodbye.LEAVING else "it was stopped"))

    def stay(self, file: tuple[str, bytes] | None, seals: list[Signed], scores: Scores) -> None:
        """The run was over before this node started. It only hands out the model, and hears of leavers."""
        self._ended = True
        self.closing.serve(file, seals, scores)

    def lose_patience(self) -> None:
        """Stop waiting for members that are not there: the caller knows that they will not come."""
        self._patience = 0.0

    def close(self, finished: bool) -> None:
        """Say goodbye. `closed` turns true when the live members have read it, or have had time to."""
        goodbye = self._goodbye or (Goodbye.DONE if finished else Goodbye.STOPPING)
        self._links.broadcast(goodbye)
        linger = self.barrier.deadline.seconds if goodbye is Goodbye.DONE else pace.MIN_DEADLINE
        self._ended, self._linger_until = True, self.clock + linger

    @property
    def closed(self) -> bool:
        listening = any(self.membership[member].state in (State.ALIVE, State.FINISHED) for member in self._links.open)
        return self.clock >= self._linger_until or (self._linger_until < math.inf and not listening)

    def tick(self, now: float) -> None:
        self._advance(now)
        self._links.keep_alive(self._status(), self._heartbeat, now)
        if self._ended:
            return  # From here on, silence says nothing about anyone.
        self.barrier.tick(self.clock)
        self._links.request(self.clock)
        for name, member in self.membership.members.items():
            if member.state is State.FINISHED:
                self._reviewed = -1  # It becomes one to fill in for as rounds pass, with no change of state.
            silent = self.clock - member.heard >= DEAD_LINK_SECONDS
            if silent and member.state is not State.ALIVE and name in self._links.open:
                self._hang_up(name, "it fell silent")
        waited = self.clock - self.barrier.opened
        overdue = waited >= (pace.MIN_DEADLINE if self.started else REMINDER_SECONDS)
        if overdue and self.clock - self._reminded >= REMINDER_SECONDS and (self.awaited or not self.started):
            self._reminded, self._work.overdue = self.clock, self.awaited

    @property
    def awaited(self) -> list[str]:
        """The members that this node is waiting for."""
        if self.closing.begun:
            return self.closing.awaited
        if self.started:
            return self.barrier.awaited
        return [name for name in self.barrier.neighbours if self.membership[name].state is State.EXPECTED]

    def drain(self) -> Work | None:
        if not self._ended:
            if self._reviewed != self.membership.changes:
                self._review()
                self._links.request(self.clock)
            if self.closing.missed and all(member.state is not State.ALIVE for member in self._neighbours()):
                self._end(Ending("stranded", "the others have already finished"))
            elif not self.started:
                self._begin()
            elif self.barrier.waiting:
                self._poll()
        elif self._linger_until == math.inf:
            self._note_departures()
            self.closing.poll(self.clock)
        if self._work == _NOTHING:
            return None
        work, self._work = self._work, Work()
        return work

    # Rounds

    def _begin(self) -> None:
        """Start the run, if everyone is linked, or it is already under way, or patience has run out."""
        barrier, neighbours = self.barrier, self._neighbours()
        if refused := self.admission.shut_out(barrier.neighbours, self.clock):
            if refused.for_good:
                self._end(Ending("refused", f"no neighbour can train with this node. {refused.causes}"))
            return
        ready = start.linked_hops(neighbours) > self._hops or self.clock >= self._patience
        if ready or start.under_way(neighbours, barrier.liars, self._setup.resume_at is not None):
            self.started, self._reviewed = True, -1
            barrier.was_away = any(member.status.round > barrier.round + 1 for member in neighbours)
            barrier.begin(self.clock)
            self._order_step()
        if (status := self._status()) != self._announced:
            self._announced = status
            self._links.broadcast(status)

    def _poll(self) -> None:
        barrier = self.barrier
        if self._diverged and all_diverged(self._neighbours()):
            self._end(Ending("diverged", "the steps of this site and of all its neighbours blow up"))
        elif outcome := barrier.poll(self.clock):
            self._mixed = True
            self._decide(outcome)
        elif not self._applying and (frames := barrier.make_room()):
            self._applying = True
            self._work.orders.append(Apply(frames))
        else:
            if barrier.alone_since is not None:
                self._give_up(self.clock - barrier.alone_since)
            return
        for sender, source in barrier.sources.items():
            if sequence := source.inbox.acknowledge():
                self._links.send(source.member, Taken(sender, sequence))

    def _decide(self, outcome: Outcome) -> None:
        barrier, cadence, offer = self.barrier, self.course.cadence, self._offer
        trusted = [name for name in outcome.lags if name not in self._unfit and name not in outcome.virtual]
        if cadence and trusted:
            members = [self.membership[name] for name in trusted]
            delay, transfer = (
                max(each.round_trip or 0.0 for each in members) / 2,
                max(each.transfer for each in members),
            )
            cadence.measure(offer.step_seconds, offer.work_seconds, self.clock - barrier.opened, delay, transfer)
        claims = {name: barrier.sources[name].inbox.until for name in trusted}
        self.course.advance(outcome.next_round, claims, barrier.liars, adopts=bool(outcome.leaders))
        self._work.orders.append(Decision(*outcome[:4], self._step()))

    def _order_step(self) -> None:
        if step := self._step():
            self._work.orders.append(step)
        else:
            self._end(Ending("finished", "no round is left"))

    def _step(self) -> Step | None:
        step = self.course.step(self.speakers.duties)
        if self.course.cadence and self.course.cadence.told.round == self.course.round:
            self._links.broadcast(self.course.cadence.told)
        if step and self.hello.loop_steps:
            claims = (steps for name, steps in self.admission.loop_steps.items() if name not in self._unfit)
            return step._replace(longest_loop=max(claims, default=0))
        return step

    def _give_up(self, alone: float) -> None:
        if all(member.state in (State.FINISHED, State.LEFT, State.STALLED) for member in self._neighbours()):
            self._end(Ending("stranded", "every neighbour has finished, left or stalled"))
        elif (waited := alone if self._mixed else self.clock) >= self._patience:
            if self._mixed and (partner := self.speakers.lost_partner()):
                self._observe(partner, Sign.OVERDUE, f"gone for {waited:.0f} s")
                self._review()
                self.barrier.beside_agent = bool(self.speakers.duties)
            else:
                self._end(Ending("stranded", f"no neighbour for {waited:.0f} s"))

    def _end(self, ending: Ending) -> None:
        if not self._ended:
            self._ended = True
            self._work.orders.append(ending)
            if ending.state == "stranded":
                self._record("stranded", None, ending.reason)

    # Keeping the view current

    def _review(self) -> None:
        """Follow a change in who is there, or in which agents run here."""
        members = self.membership.members
        if self.started:
            hosted = {sender for sender, _ in self._links.feeds} - {self.name}
            unfit = self._unfit | self._excluded | self._departed | self._agentless
            for sender in self.speakers.review(hosted, unfit, self.clock):
                self._links.send(self.barrier.sources[sender].member, Resync(sender))
        self._links.route(self.speakers.audience)
        self._work.dial += sorted(members.keys() - self._dialled)
        self._dialled.update(members)
        self._note_departures()
        self._reviewed = self.membership.changes

    def _note_departures(self) -> None:
        departed = frozenset(name for name, member in self.membership.members.items() if member.state is State.LEFT)
        if departed != self._departed:
            self._departed = self._work.departed = departed

    def _observe(self, member: str, sign: Sign, reason: str) -> None:
        self.membership.observe(member, sign, reason, self.clock, self.barrier.round)

    def _hang_up(self, member: str, reason: str) -> None:
        self._work.close[member] = reason
        self.on_closed(member, reason, self._now)

    def _exclude(self, member: str) -> None:
        """It refused fill-in, left, or broke the protocol."""
        if member not in self._excluded:
            self._excluded.add(member)
            self._work.orders.append(Exclude(member))
            self._reviewed = -1

    def _record(self, kind: str, peer: str | None, reason: str) -> None:
        self.barrier.was_away |= kind == "returned"
        if event := self._filter.admit(Event(self.barrier.round, kind, peer, reason)):
            self._work.events.append(event)

    def _neighbours(self) -> list[Member]:
        return [self.membership[name] for name in self.barrier.neighbours]

    def _status(self) -> Status:
        hops = 0 if self.started else start.linked_hops(self._neighbours())
        return Status(self.barrier.round, self.started, hops, self.barrier.waiting, self._diverged)

    def _advance(self, now: float) -> float:
        gap, self._now = now - self._now, now
        if gap > MAX_TICK:
            self.barrier.was_away |= gap >= self.barrier.deadline.seconds / 2
            gap = MAX_TICK
        self.clock += gap
        return gap
