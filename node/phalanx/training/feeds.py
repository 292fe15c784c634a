"""Between half-steps and frames: the encoders of the senders that live here, and the replicas of those heard."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from phalanx.protocol import wire
from phalanx.protocol.messages import WHOLE, ChunkSizes, Frame
from phalanx.protocol.work import Encode, Fork, Parcel, Step
from phalanx.training.codec import Encoder, Layout, Replica

Address = tuple[str, str | None]
"""A sender, and the one member that it addresses if it is not for all."""


@dataclass
class Feed:
    """One sender's frames. They are encoded once for all links but those that lag, which each have a fork."""

    encoder: Encoder
    forks: dict[str, Encoder] = field(default_factory=dict)


class Feeds:
    def __init__(self, initial: Tensor, layout: Layout, moments: int = 0) -> None:
        """`initial` is the model before any step or checkpoint, and `moments` the bytes of a second moment."""
        self._layout, self._device = layout, initial.device
        self._initial = initial.to("cpu", copy=True)
        self.sizes = ChunkSizes({codec: layout.chunk_sizes(codec) for codec in layout.codecs}, moments)
        self.replicas: dict[str, Replica] = {}
        self.moments: dict[str, bytes] = {}
        """The last second moment that each sender has sent."""
        self._feeds: dict[Address, Feed] = {}
        self._step, self._codec = Step(0, False, 0), WHOLE
        self._moments: Mapping[str, bytes] = {}

    def encode(
        self, halves: Mapping[Address, Tensor], step: Step, codec: str, moments: Mapping[str, bytes] | None = None
    ) -> list[Parcel]:
        """`moments` are those that are due, by sender."""
        self._step, self._codec, self._moments = step, codec, moments or {}
        if self._feeds.keys() != halves.keys():
            start = None if step.round else self._initial
            self._feeds = {
                address: self._feeds.get(address) or Feed(Encoder(self._layout, self._device, start))
                for address in halves
            }
        return [self._next(address, self._feeds[address].encoder, half) for address, half in halves.items()]

    def encode_for(self, order: Encode) -> Parcel | None:
        """None if the sender was an agent that has retired since."""
        if (address := self._address(order)) not in self._feeds:
            return None
        feed = self._feeds[address]
        if not order.whole:
            return self._next(address, feed.forks[order.member], feed.encoder.replica.vector)
        feed.forks.pop(order.member, None)
        # It is of the replica, not of the true model, so that later changes apply to it.
        return self._pack(address, feed.encoder.sequence, feed.encoder.replica.dump(), WHOLE)

    def fork(self, order: Fork) -> None:
        feed = self._feeds[self._address(order)]
        feed.forks[order.member] = feed.encoder.fork()

    def release(self, member: str) -> None:
        for feed in self._feeds.values():
            feed.forks.pop(member, None)

    def apply(self, frames: list[Frame]) -> None:
        """Empties `frames` as it goes, because each can be as large as the model."""
        while frames:
            frame = frames.pop(0)
            if frame.sender not in self.replicas:
                self.replicas[frame.sender] = Replica(self._layout, self._device)
            replica = self.replicas[frame.sender]
            if not frame.base and frame.codec != WHOLE:
                replica.vector.copy_(self._initial)
            replica.apply(frame.chunks, frame.codec, frame.sequence)
            if frame.moments:
                self.moments[frame.sender] = frame.moments

    def halves(self, senders: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.replicas[name].vector for name in senders}

    def sent(self) -> dict[str, Tensor]:
        """The replicas that the neighbours have of the senders that live here."""
        return {sender: feed.encoder.replica.vector for (sender, only), feed in self._feeds.items() if not only}

    def _address(self, order: Encode | Fork) -> Address:
        return order.sender, order.member if (order.sender, order.member) in self._feeds else None

    def _next(self, address: Address, encoder: Encoder, half: Tensor) -> Parcel:
        chunks, codec = encoder.encode(half, self._codec)
        return self._pack(address, encoder.sequence, chunks, codec)

    def _pack(self, address: Address, sequence: int, chunks: list[bytes], codec: str) -> Parcel:
        (sender, only), step, base = address, self._step, 0 if codec == WHOLE else sequence - 1
        frame = Frame(sender, step.round, sequence, base, step.horizon, chunks, codec, self._moments.get(sender, b""))
        return Parcel(sender, sequence, not base, wire.pack_frame(frame), only, not base and codec != WHOLE)
