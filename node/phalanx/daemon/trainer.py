"""A node's tensors and the work done on them. It runs off the event loop, one call at a time."""

import copy
from collections.abc import Callable

import torch

from phalanx import aggregation
from phalanx.aggregation.rule import Neighbour
from phalanx.checkpoint import Checkpoint
from phalanx.config import Run
from phalanx.learning.learner import Learner
from phalanx.protocol.messages import Decision, Event
from phalanx.topology import Topology
from phalanx.transport.codec import Replica
from phalanx.transport.feed import Feed, Packed


class Trainer:
    def __init__(
        self, run: Run, topology: Topology, name: str, learner: Learner, record: Callable[[Event], None]
    ) -> None:
        self.name = name
        self.learner = learner
        self.rule = aggregation.create(run.aggregation.rule, topology.budget(name))
        self._topology = topology
        self._record = record
        self._feed = Feed(name, len(learner.model), exact=run.network.codec == "float32")
        self._replicas: dict[str, Replica] = {}
        self._unsound: set[str | None] = set()

    def step(self, round: int) -> dict[Feed, Packed]:
        sound = self.learner.step()
        self._note(round, None, sound, "its own loss or step is not finite, so it keeps its last good model")
        return {self._feed: self._feed.encode(self.learner.half, round)}

    def mix(self, decision: Decision) -> None:
        learner = self.learner
        while decision.frames:
            frame = decision.frames.pop(0)
            if frame.sender not in self._replicas:
                self._replicas[frame.sender] = Replica(len(learner.model))
            self._replicas[frame.sender].apply(frame.chunks, full=not frame.base)
        neighbours = [
            Neighbour(name, self._replicas[name].vector, self._topology.weight)
            for name in self._topology.neighbours[self.name]
            if name in decision.present
        ]
        verdicts = self.rule.mix(learner.half, neighbours, before=learner.model, out=learner.model)
        for name, kept in verdicts.items():
            self._note(decision.round, name, kept is not None, "its model is not finite, so it is left out")

    def state(self, round: int) -> Checkpoint:
        """A copy of all that is needed to go on from `round`."""
        learner = self.learner
        tensors = {"model": learner.model, "momentum": learner.momentum, "random": torch.get_rng_state()}
        tensors |= {f"buffer/{name}": buffer for name, buffer in learner.task.model.named_buffers()}
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        return Checkpoint(round, copies, {"position": learner.position, "rule": copy.deepcopy(self.rule.memory)})

    def restore(self, checkpoint: Checkpoint) -> None:
        learner, tensors = self.learner, checkpoint.tensors
        learner.model.copy_(tensors["model"])
        learner.momentum.copy_(tensors["momentum"])
        for name, buffer in learner.task.model.named_buffers():
            buffer.copy_(tensors.get(f"buffer/{name}", buffer))
        torch.set_rng_state(tensors["random"])
        learner.seek(checkpoint.values["position"])
        self.rule.memory = checkpoint.values["rule"]

    def _note(self, round: int, peer: str | None, sound: bool, reason: str) -> None:
        """Record the first time that a model is not finite."""
        if not sound and peer not in self._unsound:
            self._unsound.add(peer)
            self._record(Event(round, "non-finite", peer, reason))
