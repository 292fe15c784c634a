"""What is waiting to be written to one link, and in what pieces."""

import math
from collections import deque
from collections.abc import Iterator

from phalanx.protocol import wire
from phalanx.protocol.lane import Lane
from phalanx.protocol.messages import Control, Goodbye, Ping, Resync, Slice, Taken, Will
from phalanx.protocol.statements import Signed

MIN_PIECE = 8 << 10
PIECE_SECONDS = 0.2
"""A piece is what the link has been seen to carry in this time, so that even a slow one is never silent for long."""
PING_SECONDS, FAST_PING_SECONDS, IDLE_PING_SECONDS = 0.1, 2.0, 10.0
"""Between pings: on a link that is new or cuts messages up, on one that carries them whole, and with no long ones."""
NEW_PINGS = 4


class Gauge:
    """Measures a link with pings. A pong proves that all that was sent before its ping has arrived."""

    def __init__(self) -> None:
        self.piece = MIN_PIECE
        self._number, self._pinged, self._answered = 0, -math.inf, True
        self._bytes, self._since, self._cut = 0, 0.0, False
        self._covered = 0, 0.0
        """The bytes between the last two pings, and when the first of them was sent."""

    def note_sent(self, length: int, cut: bool, now: float) -> None:
        self._cut |= cut
        if not self._bytes:
            self._since = now
        self._bytes += length

    def ping(self, now: float) -> Ping | None:
        eager = self._cut or self._number < NEW_PINGS
        interval = PING_SECONDS if eager else FAST_PING_SECONDS if self._bytes else IDLE_PING_SECONDS
        if not self._answered or now - self._pinged < interval:
            return None
        self._cut = False
        self._number, self._pinged, self._answered = self._number + 1, now, False
        self._covered, self._bytes = (self._bytes, self._since), 0
        return Ping(self._number)

    def note_pong(self, number: int, now: float) -> float | None:
        """Returns the round trip."""
        if self._answered or number != self._number:
            return None
        self._answered, (length, since) = True, self._covered
        if length:
            self.piece = max(MIN_PIECE, int(length * PIECE_SECONDS / max(PIECE_SECONDS, now - since)))
        return now - self._pinged


class Outbox:
    """The link's writer pulls from it, so a member that never reads holds one message of each kind and the lanes."""

    def __init__(self) -> None:
        self.lanes: dict[str, Lane] = {}
        """By sender. Agents come before their host, so that whoever has its frame for a round has theirs too."""
        self.gauge = Gauge()
        self.last_write = -math.inf
        self._control: dict[object, Control] = {}
        self._goodbye: Goodbye | None = None
        self._long: deque[bytes] = deque()
        """The messages of the frame, will or slice that is being written."""
        self._offset = 0
        self._statements: deque[Signed] = deque()
        self._model: Iterator[bytes] = iter(())

    def send(self, message: Control | Signed) -> None:
        """Queue `message`, in place of any unsent one that it outdates."""
        if isinstance(message, Will):
            self._long.append(wire.pack(message))
        elif isinstance(message, Signed):
            self._statements.append(message)
        elif isinstance(message, Slice):
            self._model = wire.pack_slices(message)
        elif isinstance(message, Goodbye):
            self._goodbye = message
            if message in (Goodbye.STOPPING, Goodbye.LEAVING):  # Such a node does not wait for a slow link.
                self._model = iter(())
                self._long.clear()
                self.lanes.clear()
        else:
            self._control[message if isinstance(message, Resync | Taken) else type(message)] = message

    def pull(self, now: float) -> bytes | None:
        if self._control:
            data = wire.pack(self._control.pop(next(iter(self._control))))
        elif self._statements:
            data = wire.pack(self._some_statements())
        elif self._long or self._begin_frame() or self._begin_slice():
            data = self._piece(now)
        elif self._goodbye:
            data, self._goodbye = wire.pack(self._goodbye), None
        else:
            return None
        self.last_write = now
        return data

    def _some_statements(self) -> list[Signed]:
        batch, length = list[Signed](), 0
        while self._statements and length < MIN_PIECE and len(batch) < wire.MOST_STATEMENTS:
            batch.append(self._statements.popleft())
            length += len(batch[-1].text)
        return batch

    def _begin_slice(self) -> bool:
        if message := next(self._model, None):
            self._long.append(message)
        return message is not None

    def _begin_frame(self) -> bool:
        """Take from the longest queue, so that no sender starves on a slow link."""
        chosen = None
        for lane in self.lanes.values():
            if len(lane.queue) > (len(chosen.queue) if chosen else 0):
                chosen = lane
        if chosen:
            self._long.extend(chosen.pop().messages)
        return chosen is not None

    def _piece(self, now: float) -> bytes:
        message, start, end = self._long[0], self._offset, self._offset + self.gauge.piece
        if len(message) > MIN_PIECE:
            self.gauge.note_sent(min(end, len(message)) - start, end < len(message), now)
        if end < len(message):
            self._offset = end
            return wire.pack_part(message[start:end], last=False)
        self._long.popleft()
        self._offset = 0
        return wire.pack_part(message[start:], last=True) if start else message
