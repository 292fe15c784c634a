"""Between half-steps and frames: the encoders of the senders that live here, and the replicas of those heard."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from phalanx.protocol import wire
from phalanx.protocol.messages import ChunkSizes, Frame
from phalanx.protocol.work import Encode, Fork, Parcel, Step
from phalanx.training.codec import Encoder, Replica, chunk_sizes

Address = tuple[str, str | None]
"""A sender, and the one member that it addresses if it is not for all."""


@dataclass
class Feed:
    """One sender's frames. They are encoded once for all links but those that lag, which each have a fork."""

    encoder: Encoder
    sequence: int = 0
    forks: dict[str, "Feed"] = field(default_factory=dict)


class Feeds:
    def __init__(self, model: Tensor, exact: bool) -> None:
        self._size, self._device, self._exact = len(model), model.device, exact
        full = chunk_sizes(self._size, full=True)
        self.sizes = ChunkSizes(chunk_sizes(self._size, full=False), full)
        self.replicas: dict[str, Replica] = {}
        self._feeds: dict[Address, Feed] = {}
        self._step = Step(0, False, 0)

    def encode(self, halves: Mapping[Address, Tensor], step: Step) -> list[Parcel]:
        self._step = step
        if self._feeds.keys() != halves.keys():
            self._feeds = {
                address: self._feeds.get(address) or Feed(Encoder(self._size, self._exact, self._device))
                for address in halves
            }
        return [self._next(address, self._feeds[address], half) for address, half in halves.items()]

    def encode_for(self, order: Encode) -> Parcel | None:
        """None if the sender was an agent that has retired since."""
        if (address := self._address(order)) not in self._feeds:
            return None
        feed = self._feeds[address]
        if not order.whole:
            return self._next(address, feed.forks[order.member], feed.encoder.replica.vector)
        feed.forks.pop(order.member, None)
        # It is of the replica, not of the true model, so that later changes apply to it.
        return self._pack(address, feed.sequence, feed.encoder.replica.dump(), full=True)

    def fork(self, order: Fork) -> None:
        feed = self._feeds[self._address(order)]
        feed.forks[order.member] = replace(feed, encoder=feed.encoder.fork(), forks={})

    def release(self, member: str) -> None:
        for feed in self._feeds.values():
            feed.forks.pop(member, None)

    def apply(self, frames: list[Frame]) -> None:
        """Empties `frames` as it goes, because each can be as large as the model."""
        while frames:
            frame = frames.pop(0)
            if frame.sender not in self.replicas:
                self.replicas[frame.sender] = Replica(self._size, self._device)
            self.replicas[frame.sender].apply(frame.chunks, full=not frame.base)

    def halves(self, senders: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.replicas[name].vector for name in senders}

    def _address(self, order: Encode | Fork) -> Address:
        return order.sender, order.member if (order.sender, order.member) in self._feeds else None

    def _next(self, address: Address, feed: Feed, half: Tensor) -> Parcel:
        feed.sequence += 1
        return self._pack(address, feed.sequence, *feed.encoder.encode(half))

    def _pack(self, address: Address, sequence: int, chunks: list[bytes], full: bool) -> Parcel:
        frame = Frame(address[0], self._step.round, sequence, 0 if full else sequence - 1, self._step.horizon, chunks)
        return Parcel(address[0], sequence, full, wire.pack_frame(frame), address[1])
