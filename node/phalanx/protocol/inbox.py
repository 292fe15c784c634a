"""One sender's frames, between their arrival and the round that uses them."""

from phalanx.errors import Violation
from phalanx.protocol.messages import Frame


class Inbox:
    """A queue of at most `window` frames that each build on the one before. It begins with a full frame."""

    def __init__(self, window: int) -> None:
        self.frames: list[Frame] = []
        self.newest = -1
        """The round of the last frame to arrive."""
        self.until = 0
        """What that frame said of the run's length."""
        self.applied = -1
        """The round of the last frame to be taken."""
        self._window = window
        self._sequence: int | None = None
        self._taken = self._unacknowledged = 0

    def put(self, frame: Frame) -> None:
        """Raises Violation for a change that repeats or skips one, or that there is no room for."""
        if frame.base and self._sequence is None:
            return  # It was sent before this node asked for a full frame.
        if frame.base not in (0, self._sequence):
            raise Violation(f"frame {frame.sequence} builds on {frame.base}, but {self._sequence} came last")
        if len(self.frames) >= self._window:
            # A Resync opens a new window, which begins with a full frame and makes the old one needless.
            self.frames = _from_last_full(self.frames) if frame.base else []
            if len(self.frames) >= self._window:
                raise Violation(f"it sent more than {self._window} frames that were not yet used")
        self.newest, self.until, self._sequence = frame.round, frame.until, frame.sequence
        self.frames.append(frame)

    def take(self, round: int) -> list[Frame]:
        """The frames to apply before mixing `round`.

        A sender in lockstep may be one round ahead, and that frame stays for the next round.
        Any other sender gives its newest.
        """
        frames, self.frames = self.frames, []
        before = frames[-2].round if len(frames) > 1 else self.applied
        if frames and frames[-1].round == round + 1 and before == round:
            self.frames.append(frames.pop())
        if frames:
            self.applied, self._taken = frames[-1].round, frames[-1].sequence
            self._unacknowledged += len(frames)
        return frames if len(frames) < 2 else _from_last_full(frames)

    def crowded(self) -> bool:
        """Whether taking the frames would earn their sender an acknowledgement."""
        return 2 * (len(self.frames) + self._unacknowledged) >= self._window

    def acknowledge(self) -> int | None:
        """The last sequence that was taken, once for every half of a window."""
        if 2 * self._unacknowledged < self._window:
            return None
        self._unacknowledged = 0
        return self._taken


def _from_last_full(frames: list[Frame]) -> list[Frame]:
    return frames[max((index for index, frame in enumerate(frames) if not frame.base), default=0) :]
