"""When injected faults end. They strike inside the nodes, but only the launcher can revive or thaw one."""

from collections.abc import Sequence

from phalanx.run.config import Fault

LASTING = ("partition", "slow")
"""Faults that a node's new process takes up again."""


class Schedule:
    """Faults go by their position in the run file."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        self.struck: dict[int, float] = {}
        self.elapsed: set[int] = set()
        self.healed: set[int] = set()
        self._faults = faults

    def over(self) -> set[int]:
        """The faults that must not strike a process that starts now."""
        return self.healed | {index for index in self.struck if self._faults[index].kind not in LASTING}

    def pending(self) -> list[int]:
        """The faults that have struck, and are still to end."""
        return [
            index
            for index, fault in enumerate(self._faults)
            if index in self.struck.keys() - self.healed and (fault.rounds or fault.seconds or fault.kind == "restart")
        ]

    def due(self, now: float, stuck: bool) -> list[int]:
        """The faults to end now. A duration in rounds also ends when no node can run another round."""
        return [index for index in self.pending() if self._is_due(index, now, stuck)]

    def _is_due(self, index: int, now: float, stuck: bool) -> bool:
        fault = self._faults[index]
        if fault.rounds:
            return stuck or index in self.elapsed
        return now - self.struck[index] >= (fault.seconds or 0.0)
