"""The simulator's stand-in for the network: it gives real trainers the steps and decisions that the protocol would."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.learning import batches
from phalanx.learning.learner import Learner
from phalanx.protocol import catch_up, hosts
from phalanx.protocol.cadence import UNTIMED_STEPS, Cadence
from phalanx.protocol.course import Course
from phalanx.protocol.forecast import Link, clock_round
from phalanx.protocol.horizon import Horizon
from phalanx.protocol.messages import WHOLE
from phalanx.protocol.work import Decision, Event, Step
from phalanx.run import topology
from phalanx.run.config import FillIn, Run
from phalanx.training.codec import Encoder, Layout
from phalanx.training.same_start import SameStart
from phalanx.training.trainer import Trainer, make_learner
from phalanx_cluster import attacks
from phalanx_cluster.attacks.poison import Poison
from phalanx_cluster.attacks.scene import Scene
from phalanx_cluster.simulator import cohort, oracles, synthesis
from phalanx_cluster.simulator.fault_plan import FaultPlan


@dataclass
class Seat:
    """A member's trainer, and what its neighbours have received of it and of its agents."""

    trainer: Trainer
    moments: dict[str, bytes]
    """The latest second moment of each sender. All seats share it."""
    sent: dict[str, Tensor] = field(default_factory=dict)
    encoders: dict[str, Encoder] = field(default_factory=dict)
    round: int = 0
    """The round that its last half-step set out from, which for a slow node is long before it was sent."""
    mixed: int = -1
    away: int = 0
    """The rounds that it has just missed by being down or alone."""
    stood_in: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    """What the attack keeps about this member."""
    absent: dict[str, str] = field(default_factory=dict)
    """The neighbours that it has reported as suspected or lost."""

    def step(self, step: Step) -> None:
        learner, codec = self.trainer.learner, self.trainer.codec(step)
        start = None if step.round else learner.model.clone()
        halves, self.round, self.mixed = self.trainer.step(step), self.mixed + 1, step.round
        self.moments.update(self.trainer.moments())
        self.sent = {}
        self.encoders = {
            sender: self.encoders.get(sender) or Encoder(Layout.of(learner.flat), learner.model.device, start)
            for sender in halves
        }
        for sender, half in halves.items():
            self.sent[sender] = self.encoders[sender].replica.vector
            if codec == WHOLE:
                self.encoders[sender].skip_to(half)
            else:
                self.encoders[sender].encode(half, codec)

    def mix(self, step: Step, decision: Decision, halves: dict[str, Tensor]) -> None:
        self.trainer.mix(step, decision, halves, self.sent, self.moments)


def _learners(run: Run, poison: Poison | None) -> dict[str, Learner]:
    start, learners = SameStart(), {}
    for name in run.members:
        learners[name] = make_learner(run, name, poison.task if poison and name not in run.honest else None)
        start.require(name, learners[name])
    return learners


