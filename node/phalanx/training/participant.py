"""One vertex of the graph, real or virtual: a learner, a rule, and what it makes of its neighbours.

The daemon, the simulator and the virtual agent all train through this class.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.aggregation import adoption, buffers
from phalanx.aggregation.rule import Neighbour, Occasion, Rule, Verdicts
from phalanx.learning.learner import Learner
from phalanx.protocol.work import Decision, Event, Step
from phalanx.run.config import Run
from phalanx.run.topology import SLACK, Topology, most_liars
from phalanx.training import outer
from phalanx.training.codec import is_coarse
from phalanx.training.moment_exchange import MomentExchange
from phalanx.training.quantisers import QUANTISERS

SAY_DECAY = 0.9
DISTRUSTED, TRUSTED = 0.05, 0.6
"""An honest site with unusual data can be held to a tenth of its say for a while, so it takes less to be named."""
AT_ODDS = (
    "its updates have lately been far from the other sites' or have worked against them, so they count at {:.0%}; "
    "other units, other labels or a stuck optimiser can do that, as can a lie"
)
REMOVED, CLIPPED = 0.05, 0.95
TRIAL_ROUNDS = 50
"""With `raise_delta`, the training loss is compared between spans of this length."""


class Participant:
    def __init__(
        self, run: Run, graph: Topology, name: str, learner: Learner, rule: Rule, record: Callable[[Event], None]
    ) -> None:
        self.name, self.learner, self.rule = name, learner, rule
        self.neighbours = graph.neighbours[name]
        self.say: dict[str, float] = {}
        """A running mean of how much of each neighbour's say the rule has kept."""
        self.tally = dict.fromkeys(self.neighbours, (0, 0, 0))
        """The rounds in which each neighbour was mixed whole, clipped and removed."""
        self.present: set[str] = set()
        """The real neighbours that it trusted in its last mix."""
        self.distrusted: set[str] = set()
        self.unsound: set[str | None] = set()
        """Who has had a non-finite model. None is this participant."""
        self.disagreement: float | None = None
        """In the last round, the distance to the median neighbour as a share of the model's length."""
        self.finite = True
        """Whether its last step was."""
        self.verdicts: Verdicts = {}
        """Those of its last mix."""
        self.unsent: Tensor | None = None
        """With a few bits a value: what the model has kept of its last half-step beyond its replica."""
        self.outer = outer.OuterMomentum(adapts=run.training.outer_momentum is None)
        self.moments = MomentExchange(learner, run.training.share_moments and bool(self.neighbours))
        self._run, self._graph, self._weight, self._record = run, graph, graph.weight, record
        learner.step_scale = graph.step_scale(name)
        self._position = 0
        """The last step that the schedule has been asked about."""
        self._outside = {other: graph.outside(name, other) for other in self.neighbours}
        self._losses: list[float] = []
        self._first_trial = self._last_trial = math.inf

    def step(self, step: Step) -> None:
        self.learner.pace(step.local_steps, step.stretch)
        self.finite = not step.trains or self._descend(step)
        if not step.trains:
            self.learner.rest()
        elif not self.finite:
            self._note_unsound(step.round, None, "its own loss or step is not finite, so it keeps its last good model")
        elif self._run.aggregation.raise_delta:
            self._review_budget(step.round)
        self.moments.offer(step)

    @property
    def liars(self) -> int:
        """How many neighbours the rule allows to be lying."""
        return most_liars([self._weight] * len(self.neighbours), self.rule.delta_max)

    def adopt(self, halves: Sequence[Tensor]) -> None:
        adoption.adopt(self.learner.model, halves)
        self.forget_course()

    def forget_course(self) -> None:
        """The model has been replaced, so its last moves say nothing about the next."""
        self.outer.forget()
        self.unsent = None

    def mix(
        self,
        step: Step,
        decision: Decision,
        halves: Mapping[str, Tensor],
        sent: Tensor | None,
        moments: Mapping[str, bytes],
    ) -> None:
        """Aggregate the neighbours among `halves` and `moments`. `sent` is their replica of this participant."""
        learner, round, resting = self.learner, step.round, not step.trains
        lags, virtual, last = decision.lags, decision.virtual, decision.next is None
        # A host speaks for its agents, so one that has lost its own say gets none through them.
        names = [name for name in self.neighbours if name in halves and virtual.get(name) not in self.distrusted]
        if round >= step.horizon:
            # With no steps left to pull against it, a straggler's last half-step would draw everyone to itself.
            names = [name for name in names if round - lags.get(name, 0) >= step.horizon]
        size = learner.flat.size if learner.flat.buffers else None
        rows = [halves[name][:size] if size else halves[name] for name in names]
        weights = self._graph.weights
        hefts = weights.hefts(self.name, names, {*virtual, *self.distrusted}) if weights else dict.fromkeys(names, 1.0)
        neighbours = [self._neighbour(name, row, decision, hefts[name]) for name, row in zip(names, rows, strict=True)]
        self.verdicts = verdicts = self._mix_parameters(step, decision.next, neighbours, sent)
        if size:
            self._mix_buffers(halves, verdicts, hefts, resting)
        if not resting:
            self._keep_score(round, verdicts, virtual)
            heard = (name for name, kept in verdicts.items() if kept and name not in self.distrusted)
            self.moments.hear((moments[name] for name in heard if name in moments), self.liars)
        if last and (sound := [each.half for each in neighbours if verdicts.get(each.name) is not None]):
            distances = sorted(float(learner.h.dist(row) / learner.h.norm()) for row in sound)
            self.disagreement = distance if math.isfinite(distance := distances[(len(sound) - 1) // 2]) else None

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, values = self.learner.state()
        raised = self.rule.delta_max if self._run.aggregation.raise_delta else 0.0
        outer_tensors, outer_values = self.outer.state()
        tensors, values = tensors | outer_tensors, values | outer_values
        return tensors, values | {"rule": self.rule.memory, "say": self.say, "raised_delta": raised}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.learner.restore(tensors, values)
        self.outer.restore(tensors, values, self.learner.x.device)
        self.rule.memory, self.say = values["rule"], values["say"]
        self.distrusted = {name for name, say in self.say.items() if say < DISTRUSTED}
        if self._run.aggregation.raise_delta:
            self.rule.delta_max = max(self.rule.delta_max, values["raised_delta"])

    def _neighbour(self, name: str, half: Tensor, decision: Decision, heft: float) -> Neighbour:
        lag, scale = max(0, decision.lags.get(name, 0)), self._graph.step_scale(name)
        return Neighbour(name, half, self._weight, name in decision.virtual, self._outside[name], lag, heft, scale)

    def _descend(self, step: Step) -> bool:
        learner = self.learner
        if step.position is None:
            return learner.step(min(step.round, step.planned - 1))
        if step.position >= step.planned:
            return learner.step(self._position)
        self._position = step.position + int((learner.steps - 1) * learner.stretch)
        return learner.step(position=step.position)

    def _mix_parameters(
        self, step: Step, following: Step | None, neighbours: list[Neighbour], sent: Tensor | None
    ) -> Verdicts:
        """The formulas are those at the top of outer.py. With int8 and one local step they come to x = rule(h)."""
        learner, closing, codec = self.learner, step.round >= step.horizon, step.codec or self._run.network.codec
        x, h, final = learner.x, learner.h, closing and following is None
        self.unsent = None
        if sent is not None and self.neighbours and (is_coarse(codec) or final):
            # All sites then mix the same values. In the end they drop the rest, and so leave with one model.
            unsent = h - sent[: len(h)]
            learner.before.sub_(h).add_(sent[: len(h)])
            h.copy_(sent[: len(h)])
            if not final:
                self.unsent = unsent.mul_(QUANTISERS[codec].keeps)
        complete, several = self._graph.complete, step.trains and learner.steps * learner.stretch > 1
        drifted = complete and several and learner.outer_momentum
        settling = complete and step.round > step.horizon
        self.rule.occasion = Occasion(self.outer.carried, drifted, settling, learner.step_scale)
        # Whatever the algorithm, mixing-only rounds are plain applications of the rule.
        verdicts = learner.mix(self.rule, neighbours) if step.trains else Learner.mix(learner, self.rule, neighbours)
        if closing and complete and len(neighbours) < len(self.neighbours):
            # The weight of those who are absent would otherwise stay with the site, and slow the last rounds down.
            torch.lerp(h, x, (1 + len(self.neighbours)) / (1 + len(neighbours)), out=x)
        beta = self._momentum(step, following)
        if beta is None:
            self.outer.forget()
        else:
            z = torch.lerp(h, x, 1 / (1 - min(0.0, self._graph.spectrum[0])))
            self.outer.push(x, z, step.round, beta, complete and learner.steps * learner.stretch >= outer.HEAVY_STEPS)
        if self.unsent is not None:
            x.add_(self.unsent)
        return verdicts

    def _momentum(self, step: Step, following: Step | None) -> float | None:
        """β for the move into the `following` round, or None if there is no momentum to keep."""
        learner, fixed, left = self.learner, self._run.training.outer_momentum, step.horizon - step.round - 1
        if following is None or left <= 0 or not self.neighbours or not (learner.outer_momentum or fixed):
            return None
        now, then = ((each.local_steps or learner.usual_steps) * each.stretch for each in (step, following))
        if then > 2 * now:
            return None  # The first long round leaps, and would otherwise be carried on as if it were a steady pace.
        beta = outer.most_momentum(then, left, step.horizon) if fixed is None else fixed
        return beta * min(1.0, then / now) or None  # A long round's velocity would swamp a short one.

    def _mix_buffers(
        self, halves: Mapping[str, Tensor], verdicts: Verdicts, hefts: Mapping[str, float], resting: bool
    ) -> None:
        learner, heard = self.learner, {name: kept for name, kept in verdicts.items() if kept}
        shares = [self._weight * hefts[name] * kept for name, kept in heard.items()]
        liars = self.liars
        for name, span in learner.flat.buffers.items():
            own = learner.half[span]
            # A buffer that this node's own data never moves is a constant, and nobody else may move it.
            if not resting and not own.equal(learner.model[span]):
                learner.moving.add(name)
            if name in learner.moving:
                learner.model[span] = buffers.mix(own, [halves[each][span] for each in heard], shares, liars)

    def _keep_score(self, round: int, verdicts: Verdicts, virtual: Container[str]) -> None:
        self.present = {name for name in verdicts if name not in virtual and name not in self.distrusted}
        for name, kept in verdicts.items():
            if kept is None:
                self._note_unsound(round, name, "its model is not finite, so it is left out")
            if name in virtual:
                continue
            (whole, clipped, removed), cut, gone = self.tally[name], (kept or 0.0) < CLIPPED, (kept or 0.0) < REMOVED
            self.tally[name] = whole + (not cut), clipped + (cut and not gone), removed + gone
            say = self.say[name] = SAY_DECAY * self.say.get(name, 1.0) + (1 - SAY_DECAY) * (kept or 0.0)
            if say < DISTRUSTED and name not in self.distrusted:
                self.distrusted.add(name)
                self._record(Event(round, "distrusted", name, AT_ODDS.format(say)))
            elif say > TRUSTED and name in self.distrusted:
                self.distrusted.remove(name)
                self._record(Event(round, "trusted", name, f"the rule has lately kept {say:.0%} of its say"))

    def _note_unsound(self, round: int, peer: str | None, reason: str) -> None:
        if peer not in self.unsound:
            self.unsound.add(peer)
            self._record(Event(round, "non-finite", peer, reason))

    def _review_budget(self, round: int) -> None:
        """Yang and Ghaderi's Remark 2: if training stalls early or goes backwards, allow for one more liar."""
        self._losses.append(self.learner.loss)
        if len(self._losses) < TRIAL_ROUNDS:
            return
        loss, raised = sum(self._losses) / TRIAL_ROUNDS, self.rule.delta_max + self._weight
        self._first_trial = loss if math.isinf(self._first_trial) else self._first_trial
        failing = loss > (0.9 if loss > self._first_trial / 2 else 1.5) * self._last_trial
        if failing and raised <= len(self.neighbours) * self._weight / 2 * (1 + SLACK):
            self.rule.delta_max = raised
            reason = f"the loss went from {self._last_trial:.3g} to {loss:.3g}, so delta_max is now {raised:.3g}"
            self._record(Event(round, "budget-raised", None, reason))
        self._losses, self._last_trial = [], loss
