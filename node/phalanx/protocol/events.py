"""Keeping the record of events within bounds, whatever a member does."""

from collections import Counter

from phalanx.protocol.work import Event

IN_FULL = 128


class EventFilter:
    """Passes the first events of each kind about each peer, and after that one whenever their number has doubled."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str | None]] = Counter()

    def admit(self, event: Event) -> Event | None:
        self._counts[event.kind, event.peer] += 1
        count = self._counts[event.kind, event.peer]
        if count < IN_FULL:
            return event
        if count.bit_count() > 1:
            return None
        reason = f"{event.reason} ({count} times now; the next to be recorded is number {2 * count})"
        return Event(event.round, event.kind, event.peer, reason)
