"""One sender's frames on one link: which the link gets, and what happens when it lags."""

import math
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto

from phalanx.protocol.work import Encode, Fork, Parcel

RESYNC_SECONDS = 1.0
"""However often a member asks, it gets a full frame no more often than this."""


class Mode(Enum):
    NEW = auto()
    """The other end has no replica."""
    SHARED = auto()
    """It has the replica that all punctual links have, and gets the frames that are encoded once for them."""
    FORKED = auto()
    """It has a replica of its own. Whenever there is room, one change takes that to the latest half-step."""


class Lane:
    """At most `window` frames are unacknowledged, so a link that lags skips rounds and never gets more bytes."""

    def __init__(self, member: str, sender: str, window: int, tickets: Iterator[int], same_initial: bool) -> None:
        """`same_initial` says whether the two ends' initial models agree bit for bit."""
        self.mode = Mode.NEW
        self.queue: deque[Parcel] = deque()
        self.resync_wanted = False
        self._member, self._sender, self._window, self._tickets = member, sender, window, tickets
        self._in_flight: deque[int] = deque()
        self._behind, self._same_initial = True, same_initial
        self._ticket: int | None = None
        self._resynced = -math.inf

    def publish(self, parcel: Parcel) -> Fork | None:
        """The sender has a new shared frame."""
        full = parcel.full and (self._same_initial or not parcel.from_initial)
        if self.mode is Mode.FORKED or (self.mode is Mode.NEW and (self._ticket is not None or not full)):
            self._behind = True
            return None
        self._enqueue(parcel)
        if self._has_room():
            return None
        self.mode = Mode.FORKED
        return Fork(self._member, self._sender)

    def request(self, now: float) -> Encode | None:
        """The frame to have encoded for this lane alone, if it needs one and has room for it."""
        if self.resync_wanted and now - self._resynced >= RESYNC_SECONDS and self._ticket is None:
            self.mode, self._behind, self.resync_wanted, self._resynced = Mode.NEW, True, False, now
            self.queue.clear()
            self._in_flight.clear()
        if not self._behind or self._ticket is not None or not self._has_room():
            return None
        self._ticket = next(self._tickets)
        return Encode(self._member, self._sender, self.mode is Mode.NEW, self._ticket)

    def supply(self, ticket: int, parcel: Parcel) -> None:
        """The worker answers in order, so `parcel` is as new as any frame that was published before it."""
        if ticket == self._ticket:
            self._ticket = None
            self._enqueue(parcel)

    def pop(self) -> Parcel:
        parcel = self.queue.popleft()
        self._in_flight.append(parcel.sequence)
        return parcel

    def acknowledge(self, sequence: int) -> bool:
        """Returns whether that was news."""
        before = len(self._in_flight)
        while self._in_flight and self._in_flight[0] <= sequence:
            self._in_flight.popleft()
        return len(self._in_flight) < before

    def _enqueue(self, parcel: Parcel) -> None:
        self.queue.append(parcel)
        self._behind = False
        if self.mode is Mode.NEW:
            self.mode = Mode.SHARED

    def _has_room(self) -> bool:
        return len(self.queue) + len(self._in_flight) < self._window
