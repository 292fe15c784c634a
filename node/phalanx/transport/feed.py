"""One logical sender's outgoing frames, encoded once for all links."""

import threading
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.protocol.messages import Frame
from phalanx.transport import wire
from phalanx.transport.codec import Encoder


class Packed(NamedTuple):
    """A frame as the messages that carry it."""

    sequence: int
    full: bool
    messages: list[bytes]


class Feed:
    """Keeps the last two frames, which is all that a link in lockstep can be missing.

    Links pull from it and have no queue of their own: one that lags gets a snapshot when it drains.
    `encode` and `snapshot` are for worker threads, and the rest is for the event loop.
    """

    def __init__(
        self, sender: str, size: int, exact: bool, device: torch.device | None = None, only: str | None = None
    ) -> None:
        self.sender = sender
        self.only = only
        """The one member that gets these frames, for attacks that tell each link something else."""
        self._encoder = Encoder(size, exact, device)
        self._lock = threading.Lock()
        self._round = self._sequence = 0
        self._recent: deque[Packed] = deque(maxlen=2)
        self._snapshot: Packed | None = None

    def encode(self, half: Tensor, round: int) -> Packed:
        with self._lock:
            chunks, full = self._encoder.encode(half)
            self._round, self._sequence, self._snapshot = round, self._sequence + 1, None
            return self._pack(chunks, full)

    def snapshot(self) -> Packed:
        """A full frame of the replica, not of the true model, so that later changes apply to it."""
        with self._lock:
            self._snapshot = self._snapshot or self._pack(self._encoder.replica.dump(), full=True)
            return self._snapshot

    def publish(self, frame: Packed) -> None:
        self._recent.append(frame)

    def after(self, sequence: int) -> list[Packed] | None:
        """The frames for a link that was last sent `sequence` (0 for nothing), or None if it needs a snapshot."""
        frames = [frame for frame in self._recent if frame.sequence > sequence]
        if frames and not frames[0].full and frames[0].sequence != sequence + 1:
            return None
        return frames

    def _pack(self, chunks: list[bytes], full: bool) -> Packed:
        frame = Frame(self.sender, self._round, self._sequence, 0 if full else self._sequence - 1, chunks)
        return Packed(self._sequence, full, wire.pack_frame(frame))
