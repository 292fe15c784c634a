"""`phalanx cluster`: start the nodes, follow them, end their faults on time, and write the summary."""

import contextlib
import signal
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from phalanx import aggregation, tasks
from phalanx.errors import PhalanxError
from phalanx.protocol.work import Event
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store.results import Result
from phalanx_cluster import attacks
from phalanx_cluster.pipe_messages import (
    Counted,
    Elapsed,
    Failed,
    GiveUp,
    Heal,
    Metrics,
    Order,
    Overdue,
    Progress,
    Report,
    Struck,
)
from phalanx_cluster.processes import LocalProcesses, Processes
from phalanx_cluster.progress import Display
from phalanx_cluster.record import Record, claim
from phalanx_cluster.schedule import LASTING, Schedule

RUNNING = ("starting", "waiting", "training")
IDLE_SECONDS = 2.0
"""When every running node has waited this long for absent members, the launcher steps in."""
STOP_SECONDS = 30.0


def launch(run: Run, folder: Path, resume: bool, ray: str | None = None) -> int:
    """Run the cluster to its end, and return the exit status."""
    began = time.monotonic()
    torch.set_num_threads(1)
    topology.build(run)
    aggregation.create(run.aggregation.rule, 0.0)
    attacks.find(run)
    if run.attack.lag:
        raise PhalanxError("attack.lag is for `phalanx simulate` alone")
    tasks.preload(run)
    claim(folder, resume, resumable=not ray)
    if ray:
        from phalanx_cluster.on_ray import RayProcesses

    launcher = Launcher(run, RayProcesses(run, folder, ray) if ray else LocalProcesses(run, folder), began)
    launcher.supervise()
    launcher.record.write(folder)
    launcher.display.conclude(folder, ended=not (launcher.failure or launcher.interrupted))
    if launcher.failure:
        print(f"error: {launcher.failure}", file=sys.stderr)
        return 1
    if launcher.interrupted:
        launcher.display.say("Stopped." if ray else f"Stopped. To go on, add: --out {folder} --resume")
        return 128 + launcher.interrupted
    return launcher.record.exit_status()


