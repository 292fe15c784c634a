"""What the run file's [[faults]] mean in the simulator, where time passes in rounds alone."""

from phalanx.errors import PhalanxError
from phalanx.run.config import Fault, Run


class FaultPlan:
    def __init__(self, run: Run) -> None:
        if any(fault.seconds for fault in run.faults):
            raise PhalanxError("the simulator has no clock, so give each fault's duration in `rounds`")
        self._faults = run.faults
        self._patience = run.network.lost_after_rounds

    def current(self, round: int) -> list[Fault]:
        return [fault for fault in self._faults if fault.round <= round < _end(fault)]

    def down(self, name: str, round: int) -> bool:
        return any(fault.node == name and fault.kind != "slow" for fault in self.current(round))

    def idle(self, name: str, round: int) -> bool:
        """Whether a slow node is still busy with an earlier round, so that its last half-step stands."""
        slow = (fault for fault in self.current(round) if fault.node == name and fault.kind == "slow")
        return any((round - fault.round) % fault.factor >= 1 for fault in slow)

    def hidden(self, observer: str, peer: str, round: int) -> bool:
        return any(_separates(fault, observer, peer) for fault in self.current(round))

    def lost(self, observer: str, peer: str, round: int) -> bool:
        faults = (fault for fault in self.current(round) if round >= fault.round + self._patience)
        return peer != observer and any(_separates(fault, observer, peer) for fault in faults)


def _end(fault: Fault) -> float:
    return fault.round + (fault.rounds or (1 if fault.kind == "restart" else float("inf")))


def _separates(fault: Fault, observer: str, peer: str) -> bool:
    if fault.kind == "partition":
        return (observer in fault.nodes) != (peer in fault.nodes)
    return fault.kind != "slow" and fault.node == peer
