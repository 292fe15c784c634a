"""Whose data did not count, and when, as one node has seen it."""

from phalanx.protocol.statements import MOST_GAPS, Gap, GapKind
from phalanx.protocol.work import Event

BEGINS: dict[str, GapKind] = {
    "suspected": "missing",
    "lost": "missing",
    "agent-started": "filled-in",
    "distrusted": "left-out",
    "left": "withdrew",
    "diverged": "diverged",
    "budget-spent": "rested",
}
ENDS: dict[str, tuple[GapKind, ...]] = {
    "returned": ("missing", "withdrew"),
    "agent-retired": ("filled-in",),
    "trusted": ("left-out",),
    "recovered": ("diverged",),
}


class Attendance:
    def __init__(self, name: str) -> None:
        self._name = name
        self._open: dict[tuple[str, GapKind], int] = {}
        self._closed: list[Gap] = []

    def note(self, event: Event, position: int) -> None:
        """`position` is where the run is, in the unit of its length."""
        site = event.peer or self._name
        if event.kind in BEGINS or (event.kind == "overtime" and "only mixes" in event.reason):
            self.begin(site, BEGINS.get(event.kind, "rested"), position)
        for kind in ENDS.get(event.kind, ()):
            if (since := self._open.pop((site, kind), position)) < position:
                self._closed = [*self._closed[-MOST_GAPS:], Gap(site=site, kind=kind, since=since, until=position)]

    def begin(self, site: str, kind: GapKind, position: int) -> None:
        self._open.setdefault((site, kind), position)

    def gaps(self, end: int) -> list[Gap]:
        """Those that lasted to the `end` of training come first. What happened after it cost no data."""
        lasting = [Gap(site=site, kind=kind, since=since) for (site, kind), since in dict(self._open).items()]
        lasting += [gap.model_copy(update={"until": None}) for gap in self._closed if (gap.until or 0) >= end]
        earlier = [gap for gap in reversed(self._closed) if (gap.until or 0) < end]
        return [gap for gap in (*lasting, *earlier) if gap.since < end][:MOST_GAPS]
