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
from phalanx.training import agreement
from phalanx.training.agent_factory import AgentFactory
from phalanx.training.agents import Agents
from phalanx.training.codec import is_coarse
from phalanx.training.divergence import Guard
from phalanx.training.last_rounds import LastRounds
from phalanx.training.participant import CLIPPED, Participant

COMMON_ROOM = 0.002
"""The mean of the last replicas may be this far from the rule's result, as in `agreement.LEAST_ROOM`."""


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
        self.initial = snapshot(learner.model)
        self.guard = Guard(learner, not (run.privacy or learner.own_loop), record)
        self._last_rounds = LastRounds(graph.complete, record)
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
        step = self._last_rounds.allow(step)
        halves, trains = self.agents.step(step), step.trains and not self.guard.pauses()
        self.node.step(step._replace(trains=trains))
        if trains:
            self.guard.review(step.round, self.node.finite)
        if self.guard.astray:
            self.node.moments.outgoing = None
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
        node, own = self.node, sent.get(self.node.name)
        real = {name: halves[name] for name in node.neighbours if name in halves and name not in decision.virtual}
        step, leaders = self._last_rounds.allow(step), decision.leaders
        self._adopted = bool(leaders) or (self.guard.astray and not self.guard.diverged)
        if self._last_rounds.review(step, node.present, real) and not leaders:
            for each in node, *self.agents.running.values():
                if (push := each.outer.carried) is not None:
                    each.learner.x.sub_(push)  # It was a run-up for steps that will not be taken.
                each.forget_course()
            return
        if self.guard.astray and not leaders:
            leaders = self.guard.sound({name: half for name, half in real.items() if name not in node.distrusted})
        if leaders:
            node.adopt([halves[name] for name in leaders])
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
        node.mix(step, decision, halves, own, moments)
        if decision.next is None and self.graph.complete and own is not None:
            whole = (name for name, kept in node.verdicts.items() if (kept or 0.0) >= CLIPPED)
            self._take_common({node.name: own, **{name: halves[name] for name in whole}})

    def vicinity(self) -> agreement.Vicinity:
        """The models that this site would end with in place of its own."""
        spread = 2 * self.graph.diameter * (self.node.disagreement or 0.0)
        return agreement.Vicinity(self.learner, self.initial, spread)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A copy of all that is needed to go on: tensors, and JSON values."""
        tensors, values = self.node.state()
        tensors = {name: snapshot(tensor) for name, tensor in tensors.items()} | generators.state(
            self.learner.model.device
        )
        return tensors, copy.deepcopy(values | self.guard.state()) | {"barred": self.factory.excluded()}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.node.restore(tensors, values)
        self.guard.restore(values)
        for peer in values["barred"]:
            self.factory.exclude(peer)

    def _take_common(self, replicas: Mapping[str, Tensor]) -> None:
        """Sites that have mixed the same replicas differ only by rounding. With the same bits, none needs another's."""
        weights, first = self.graph.weights, min(replicas)
        hefts = {name: weights.heft(first, name) if weights else 1.0 for name in replicas}
        common, flat = agreement.common(replicas, hefts), self.learner.flat
        for index in flat.dormant:
            flat.split(common)[index].copy_(flat.views[index])
        if agreement.Vicinity(self.learner, self.initial, 0.0, COMMON_ROOM).holds(common):
            self.learner.model.copy_(common)

    def _participant(self, name: str, learner: Learner, record: Callable[[Event], None]) -> Participant:
        return Participant(self.run, self.graph, name, learner, self._rules(self.run, self.graph.budget(name)), record)
