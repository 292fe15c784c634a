"""A node's tensors and the work done on them in each round."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

from torch import Tensor

from phalanx import aggregation, tasks
from phalanx.aggregation.rule import Rule
from phalanx.learning import algorithms, generators
from phalanx.learning.flat import snapshot
from phalanx.learning.learner import Learner
from phalanx.learning.task import Task
from phalanx.protocol.messages import FINE
from phalanx.protocol.work import Decision, Event, Step
from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.training.agent_factory import AgentFactory
from phalanx.training.agents import Agents
from phalanx.training.codec import is_coarse
from phalanx.training.participant import Participant


def make_learner(run: Run, name: str, alter: Callable[[Task], Task] | None = None, reseed: bool = True) -> Learner:
    task = tasks.build(run, name, reseed)
    seed = run.seed, run.members.index(name)
    return algorithms.create(alter(task) if alter else task, run.training, seed, run.privacy)


def make_rule(run: Run, budget: float) -> Rule:
    return aggregation.create(run.aggregation.rule, budget, run.aggregation.pre)


class Trainer:
    """The node and the agents that it hosts take each round together. Agents are made on `synthesis`."""

    def __init__(
        self,
        run: Run,
        graph: Topology,
        name: str,
        learner: Learner,
        record: Callable[[Event], None],
        synthesis: Executor,
        rules: Callable[[Run, float], Rule] = make_rule,
    ) -> None:
        self.run, self.graph, self.learner, self._rules = run, graph, learner, rules
        self.node = self._participant(name, learner, record)
        self._adopted = False
        self.factory = AgentFactory(run, graph, self.node)
        self.agents = Agents(
            self.factory, lambda peer, agent: self._participant(peer, agent, lambda _: None), synthesis, record
        )

    @property
    def liars(self) -> int:
        return self.node.liars

    def codec(self, step: Step) -> str:
        """The codec of this round's frames. A few bits would leave most of an adopted model's jump unsent."""
        codec = step.codec or self.run.network.codec
        return FINE if self._adopted and is_coarse(codec) else codec

    def step(self, step: Step) -> dict[str, Tensor]:
        """The half-steps to send, by sender, with the node's own last."""
        halves = self.agents.step(step)
        self.node.step(step)
        return halves | {self.node.name: self.learner.half}

    def moments(self) -> dict[str, bytes]:
        """The second moments that go with this round's half-steps, by sender."""
        here = *self.agents.running.values(), self.node
        return {each.name: each.moments.outgoing for each in here if each.moments.outgoing}

    def mix(
        self,
        step: Step,
        decision: Decision,
        halves: Mapping[str, Tensor],
        sent: Mapping[str, Tensor],
        moments: Mapping[str, bytes],
    ) -> None:
        """`halves` are those of the senders that `decision` names, and `sent` the replicas of those that live here.

        `moments` are the latest second moments that have been heard, by sender.
        """
        self._adopted = bool(decision.leaders)
        if decision.leaders:
            self.node.adopt([halves[name] for name in decision.leaders])
            for agent in self.agents.running.values():
                self.factory.wake(agent.learner)
                agent.forget_course()
            return
        if self.factory.memory.recording and step.trains:
            exact = (name for name, lag in decision.lags.items() if not lag and name not in decision.virtual)
            self.factory.remember(step.round, {name: halves[name] for name in exact})
        if self.agents.running:
            here = {name: agent.learner.half for name, agent in self.agents.running.items() if name not in halves}
            decision = decision._replace(virtual=decision.virtual | dict.fromkeys(here, self.node.name))
            here[self.node.name] = self.learner.half
            halves = {**halves, **{name: sent.get(name, half) for name, half in here.items()}}
            moments = {**moments, **self.moments()}
            self.agents.mix(step, decision, halves, sent, moments)
        self.node.mix(step, decision, halves, sent.get(self.node.name), moments)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A copy of all that is needed to go on: tensors, and JSON values."""
        tensors, values = self.node.state()
        tensors = {name: snapshot(tensor) for name, tensor in tensors.items()} | generators.state(
            self.learner.model.device
        )
        return tensors, copy.deepcopy(values) | {"barred": self.factory.excluded()}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.node.restore(tensors, values)
        for peer in values["barred"]:
            self.factory.exclude(peer)

    def _participant(self, name: str, learner: Learner, record: Callable[[Event], None]) -> Participant:
        return Participant(self.run, self.graph, name, learner, self._rules(self.run, self.graph.budget(name)), record)
