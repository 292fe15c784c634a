"""Injecting [[faults]]. A fault strikes from inside its node, so it hits the named round at any speed."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

from phalanx.protocol.work import ENDLESS
from phalanx.run.config import Fault
from phalanx.run.fields import Phase
from phalanx_cluster.pipe_messages import Elapsed, Report, Struck

SIGNALS = {"kill": signal.SIGKILL, "restart": signal.SIGKILL, "freeze": signal.SIGSTOP}
PACE_ROUNDS = 20


def touches(fault: Fault, name: str) -> bool:
    """Whether the fault is injected in this node. A partition is injected on both of its sides."""
    return fault.kind == "partition" or fault.node == name


class Injector:
    """One node's share of the faults. `over` numbers those that an earlier process of this node has dealt with."""

    def __init__(self, faults: Sequence[Fault], name: str, over: set[int], report: Callable[[Report], None]) -> None:
        self._faults, self._name, self._report = faults, name, report
        self._ahead = {index for index, fault in enumerate(faults) if touches(fault, name)} - over
        self._ends = {index: fault.round + fault.rounds for index, fault in enumerate(faults) if fault.rounds}
        self._active: set[int] = set()
        self._healed = asyncio.Event()
        self._round_seconds: deque[float] = deque(maxlen=PACE_ROUNDS)
        self._round = 0
        self._round_began: float | None = None

    def phase(self, round: int, phase: Phase) -> None:
        self._round = round if round < ENDLESS else self._round
        for index, end in list(self._ends.items()):
            if round >= end and phase == "step":
                del self._ends[index]
                self._report(Elapsed(index))
        for index in sorted(self._ahead):
            fault = self._faults[index]
            if round >= fault.round and phase == fault.phase:
                self._active.add(index)
                self._ahead.discard(index)
                self._report(Struck(index, self._round))
                if fault.kind in SIGNALS:
                    os.kill(os.getpid(), SIGNALS[fault.kind])
        if phase == "step":
            self._dawdle()

    def heal(self, index: int) -> None:
        self._ahead.discard(index)
        self._active.discard(index)
        self._healed.set()

    async def gate(self, member: str) -> None:
        """A partition is silent, and what was sent during it arrives afterwards, as on a real network."""
        while any((member in fault.nodes) != (self._name in fault.nodes) for fault in self._current("partition")):
            self._healed.clear()
            await self._healed.wait()

    def _current(self, kind: str) -> list[Fault]:
        return [self._faults[index] for index in list(self._active) if self._faults[index].kind == kind]

    def _dawdle(self) -> None:
        """A slow node's round takes `factor` times as long as its rounds did before."""
        factor = max((fault.factor for fault in self._current("slow")), default=1.0)
        if self._round_began and (factor == 1 or len(self._round_seconds) < 3):
            self._round_seconds.append(time.monotonic() - self._round_began)
        if factor > 1 and len(self._round_seconds) >= 3:
            time.sleep((factor - 1) * median(self._round_seconds))
        self._round_began = time.monotonic()
