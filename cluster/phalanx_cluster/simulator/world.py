"""The simulator's round loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from phalanx import tasks
from phalanx.fillin.evidence import Unfit
from phalanx.learning import algorithms
from phalanx.learning.learner import Learner
from phalanx.protocol import hosts
from phalanx.protocol.messages import Event
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.training.agent_factory import AgentFactory
from phalanx.training.participant import Participant
from phalanx.transport.codec import Encoder
from phalanx_cluster import attacks
from phalanx_cluster.attacks.scene import Scene
from phalanx_cluster.simulator import cohort, oracles
from phalanx_cluster.simulator.fault_plan import FaultPlan

SYNTHESIS_ROUNDS = 20
"""Stands in for the time that a real host spends on synthesis."""


@dataclass
class Seat:
    """A participant, the member at which it lives, and what its neighbours have received of it."""

    participant: Participant
    member: str
    encoder: Encoder | None
    """None with the exact codec."""
    factory: AgentFactory | None = None
    round: int = 0
    """The round that its last half-step set out from, which for a slow node is long before it was sent."""
    mixed: int = -1
    absent: dict[str, str] = field(default_factory=dict)
    """The neighbours that it has reported as suspected or lost."""

    def send(self) -> None:
        if self.encoder:
            self.encoder.encode(self.participant.learner.half)

    @property
    def sent(self) -> Tensor:
        return self.encoder.replica.vector if self.encoder else self.participant.learner.half


class World:
    def __init__(self, run: Run, record: Callable[[str, Event], None]) -> None:
        self.run, self.graph, self.plan = run, topology.build(run), FaultPlan(run)
        self.last_round = run.rounds + topology.mixing_rounds(run, self.graph) - 1
        self.honest, self.faulty = set(run.honest), bool(run.faults)
        self._record, self._attack = record, attacks.find(run)
        self._liars = set(run.members) - set(run.honest) if self._attack else set()
        self.seats = {name: self._real(name) for name in run.members}
        self._agents: dict[tuple[str, str], Seat | int | None] = {}
        """By lost peer and host: the agent, or the round at which synthesis ends, or None if it failed."""
        self._initial = self.seats[run.members[0]].participant.learner.model.clone()
        self._generator = torch.Generator().manual_seed(run.seed)
        self._batched = cohort.suits([self.seats[name].participant.learner for name in self.seats.keys() - self._liars])
        torch.manual_seed(run.seed)

    def _real(self, name: str) -> Seat:
        run, task = self.run, tasks.build(self.run, name)
        if run.attack.kind == attacks.LABEL_FLIP and name not in run.honest:
            task = attacks.simple.flipped(task)
        seat = self._seat(
            name, name, algorithms.create(task, run.training, (run.seed, run.members.index(name)), run.privacy)
        )
        if run.fill_in.method != "drop" and run.faults:
            seat.factory = AgentFactory(run, self.graph, seat.participant)
        return seat

    def _seat(self, name: str, member: str, learner: Learner) -> Seat:
        record = partial(self._record, name) if name == member and name in self.run.honest else lambda _: None
        rule = oracles.create(self.run, self.graph.budget(name))
        exact = self.run.network.codec == "float32"
        encoder = None if exact else Encoder(len(learner.model), exact, learner.model.device)
        return Seat(Participant(self.run, self.graph, name, learner, rule, record), member, encoder)

    def play(self, round: int) -> None:
        plan, disturbed = self.plan, bool(self.plan.current(round) or self.plan.current(round - 1))
        if disturbed:
            self._tend_agents(round)
        working = [
            seat
            for seat in (*self.seats.values(), *(agent for agent in self._agents.values() if isinstance(agent, Seat)))
            if seat.member not in self._liars
            and not (disturbed and (plan.down(seat.member, round) or plan.idle(seat.member, round)))
        ]
        speakers = [self._speakers(seat, round, disturbed) for seat in working]
        # As on real nodes, one with no live neighbour pauses.
        turns = [(seat, heard) for seat, heard in zip(working, speakers, strict=True) if heard or len(self.seats) == 1]
        real = [seat.participant.learner for seat, _ in turns if seat.member == seat.participant.name]
        if self._batched and real and round < self.run.rounds:
            cohort.prepare(real)
        for seat, _ in turns:
            seat.participant.step(round)
            seat.round, seat.mixed = seat.mixed + 1, round
            seat.send()
        uphill = self._uphill(real) if self._attack and real else None
        for seat, heard in turns:
            halves = self._halves(seat, heard, uphill)
            virtual = {name: member for name, member in heard.items() if member != name}
            if seat.factory and seat.factory.memory.recording:
                seat.factory.remember(round, {name: halves[name] for name in halves.keys() - virtual.keys()})
            lags = {
                name: round - self.seats[name].round
                for name in halves.keys() - self._liars - virtual.keys()
                if disturbed
            }
            seat.participant.mix(round, halves, virtual, lags, last=round == self.last_round)

    def _speakers(self, seat: Seat, round: int, disturbed: bool) -> dict[str, str]:
        """For each neighbour that `seat` hears in this round, the member that speaks for it."""
        if not disturbed:
            return {name: name for name in seat.participant.neighbours}
        plan, here, heard = self.plan, seat.member, {}
        for name in seat.participant.neighbours:
            hidden, lost = plan.hidden(here, name, round), plan.lost(here, name, round)
            self._report(seat, name, round, "lost" if lost else "suspected" if hidden else None)
            if not hidden:
                heard[name] = name
            elif lost and (host := self._host(here, name, round)) and not plan.hidden(here, host, round):
                running = isinstance(self._agents.get((name, host)), Seat)
                if running and (host == here or self._may_fill_in(here, name)):
                    heard[name] = host
        return heard if any(member != here for member in heard.values()) or seat is not self.seats[here] else {}

    def _report(self, seat: Seat, peer: str, round: int, state: str | None) -> None:
        if seat.member == seat.participant.name and seat.absent.get(peer) != state:
            self._record(seat.member, Event(round, state or "returned", peer, "an injected fault"))
            seat.absent.pop(peer, None)
            if state:
                seat.absent[peer] = state

    def _halves(self, seat: Seat, heard: dict[str, str], uphill: Tensor | None) -> dict[str, Tensor]:
        halves, liars = {}, []
        for name, member in heard.items():
            speaker = self.seats[name] if member == name else self._agents[name, member]
            assert isinstance(speaker, Seat)
            if member in self._liars:
                liars.append(name)
            else:
                halves[name] = speaker.sent
        if liars and self._attack and uphill is not None:
            victim, weight = seat.participant, self.graph.weight
            before = victim.learner.model
            scene = Scene(
                self.run, victim.learner.half, before, dict(halves), liars, weight, uphill, self._initial, victim.rule
            )
            halves.update(
                zip(liars, attacks.messages(self._attack, scene, self.run.attack.noise, self._generator), strict=True)
            )
        return halves

    def _uphill(self, learners: list[Learner]) -> Tensor:
        uphill = torch.zeros_like(self._initial)
        for learner in learners:
            uphill[: learner.flat.size].add_(learner.momentum)
        return torch.nn.functional.normalize(uphill, dim=0)

    # Virtual agents

    def _host(self, observer: str, peer: str, round: int) -> str | None:
        return hosts.rightful(self.graph, peer, lambda host: self.plan.lost(observer, host, round))

    def _may_fill_in(self, observer: str, peer: str) -> bool:
        factory = self.seats[observer].factory
        return factory is not None and factory.allows(peer)

    def _tend_agents(self, round: int) -> None:
        duties = {
            (peer, host)
            for host, seat in self.seats.items()
            if seat.factory and not self.plan.down(host, round)
            for peer in seat.participant.neighbours
            if self.plan.lost(host, peer, round) and self._host(host, peer, round) == host
        }
        for peer, host in sorted(self._agents.keys() - duties):
            if isinstance(self._agents.pop((peer, host)), Seat) and not self.plan.down(host, round):
                self._record(host, Event(round, "agent-retired", peer, "it is no longer this node's to stand in for"))
        for peer, host in sorted(duties):
            if self._agents.setdefault((peer, host), round + SYNTHESIS_ROUNDS) == round:
                self._agents[peer, host] = self._start_agent(peer, host, round)

    def _start_agent(self, peer: str, host: str, round: int) -> Seat | None:
        factory, lost = self.seats[host].factory, self.seats[peer].factory
        assert factory and lost
        if host in self._liars:
            self._record(host, Event(round, "agent-started", peer, "by an attacker"))
            return self._seat(peer, host, self.seats[host].participant.learner)  # The attack speaks for it.
        try:
            if not self._may_fill_in(host, peer):
                raise Unfit("it refused, or it was not trusted")
            if text := lost.will():
                factory.inherit(peer, text)
            learner = factory.prepare(peer)()
        except Unfit as reason:
            self._record(host, Event(round, "no-agent", peer, str(reason)))
            return None
        self._record(host, Event(round, "agent-started", peer, f"by the {self.run.fill_in.method} method"))
        return self._seat(peer, host, factory.wake(learner))
