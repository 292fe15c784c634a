"""Showing a cluster's progress: a live table on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from phalanx.protocol.work import Event
from phalanx.run.config import Fault
from phalanx.store import scores, wording
from phalanx.store.telemetry import describe, duration
from phalanx_cluster import attacks
from phalanx_cluster.record import Record

REDRAW_SECONDS = 0.2
COLOURS = {"finished": "green", "killed": "red", "failed": "red", "frozen": "cyan", "waiting": "yellow"}


class Display:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        # No refresh thread: the launcher forks, and a fork must not catch another thread holding a lock.
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._tenths, self._drawn = 0, 0.0
        self._said: set[tuple[str | None, str]] = set()

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        with self._live:
            yield
            self._live.update(self._table(), refresh=True)

    def say(self, line: str) -> None:
        self._console.print(line)

    def warn_of_budgets(self) -> None:
        if over := attacks.over_budget(self._record.run):
            self.say(f"Attackers weigh more than delta_max around {', '.join(over)}.")

    def fault(self, fault: Fault, news: str) -> None:
        """A fault began or ended, so what the others then observe of its nodes is worth saying again."""
        self._said = {said for said in self._said if said[0] not in fault.targets}
        self.say(f"{news}: {fault.kind} {', '.join(fault.targets)}")

    def event(self, node: str, event: Event) -> None:
        """Every neighbour observes the same thing, and one line is enough."""
        if (
            node in self._record.run.honest
            and (said := (event.peer or (event.reason if event.kind == "cadence" else node), event.kind))
            not in self._said
        ):
            self._said.add(said)
            self.say(f"{node}: {describe(event)}")

    def waiting(self, node: str, members: list[str]) -> None:
        if unsaid := [member for member in members if (member, "awaited") not in self._said]:
            self._said.update((member, "awaited") for member in unsaid)
            self.say(f"{node}: waiting for {', '.join(unsaid)}")

    def refresh(self) -> None:
        if self._live.is_started:
            if time.monotonic() - self._drawn >= REDRAW_SECONDS:
                self._drawn = time.monotonic()
                self._live.update(self._table(), refresh=True)
            return
        training = [node for node in self._record.nodes.values() if node.state == "training"]
        round, rounds = min((node.done for node in training), default=0), self._record.run.length
        if self._tenths < 10 * round // rounds < 10:
            self._tenths = 10 * round // rounds
            known = [node.accuracy for node in training if node.accuracy is not None]
            accuracy = f", mean accuracy {fmean(known):.1%}" if known else ""
            left = f"; {self._left()}" if self._left() else ""
            self.say(f"{self._record.run.unit} {round} of {rounds}: {len(training)} nodes training{accuracy}{left}")

    def conclude(self, folder: Path, ended: bool = True) -> None:
        """A run that has not `ended`, because it was stopped or a node raised an error, gets no verdict."""
        summary, nodes = self._record.summary(), self._record.nodes.values()
        parts = [f"{sum(node.state == 'finished' for node in nodes)} of {len(nodes)} nodes finished"]
        if accuracy := summary["accuracy"]:
            parts.append(f"mean test accuracy {accuracy['mean']:.1%} (lowest {accuracy['min']:.1%})")
        if spent := [node.result.epsilon for node in nodes if node.result and node.result.epsilon]:
            parts.append(f"ε at most {max(spent):.3g}")
        if summary["seconds"]:
            parts.append(f"{summary['rounds']} rounds in {summary['seconds']:.3g} s")
        if not summary["steps"] and (pace := summary["rounds_per_second"]):
            parts.append(f"{pace:.4g} rounds per second")
        self.say(f"{', '.join(parts)}.\nResults are in {folder}")
        if not ended:
            return
        sites, holders = self._record.site_scores(), self._record.holders()
        names = next((each.classes for each in holders.values()), [])
        for line in wording.score_lines(sites, scores.pool(sites.values()), names):
            self.say(line)
        for name, each in holders.items():
            if each.alone and (gain := scores.gain(sites[name], scores.of(each.alone))):
                self.say(f"{name}: {gain}")
        self.say(wording.last_line(*self._record.judge(), summary["model"]))

    def _left(self) -> str | None:
        return f"{duration(self._record.seconds_left)} left" if self._record.seconds_left else None

    def _table(self) -> Table:
        table = Table("node", "state", "", self._record.run.unit, "accuracy", box=None, caption=self._left())
        rounds = self._record.run.length
        for name, node in self._record.nodes.items():
            table.add_row(
                name,
                Text(node.state, COLOURS.get(node.state, "")),
                ProgressBar(rounds, node.done, width=30),
                f"{node.done}/{rounds}",
                "" if node.accuracy is None else f"{node.accuracy:.1%}",
            )
        return table
