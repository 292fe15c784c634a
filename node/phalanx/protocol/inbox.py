"""One sender's frames, between their arrival and the round that uses them."""

from collections import deque

from phalanx.errors import Violation
from phalanx.protocol.messages import Frame

MIN_FRAMES = 3
MAX_FRAMES = 64
MAX_BYTES = 32 << 20


class Inbox:
    """A bounded queue of frames that each build on the one before.

    It holds MIN_FRAMES whatever their size, and more up to MAX_FRAMES and MAX_BYTES. Changes that do not
    fit are discarded, and once there is room again the sender is asked for a full frame.
    """

    def __init__(self) -> None:
        self.frames: deque[Frame] = deque()
        self.newest = -1
        """The round of the last frame to arrive, kept or not."""
        self._sequence: int | None = None
        """What the next change must build on. None while only a full frame will do."""
        self._discarded = 0
        self._asked = False

    def restart(self) -> None:
        """A new link has opened. It begins with a full frame."""
        self.frames.clear()
        self.newest, self._sequence, self._discarded, self._asked = -1, None, 0, False

    def put(self, frame: Frame) -> None:
        """Raises Violation for a change that repeats or skips one."""
        if frame.base and self._sequence not in (None, frame.base):
            raise Violation(f"frame {frame.sequence} builds on {frame.base}, but {self._sequence} came last")
        self.newest = frame.round
        if not frame.base:
            if self._full():
                self.frames.clear()
            self._discarded, self._asked = 0, False
        elif self._sequence is None or self._full():
            self._sequence, self._discarded = None, self._discarded + 1
            return
        self._sequence = frame.sequence
        self.frames.append(frame)

    def take(self, round: int) -> list[Frame]:
        """The frames to apply before mixing `round`.

        A sender in lockstep may be one round ahead, and that frame stays for the next round.
        Any other sender gives its newest.
        """
        frames = list(self.frames)
        self.frames.clear()
        if len(frames) > 1 and frames[-1].round == round + 1 and frames[-2].round == round:
            self.frames.append(frames.pop())
        last_full = max((index for index, frame in enumerate(frames) if not frame.base), default=0)
        return frames[last_full:]

    def wants_full_frame(self) -> bool:
        """True once when changes were discarded and there is room again, and again if that goes unanswered."""
        if self._discarded < (MAX_FRAMES if self._asked else 1) or self._full():
            return False
        self._discarded, self._asked = 0, True
        return True

    def _full(self) -> bool:
        count = len(self.frames)
        if count < MIN_FRAMES:
            return False
        return count >= MAX_FRAMES or sum(len(chunk) for frame in self.frames for chunk in frame.chunks) >= MAX_BYTES
