"""A node's tensors and the work done on them. It runs off the event loop, one call at a time."""

import copy
from collections.abc import Callable

import torch

from phalanx import aggregation
from phalanx.daemon.agents import Agents
from phalanx.learning.flat import snapshot
from phalanx.learning.learner import Learner
from phalanx.protocol.messages import Decision, Event
from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.store.checkpoint import Checkpoint
from phalanx.training.agent_factory import AgentFactory
from phalanx.training.participant import Participant
from phalanx.transport.codec import Replica
from phalanx.transport.feed import Feed, Packed

Frames = dict[Feed, Packed]


class Trainer:
    """The node and the agents that it hosts take each round together, and share one replica of each neighbour."""

    def __init__(self, run: Run, graph: Topology, name: str, learner: Learner, record: Callable[[Event], None]) -> None:
        self.run, self.graph, self.learner = run, graph, learner
        self.node = self._participant(name, learner, record)
        self.factory = AgentFactory(run, graph, self.node)
        self.agents = Agents(self.factory, run.fill_in.method, record)
        self.replicas: dict[str, Replica] = {}
        self._replica_rounds: dict[str, int] = {}
        self._seats = {name: (self.node, self.feed(name))}

    def feed(self, sender: str, only: str | None = None) -> Feed:
        model = self.learner.model
        return Feed(sender, len(model), self.run.network.codec == "float32", model.device, only)

    def step(self, round: int, duties: frozenset[str]) -> Frames:
        if duties or self.agents.busy:
            self._seat_agents(round, duties)
        frames = {}
        # Agents go first, so that whoever has the host's frame for a round has theirs too.
        for participant, feed in reversed(self._seats.values()):
            participant.rounds = self.node.rounds
            participant.step(round)
            frames[feed] = feed.encode(participant.learner.half, round)
        return frames

    def mix(self, decision: Decision, last: bool) -> None:
        while decision.frames:
            frame = decision.frames.pop(0)
            if frame.sender not in self.replicas:
                self.replicas[frame.sender] = Replica(len(self.learner.model), self.learner.model.device)
            self.replicas[frame.sender].apply(frame.chunks, full=not frame.base)
            self._replica_rounds[frame.sender] = frame.round
        halves, virtual = {name: self.replicas[name].vector for name in decision.present}, decision.virtual
        lags = {name: max(0, decision.round - self._replica_rounds[name]) for name in halves}
        if self.factory.memory.recording:
            exact = [name for name in halves.keys() - virtual.keys() if self._replica_rounds[name] == decision.round]
            self.factory.remember(decision.round, {name: halves[name] for name in exact})
        if len(self._seats) > 1:
            local = {name: each.learner.half for name, (each, _) in self._seats.items() if name not in halves}
            halves, virtual = halves | local, virtual | dict.fromkeys(local.keys() - {self.node.name}, self.node.name)
        for participant, _ in self._seats.values():
            participant.mix(decision.round, halves, virtual, lags, last)

    def state(self, round: int) -> Checkpoint:
        """A copy of all that is needed to go on from `round`."""
        tensors, values = self.node.state()
        tensors = {name: snapshot(tensor) for name, tensor in tensors.items()} | {"random": torch.get_rng_state()}
        return Checkpoint(round, tensors, copy.deepcopy(values) | {"barred": self.factory.barred()})

    def restore(self, checkpoint: Checkpoint) -> None:
        self.node.restore(checkpoint.tensors, checkpoint.values)
        for peer in checkpoint.values["barred"]:
            self.factory.bar(peer)

    def _participant(self, name: str, learner: Learner, record: Callable[[Event], None]) -> Participant:
        rule = aggregation.create(self.run.aggregation.rule, self.graph.budget(name), self.run.aggregation.pre)
        return Participant(self.run, self.graph, name, learner, rule, record)

    def _seat_agents(self, round: int, duties: frozenset[str]) -> None:
        self.agents.tend(round, duties)
        for peer in self._seats.keys() - self.agents.running.keys() - {self.node.name}:
            del self._seats[peer]
        for peer in sorted(self.agents.running.keys() - self._seats.keys()):
            self._seats[peer] = self._participant(peer, self.agents.running[peer], lambda _: None), self.feed(peer)
