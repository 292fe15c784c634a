"""The protocol's side of the open links: what each has been sent, and what it is sending."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count

from phalanx.protocol import wire
from phalanx.protocol.lane import Lane, Mode
from phalanx.protocol.messages import ChunkSizes, Control, Status
from phalanx.protocol.outbox import Outbox
from phalanx.protocol.statements import Signed
from phalanx.protocol.work import Encode, Parcel, Release, Work

CONTROL_PER_SECOND = 200
"""Messages that bring no frame nearer are read no faster than this, after a burst of as many."""


@dataclass
class Connection:
    reader: wire.Reader
    same_initial: bool
    """Whether the member's initial model is this node's, bit for bit."""
    outbox: Outbox = field(default_factory=Outbox)
    round: int = -1
    """The latest round that the member has said it is in."""
    frame_began: float | None = None
    allowance_at: float = 0.0

    def pause(self, now: float) -> float:
        """The seconds to wait after a control message, before reading on."""
        self.allowance_at = max(self.allowance_at, now - 1) + 1 / CONTROL_PER_SECOND
        return max(0.0, self.allowance_at - now)


class Connections:
    """`work` gives the batch that is being gathered."""

    def __init__(self, sizes: ChunkSizes, work: Callable[[], Work]) -> None:
        self.open: dict[str, Connection] = {}
        self.feeds: list[tuple[str, str | None]] = []
        """The senders that live here, each with the one member that it addresses, if it is not for all."""
        self._sizes, self._work, self._tickets = sizes, work, count()

    def add(self, member: str, same_initial: bool) -> None:
        self.remove(member)
        self.open[member] = Connection(wire.Reader(self._sizes), same_initial)

    def remove(self, member: str) -> None:
        if (old := self.open.pop(member, None)) and any(each.mode is Mode.FORKED for each in old.outbox.lanes.values()):
            self._work().orders.append(Release(member))

    def send(self, member: str, message: Control | Signed) -> None:
        if connection := self.open.get(member):
            connection.outbox.send(message)
            self._work().flush.add(member)

    def broadcast(self, message: Control) -> None:
        for member in self.open:
            self.send(member, message)

    def route(self, audience: Callable[[str], Collection[str]]) -> None:
        """Give each link one lane for each sender that it is to carry."""
        audiences = [(sender, {only} if only else audience(sender)) for sender, only in self.feeds]
        for member, connection in self.open.items():
            lanes = connection.outbox.lanes
            connection.outbox.lanes = {
                sender: lanes.get(sender)
                or Lane(member, sender, self._sizes.window, self._tickets, connection.same_initial)
                for sender, members in audiences
                if member in members
            }

    def publish(self, parcels: list[Parcel]) -> None:
        work = self._work()
        for member, connection in self.open.items():
            for parcel in parcels:
                lane = connection.outbox.lanes.get(parcel.sender)
                if lane and parcel.only in (None, member) and (fork := lane.publish(parcel)):
                    work.orders.append(fork)
        work.flush.update(self.open)

    def request(self, now: float) -> None:
        """Order the frames that single links need."""
        for connection in self.open.values():
            for lane in connection.outbox.lanes.values():
                if order := lane.request(now):
                    self._work().orders.append(order)

    def supply(self, order: Encode, parcel: Parcel) -> None:
        if lane := self.lane(order.member, order.sender):
            lane.supply(order.ticket, parcel)
            self._work().flush.add(order.member)

    def round(self, member: str) -> int:
        return self.open[member].round if member in self.open else -1

    def lane(self, member: str, sender: str) -> Lane | None:
        return self.open[member].outbox.lanes.get(sender) if member in self.open else None

    def keep_alive(self, status: Status, heartbeat: float, now: float) -> None:
        for member, connection in self.open.items():
            if now - connection.outbox.last_write >= heartbeat:
                self.send(member, status)
            if ping := connection.outbox.gauge.ping(now):
                self.send(member, ping)
