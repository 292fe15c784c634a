"""What a node does with each message from a member. Any of it may raise Violation."""

from collections.abc import Callable
from dataclasses import replace

from phalanx.protocol import pace, wire
from phalanx.protocol.barrier import Barrier
from phalanx.protocol.cadence import Cadence
from phalanx.protocol.closing import Closing
from phalanx.protocol.connections import Connection, Connections
from phalanx.protocol.membership import Sign
from phalanx.protocol.messages import Control, Frame, Ping, Pong, Proposal, Resync, Slice, Status, Taken, Want, Will
from phalanx.protocol.work import Inherit, Work


class Listener:
    """`clock` is the time for which the node has been running, and `now` the caller's own."""

    def __init__(
        self,
        barrier: Barrier,
        links: Connections,
        cadence: Cadence | None,
        closing: Closing,
        work: Callable[[], Work],
        patience: float,
    ) -> None:
        self._barrier, self._links, self._cadence, self._closing, self._work = barrier, links, cadence, closing, work
        self._patience = patience
        self._wills_read: set[str] = set()

    def on_piece(self, member: str, link: Connection, length: int, frame: Frame | None, clock: float) -> None:
        peer, began = self._barrier.membership[member], clock if link.frame_began is None else link.frame_began
        peer.received, peer.transfer = peer.received + length, min(clock - began, self._patience)
        link.frame_began = None if frame else began
        if frame:
            if peer.status.waiting:
                peer.status = replace(peer.status, waiting=False)
            self._note_round(member, link, frame.round, clock)
            self._barrier.on_frame(member, frame, clock)

    def on_control(self, member: str, link: Connection, message: Control, clock: float, now: float) -> bool:
        """Returns whether the message brought a model nearer."""
        peer = self._barrier.membership[member]
        match message:
            case Taken(sender, sequence) if (lane := link.outbox.lanes.get(sender)) and lane.acknowledge(sequence):
                self._links.request(clock)
                return True
            case Status():
                peer.status = message
                self._note_round(member, link, message.round, clock)
            case Proposal() if self._cadence:
                self._cadence.hear(member, message)
            case Ping(number):
                self._links.send(member, Pong(number))
            case Pong(number) if seconds := link.outbox.gauge.note_pong(number, now):
                peer.round_trip = min(seconds, peer.round_trip or pace.MAX_ROUND_TRIP)
            case Resync(sender) if lane := link.outbox.lanes.get(sender):
                lane.resync_wanted = True
                self._links.request(clock)
            case Will(text):
                link.frame_began = None
                if member not in self._wills_read:
                    self._wills_read.add(member)
                    self._work().orders.append(Inherit(member, text))
            case list():
                for signed in message:
                    self._closing.board.hear(member, signed)
            case Want():
                self._closing.handover.on_want(member, message)
            case Slice():
                link.frame_began, peer.received = None, peer.received + len(message.data)
                self._closing.handover.on_slice(member, message)
                return len(message.data) == wire.SLICE_BYTES
        return False

    def _note_round(self, member: str, link: Connection, round: int, clock: float) -> None:
        if round > link.round:
            link.round = round
            self._barrier.membership.observe(member, Sign.ADVANCED, "it has moved on", clock, self._barrier.round)