class World:
    def __init__(self, run: Run, record: Callable[[str, Event], None], link: Link | None = None) -> None:
        self._poison = attacks.poison_of(run)
        self.plan, learners = FaultPlan(run), _learners(run, self._poison)
        self.run = run = run.with_counted({name: batches.rows(each.task.train) for name, each in learners.items()})
        self.graph = topology.build(run)
        self._mix_seconds = 0.0
        self.link, self.seconds = link, 0.0
        """With a link, the time that the rounds so far would have taken, with a machine like this one at each site."""
        self.positions: dict[int, int] = {}
        """The steps before each round, if the run file gives those."""
        self.honest = set(run.honest)
        self._record, self._attack, self._synthesis = record, attacks.find(run), synthesis.Delayed()
        self._attackers = self._liars = set(run.members) - self.honest if self._attack else set()
        """Those who attack by their messages, and those of them who do so in this round."""
        self._idle = self._attackers if run.attack.start == 0 and not run.attack.lasts else set()
        """Attackers that never tell the truth need not train."""
        self._lying_since: dict[tuple[str, str], int] = {}
        """By lost peer and attacker: the round in which the attacker became the peer's host."""
        self.moments = dict[str, bytes]()
        self.seats = {name: self._seat(name, learner) for name, learner in learners.items()}
        for name, seat in self.seats.items():
            if will := seat.trainer.factory.will():
                for neighbour in self.graph.neighbours[name]:
                    self.seats[neighbour].trainer.factory.inherit(name, will)
        self._initial = self.seats[run.members[0]].trainer.learner.model.clone()
        cadence = Cadence(run, self.graph, len(self._initial)) if run.steps else None
        if cadence and not link:
            cadence.wish(UNTIMED_STEPS, 8)
        self.horizon = Horizon(run, self.graph, run.members[0], run.length)
        self.course = Course(self.horizon, cadence, 0, self._note_course)
        """One for all, because news takes no time here."""
        self._generator = torch.Generator().manual_seed(run.seed)
        self._batched = cohort.suits([self.seats[name].trainer.learner for name in self.seats.keys() - self._idle])
        torch.manual_seed(run.seed)

    def _seat(self, name: str, learner: Learner) -> Seat:
        # Where nobody can be lost, remembering neighbours would only cost time.
        run = self.run if self.run.faults else self.run.model_copy(update={"fill_in": FillIn(method="drop")})
        return Seat(
            Trainer(run, self.graph, name, learner, partial(self._note, name), self._synthesis, oracles.create),
            self.moments,
        )

    def play(self) -> Step | None:
        """Play the next round, and return what it was. None if the run is over."""
        if (round := self.course.round) > self.horizon.last_round:
            return None
        self.plan.advance(round)
        self._synthesis.advance(max(seat.trainer.learner.steps for seat in self.seats.values()))
        working = [name for name in self.seats if self._works(name, round)]
        for name in working:
            if self.seats[name].away and name not in self._idle:
                self._catch_up(name, round)
        plain = self.course.step()
        assert plain
        lying = attacks.is_on(self.run, plain)
        self._liars = self._attackers if lying else set()
        if self._poison:
            self._poison.active = lying
        self.positions[round] = plain.position or 0
        steps = {name: plain._replace(duties=self._duties(name)) for name in working}
        for name in sorted(steps.keys() & self._idle):
            self._lie_for(steps.pop(name).duties, name, round)
        learners = [self.seats[name].trainer.learner for name in steps]
        began = time.perf_counter()
        if self._batched and learners and plain.trains and not self.link:
            cohort.prepare(learners)
        for name, step in steps.items():
            self.seats[name].step(step)
        stepped, uphill = time.perf_counter(), torch.zeros_like(self._initial)
        for learner in (self.seats[name].trainer.learner for name in steps if self._liars and name in self.honest):
            uphill[: learner.flat.size].add_(learner.momentum)
        uphill = torch.nn.functional.normalize(uphill, dim=0)
        if self.link and learners:
            taken = (plain.local_steps or learners[0].steps) * plain.trains
            step_seconds = (stepped - began) / len(learners) / max(1, taken)
            transfer = self.link.transfer(self.graph, len(self._initial), plain.codec or self.run.network.codec)
            self.seconds += clock_round(self.course, self.link, transfer, taken, step_seconds, self._mix_seconds)
        self.course.advance(round + 1, {}, 0, adopts=False)
        following = self.course.step()
        for name, step in steps.items():
            self._mix(name, step, following, uphill)
        self._mix_seconds = (time.perf_counter() - stepped) / max(1, len(learners))
        return plain

    @property
    def diverged(self) -> bool:
        """Whether every site's steps blow up. A run with attackers is played out all the same, to draw its curves."""
        alive = (seat for name, seat in self.seats.items() if not self.plan.down(name))
        return len(self.honest) == len(self.seats) and all(seat.trainer.guard.diverged for seat in alive)

    def _note_course(self, kind: str, peer: str | None, reason: str) -> None:
        for name in self.run.honest:
            self._note(name, Event(self.course.round, kind, peer, reason))

    def _works(self, name: str, round: int) -> bool:
        """As on real nodes, one with no live neighbour pauses."""
        seat, plan, neighbours = self.seats[name], self.plan, self.graph.neighbours[name]
        if not plan.current and not seat.absent:
            return True
        if not plan.down(name):
            for peer in neighbours:
                self._report(name, peer, round)
            if len(seat.absent) < len(neighbours) or not neighbours:
                return not plan.idle(name)
            if self._beside_agent(name):
                seat.away, seat.mixed = 0, round - 1
                return True
        seat.away += 1
        return False

    def _beside_agent(self, name: str) -> bool:
        """Whether one of two sites has lost the other for good, and has its agent or has yet to try for one."""
        seat, peer = self.seats[name], self.graph.neighbours[name][0]
        if len(self.seats) != 2 or not (self.plan.gone_for_good(name, peer) and self._duties(name)):
            return False
        tried, seat.stood_in = seat.stood_in, True
        return not tried or bool(seat.trainer.agents.peers)

    def _report(self, name: str, peer: str, round: int) -> None:
        absent = self.seats[name].absent
        state = "lost" if self.plan.lost(name, peer) else "suspected" if self.plan.hidden(name, peer) else None
        if absent.get(peer) != state:
            self._note(name, Event(round, state or "returned", peer, "an injected fault"))
            absent.pop(peer, None)
            if state:
                absent[peer] = state

    def _note(self, name: str, event: Event) -> None:
        if name in self.honest:
            self._record(name, event)

    def _catch_up(self, name: str, round: int) -> None:
        seat, step = self.seats[name], Step(round, False, self.horizon.round)
        live = [peer for peer in self.graph.neighbours[name] if peer not in seat.absent]
        ahead = [peer for peer in live if self.seats[peer].mixed > seat.mixed + 1 or peer in self._liars]
        if catch_up.target([step.round] * len(ahead), len(live), seat.trainer.liars, starting=True, was_away=True):
            halves = self._halves(name, {peer: peer for peer in ahead}, torch.zeros_like(self._initial))
            seat.mix(step, Decision([], {}, {}, ahead, step), halves)
            self.horizon.make_up(seat.away, round)
            self._note(name, Event(round, "adopted", None, catch_up.explain(seat.away)))
        seat.away, seat.mixed = 0, step.round - 1

    def _mix(self, name: str, step: Step, following: Step | None, uphill: Tensor) -> None:
        speakers = self._speakers(name, step.round)
        halves = self._halves(name, speakers, uphill)
        virtual = {peer: member for peer, member in speakers.items() if member != peer}
        lags = {
            peer: self.run.attack.lag if member in self._liars else step.round - self.seats[member].round
            for peer, member in speakers.items()
        }
        self.seats[name].mix(step, Decision([], lags, virtual, [], following), halves)

    def _speakers(self, name: str, round: int) -> dict[str, str]:
        """For each sender that the node or its agents hear in this round, the member that speaks for it."""
        seat, plan, speakers = self.seats[name], self.plan, {}
        if not plan.current:
            return {peer: peer for peer in self.graph.neighbours[name]}
        for peer in dict.fromkeys(each for sender in seat.sent for each in self.graph.neighbours[sender]):
            host = self._host(name, peer) or peer
            if name not in (peer, host) and not plan.hidden(name, host):
                lying = round >= self._lying_since.get((peer, host), round) + synthesis.ROUNDS
                if peer in self.seats[host].sent or lying or (peer == host and peer in self._liars):
                    speakers[peer] = host
        return speakers

    def _halves(self, name: str, speakers: dict[str, str], uphill: Tensor) -> dict[str, Tensor]:
        lying = self._liars if name in self.honest else set()  # Attackers do not deceive each other.
        halves = {peer: self.seats[member].sent[peer] for peer, member in speakers.items() if member not in lying}
        if self._attack and (liars := [peer for peer in speakers if peer not in halves]):
            victim, weight = self.seats[name].trainer.node, self.graph.weight
            half, before = victim.learner.half, victim.learner.model
            scene = Scene(self.run, half, before, dict(halves), liars, weight, uphill, self._initial, victim.rule)
            scene.victim, scene.split, scene.notes = name, victim.learner.flat.split, self.seats[name].notes
            lies = attacks.messages(self._attack, scene, self.run.attack.noise, self._generator)
            halves.update(zip(liars, lies, strict=True))
        return halves

    # Virtual agents

    def _host(self, observer: str, peer: str) -> str | None:
        """Who `observer` takes to be the host of `peer`'s agent, if it accepts one."""
        unfit = self.run.fill_in.method == "drop" or peer in self.run.refusers
        if not self.plan.lost(observer, peer) or unfit or peer in self.seats[observer].trainer.factory.unfit():
            return None
        return hosts.rightful(self.graph, peer, partial(self.plan.lost, observer))

    def _duties(self, name: str) -> frozenset[str]:
        return frozenset(peer for peer in self.seats[name].absent if self._host(name, peer) == name)

    def _lie_for(self, duties: frozenset[str], liar: str, round: int) -> None:
        """An attacker makes no agent. The attack speaks in its place."""
        for peer in self.graph.neighbours[liar]:
            if peer not in duties:
                self._lying_since.pop((peer, liar), None)
            elif self._lying_since.setdefault((peer, liar), round) + synthesis.ROUNDS == round:
                self._record(liar, Event(round, "agent-started", peer, "by an attacker"))