class Launcher:
    def __init__(self, run: Run, processes: Processes, began: float) -> None:
        self.record = Record(run)
        self.display = Display(self.record)
        self.failure: str | None = None
        self.interrupted = 0
        """The number of the signal that stopped the run, if one did."""
        self._run, self._processes, self._began = run, processes, began
        self._schedule = Schedule(run.faults)
        self._pipes: dict[str, Connection] = {}
        self._rows: dict[str, int | None] = {}
        self._busy_at = began
        self._kill_at: float | None = None

    def supervise(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)
        self.display.say(f"Starting {len(self._run.members)} nodes over mutual TLS.")
        self.display.warn_of_budgets()
        try:
            for name in self._run.members:
                self._start(name)
            with self.display.showing():
                while self._pipes or (self._schedule.pending() and not self._kill_at):
                    names: dict[object, str] = {pipe: name for name, pipe in self._pipes.items()}
                    for pipe in wait(self._pipes.values(), timeout=0.05):
                        self._read(names[pipe])
                    self._steer(time.monotonic())
                    self.display.refresh()
        finally:
            self._processes.close()

    def _start(self, name: str) -> None:
        self._pipes[name] = self._processes.start(name, self._schedule.over())
        self.record.nodes[name].state = "starting"

    def _read(self, name: str) -> None:
        node = self.record.nodes[name]
        try:
            report: Report = self._pipes[name].recv()
        except (EOFError, OSError):
            self._note_exit(name)
            return
        match report:
            case Progress(round, done, seconds_left, started, idle) if node.state in RUNNING:
                node.round, node.state = min(round, self._run.length), "waiting" if idle else "training"
                node.done, self.record.seconds_left = min(done, self._run.length), seconds_left
                if started and self.record.startup_seconds is None:
                    self.record.startup_seconds = time.monotonic() - self._began
            case Counted(rows):
                self._count(name, rows[name])
            case Metrics(values):
                self.record.add_metrics(name, values)
            case Overdue(members):
                self.display.waiting(name, members)
            case Event():
                self.record.add_event(name, report)
                self.display.event(name, report)
            case Result():
                self.record.add_result(name, report)
            case Failed(message):
                self._fail(name, message)
                self._stop()
            case Elapsed(index):
                self._schedule.elapsed.add(index)
            case Struck(index, round):
                self._note_strike(name, index, round)

    def _count(self, name: str, rows: int | None) -> None:
        """Nodes wait for the whole count. One that restarts weighs what it did at first."""
        self._rows.setdefault(name, rows)
        if len(self._rows) == len(self._run.members):
            self._order(Counted(self._rows))

    def _note_exit(self, name: str) -> None:
        self._pipes.pop(name).close()
        if name not in self._rows:
            self._count(name, None)
        node, status = self.record.nodes[name], self._processes.reap(name)
        if node.state == "frozen":
            node.state = "killed"
        elif node.state in RUNNING and self._kill_at:
            node.state = "stopped"
        elif node.state in RUNNING and status is None:
            node.state = "killed"
            self.display.say(f"{name}: its machine is gone")
        elif node.state in RUNNING:
            self._fail(name, f"its process ended unexpectedly, with status {status}")

    def _fail(self, name: str, message: str) -> None:
        self.record.nodes[name].state = "failed"
        self.failure = self.failure or f"{name}: {message}"

    def _note_strike(self, name: str, index: int, round: int) -> None:
        fault, node = self._run.faults[index], self.record.nodes[name]
        if state := {"kill": "killed", "restart": "killed", "freeze": "frozen"}.get(fault.kind):
            node.state, node.round = state, round
        if index not in self._schedule.struck:
            self._schedule.struck[index] = time.monotonic()
            self.record.add_fault(fault, round)
            self.display.fault(fault, f"round {round}: injected fault")

    def _steer(self, now: float) -> None:
        if self.interrupted:
            self._stop()
        if self._kill_at:
            if now >= self._kill_at:
                self._signal_all(signal.SIGKILL)
            return
        states = {self.record.nodes[name].state for name in self._pipes}
        if states - {"waiting", "frozen"}:
            self._busy_at = now
        stuck = now - self._busy_at >= IDLE_SECONDS
        if self._schedule.pending():
            for index in self._schedule.due(now, stuck):
                self._heal(index)
                self._busy_at = now
        elif states == {"frozen"}:
            self._signal_all(signal.SIGKILL)
        elif stuck and (self._schedule.struck or len(self._pipes) < len(self._run.members)):
            self._order(GiveUp())
            self._busy_at = now

    def _heal(self, index: int) -> None:
        fault = self._run.faults[index]
        if fault.kind in LASTING:
            self._order(Heal(index))
        elif fault.kind == "freeze":
            self.record.nodes[fault.targets[0]].state = "training"
            self._processes.signal(fault.targets[0], signal.SIGCONT)
        elif fault.node in self._pipes:
            return  # Its process has not quite died yet.
        else:
            self._start(fault.targets[0])
        self._schedule.healed.add(index)
        self.display.fault(fault, "end of fault")

    def _order(self, order: Order) -> None:
        for pipe in self._pipes.values():
            with contextlib.suppress(OSError):
                pipe.send(order)

    def _interrupt(self, number: int, _: object) -> None:
        if self.interrupted:
            self._kill_at = time.monotonic()  # The second Ctrl-C does not wait for checkpoints.
        self.interrupted = number

    def _stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + STOP_SECONDS
            self._signal_all(signal.SIGTERM)

    def _signal_all(self, number: signal.Signals) -> None:
        for name in self._pipes:
            frozen = self.record.nodes[name].state == "frozen"
            self._processes.signal(name, signal.SIGKILL if frozen else number)
