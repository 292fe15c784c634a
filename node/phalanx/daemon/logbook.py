"""The worker's account of a run: how far it has come, how fast, and how well."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from phalanx.daemon.hooks import Hooks
from phalanx.daemon.progress import Progress
from phalanx.learning.evaluation import PROGRESS_ROWS, Score
from phalanx.protocol.statements import Gap
from phalanx.protocol.work import Event, Step
from phalanx.run.config import Run
from phalanx.store import results, scores
from phalanx.store.attendance import Attendance
from phalanx.store.results import Result
from phalanx.store.telemetry import Journal, Timing
from phalanx.training.trainer import Trainer


class Logbook:
    def __init__(self, run: Run, name: str, folder: Path | None, hooks: Hooks, own_loop: bool) -> None:
        self.timing, self.score = Timing(), Score()
        self.length = None if own_loop else run.length
        """The rounds, or steps if the run file gives those, that this site has of its own. A loop's come at its end."""
        self.round = self.position = self._horizon = 0
        self.started = False
        self.budget_spent_at: int | None = None
        self._run, self._hooks, self._counts_steps = run, hooks, bool(run.steps) and not own_loop
        self._journal = Journal(folder, name, run.telemetry.tensorboard)
        self._choices: list[dict[str, Any]] = []
        self._evaluated = self._first = 0
        self._began = self._mixed = 0.0
        self._name, self._attendance = name, Attendance(name)
        self._final: Score | None = None

    @property
    def trained(self) -> int:
        """The rounds so far, without those that only mix."""
        return min(self.round, self._horizon)

    @property
    def done(self) -> int:
        """How far the node is, in the unit of `length`."""
        return self.position if self._counts_steps else self.trained

    @property
    def extent(self) -> tuple[int, int | None]:
        """The site's own rounds so far, and its steps if the run file gives those."""
        if self._counts_steps:
            return self.trained, self.position
        return min(self.trained, self.length or self.trained), None

    def record(self, event: Event) -> None:
        """Any thread may call it."""
        self._attendance.note(event, self.position if self._counts_steps else event.round)
        self._journal.event(event)
        self._hooks.event(event)

    def resume(self, round: int, position: int) -> None:
        self.round, self._horizon, self.position = round, round, position * self._counts_steps
        self._evaluated = self._first = self.done

    def begin(self) -> None:
        self.started, self._began = True, time.perf_counter()
        self.timing.resume(self._began)

    def follow(self, step: Step) -> None:
        self.round, self._horizon, self.position = step.round, step.horizon, step.position or 0
        if step.choice:
            self._choices.append(step.choice.model_dump())

    def finish(self) -> None:
        self.round = min(self.round + 1, self._horizon)
        self.position = self._run.length * self._counts_steps

    def end_round(self, step: Step) -> None:
        """Call it once the next round has been followed."""
        self._mixed = time.perf_counter()
        self.timing.lap("mix", self._mixed)
        if step.round < step.horizon:
            self.timing.end_round(self.round - step.round)

    def note_agreed(self) -> None:
        self._mixed = time.perf_counter() if self.started else 0.0

    def gaps(self, trainer: Trainer) -> list[Gap]:
        tally = trainer.node.tally
        for name in tally if any(map(any, tally.values())) else ():
            if not any(tally[name]):  # A run can be over before one that never came is even suspected.
                self._attendance.begin(name, "missing", self._first)
        if trainer.guard.astray:
            self._attendance.begin(self._name, "diverged", max(0, self.done - 1))
        return self._attendance.gaps(self.done)

    def final_score(self, trainer: Trainer) -> Score:
        self._final = self._final or self._evaluate(trainer, math.inf)
        return self._final

    def evaluate_if_due(self, trainer: Trainer) -> None:
        if self.length and self.round < self._horizon and results.evaluation_due(self._run, self._evaluated, self.done):
            self._evaluate(trainer, PROGRESS_ROWS)
            self.timing.resume(time.perf_counter())

    def progress(self, trainer: Trainer) -> Progress:
        return Progress(
            self.trained,
            self.done,
            self._seconds_left(),
            self.score,
            self.timing.rounds_per_second,
            dict(self.timing.phases),
            dict(trainer.node.say),
            dict(trainer.node.tally),
            frozenset(trainer.node.distrusted),
            frozenset(trainer.agents.running),
        )

    def result(self, trainer: Trainer, state: results.State, epsilon: float | None, bytes_sent: int) -> Result:
        round, steps = self.extent
        result = Result(state, round, epsilon=epsilon, steps=steps, site=self._name, members=self._run.members)
        if state == "stopped":
            return result
        return replace(
            result,
            score=self.final_score(trainer),
            classes=scores.class_names(trainer.learner.task),
            alone=None if trainer.learner.own_loop else results.alone(self._run, self._name),
            disagreement=trainer.node.disagreement,
            rounds_per_second=self.timing.rounds_per_second,
            longest_round_seconds=self.timing.longest,
            bytes_sent=bytes_sent,
            budget_spent_at=self.budget_spent_at,
            seconds=self._mixed - self._began if self._mixed else None,
            cadence=self._choices,
        )

    def _evaluate(self, trainer: Trainer, rows: float) -> Score:
        self.score, values = results.measure(trainer.node, self.trained, rows)
        values |= {"seconds": dict(self.timing.phases), "seconds_left": self._seconds_left()}
        if self._counts_steps:
            values["step"] = self.position
        self._evaluated = self.done
        self._journal.metrics(values)
        self._hooks.metrics(values)
        return self.score

    def _seconds_left(self) -> float | None:
        """Unknown until a round of the chosen cadence has been timed, and where the caller's loop decides."""
        if not self.length or (self._counts_steps and not (self._choices and self.round > self._choices[0]["round"])):
            return None
        return (self._horizon - self.trained) * self.timing.recent or None
