"""The life of one node's process in a cluster."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from phalanx.daemon import process
from phalanx.daemon.communicator import Communicator
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.node import Node
from phalanx.errors import PhalanxError
from phalanx.learning import batches
from phalanx.learning.task import Task
from phalanx.protocol.core import Core
from phalanx.protocol.work import Event, Step
from phalanx.run.config import Run
from phalanx.run.fields import Phase
from phalanx.training.feeds import Address, Feeds
from phalanx.training.trainer import Trainer
from phalanx.transport.identity import Identity
from phalanx_cluster.attacks.liar import Liar
from phalanx_cluster.faults import Injector
from phalanx_cluster.pipe_messages import Counted, Failed, GiveUp, Heal, Metrics, Order, Overdue, Progress, Report

PROGRESS_SECONDS = 0.2
PR_SET_PDEATHSIG = 1


class Reporter(Hooks):
    """Tells the launcher what the node does, injects its faults, and takes the launcher's orders."""

    def __init__(self, run: Run, name: str, over: set[int], pipe: Connection) -> None:
        self._name, self._pipe = name, pipe
        self._liar = Liar(run) if name not in run.honest else Hooks()
        self._lock = threading.Lock()
        self._injector = Injector(run.faults, name, over, self.report) if run.faults else None
        if self._injector and any(fault.kind == "partition" for fault in run.faults):
            self.gate = self._injector.gate

    def report(self, report: Report) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._pipe.send(report)

    def task(self, task: Task) -> Task:
        return self._liar.task(task)

    def weigh(self, run: Run, task: Task) -> Run:
        self.report(Counted({self._name: batches.rows(task.train)}))
        while not isinstance(order := self._order(), Counted):
            self._heal(order)
        return run.with_counted(order.rows)

    def begin(self, step: Step) -> None:
        self._liar.begin(step)

    def outgoing(self, trainer: Trainer, feeds: Feeds, halves: dict[str, Tensor]) -> dict[Address, Tensor]:
        return self._liar.outgoing(trainer, feeds, halves)

    def attach(self, communicator: Communicator) -> None:
        self._liar.attach(communicator)
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._obey, communicator)
        self._progress(communicator)

    def phase(self, round: int, phase: Phase) -> None:
        if self._injector:
            self._injector.phase(round, phase)

    def event(self, event: Event) -> None:
        self.report(event)

    def metrics(self, values: dict[str, Any]) -> None:
        self.report(Metrics(values))

    def overdue(self, members: list[str]) -> None:
        self.report(Overdue(members))

    def _progress(self, communicator: Communicator) -> None:
        core = communicator.core
        idle = not core.closing.begun and (not core.started or core.barrier.alone_since is not None)
        self.report(Progress(*communicator.progress[:3], core.started, idle))
        asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._progress, communicator)

    def _obey(self, communicator: Communicator) -> None:
        if isinstance(order := self._order(), GiveUp):
            communicator.tell(Core.lose_patience)
        self._heal(order)

    def _heal(self, order: Order) -> None:
        if isinstance(order, Heal) and self._injector:
            self._injector.heal(order.fault)

    def _order(self) -> Order:
        try:
            order: Order = self._pipe.recv()
        except (EOFError, OSError):
            os._exit(1)  # The launcher is dead.
        return order


def die_with(launcher: int) -> None:
    """A node that is frozen, or still loading, cannot notice that its pipe has closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)


def main(run: Run, identity: Identity, folder: Path, over: set[int], pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group, and it is the launcher's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logging.getLogger("phalanx").setLevel(logging.ERROR)
    reporter = Reporter(run, identity.name, over, pipe)
    address = next(peer.address for peer in run.peers if peer.name == identity.name)
    try:
        reporter.report(process.serve(lambda: Node(run, identity, folder, reporter), address))
    except PhalanxError as error:
        reporter.report(Failed(str(error)))
    except Exception:
        reporter.report(Failed(traceback.format_exc().rstrip()))


if __name__ == "__main__":  # Under Ray, which cannot fork: the arguments are the pipe and the parent's id.
    die_with(int(sys.argv[2]))
    process.tune_allocator()
    torch.set_num_threads(1)
    actor = Connection(int(sys.argv[1]))
    config, own_identity, own_folder, faults_over = actor.recv()
    main(config, own_identity, own_folder, faults_over, actor)
