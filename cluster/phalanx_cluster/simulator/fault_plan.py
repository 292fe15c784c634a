"""What the run file's [[faults]] mean in the simulator, where time passes in rounds alone."""

import math

from phalanx.errors import PhalanxError
from phalanx.run.config import Fault, Run


class FaultPlan:
    """Its answers are about the round that was last given to `advance`."""

    def __init__(self, run: Run) -> None:
        if any(fault.seconds for fault in run.faults):
            raise PhalanxError("the simulator has no clock, so give each fault's duration in `rounds`")
        # A slow node that is waited for costs only time.
        waits = run.network.wait == "all" and run.training.algorithm != "adpsgd"
        self._faults = [fault for fault in run.faults if not (waits and fault.kind == "slow")]
        self._lost_after = run.network.lost_after_rounds
        self._round = 0
        self.current: list[Fault] = []

    def advance(self, round: int) -> None:
        self._round, self.current = round, [fault for fault in self._faults if fault.round <= round < _end(fault)]

    def down(self, name: str) -> bool:
        return any(fault.node == name and fault.kind != "slow" for fault in self.current)

    def idle(self, name: str) -> bool:
        """Whether a slow node is still busy with an earlier round, so that its last half-step stands."""
        slow = (fault for fault in self.current if fault.node == name and fault.kind == "slow")
        return any((self._round - fault.round) % fault.factor >= 1 for fault in slow)

    def hidden(self, observer: str, peer: str) -> bool:
        return any(_separates(fault, observer, peer) for fault in self.current)

    def lost(self, observer: str, peer: str) -> bool:
        faults = (fault for fault in self.current if self._round >= fault.round + self._lost_after)
        return peer != observer and any(_separates(fault, observer, peer) for fault in faults)

    def gone_for_good(self, observer: str, peer: str) -> bool:
        lasting = (fault for fault in self.current if math.isinf(_end(fault)))
        return self.lost(observer, peer) and any(_separates(fault, observer, peer) for fault in lasting)


def _end(fault: Fault) -> float:
    return fault.round + (fault.rounds or (1 if fault.kind == "restart" else math.inf))


def _separates(fault: Fault, observer: str, peer: str) -> bool:
    if fault.kind == "partition":
        return (observer in fault.nodes) != (peer in fault.nodes)
    return fault.kind != "slow" and fault.node == peer
