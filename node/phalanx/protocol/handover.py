"""Whole models on their way between two sites in the closing. Sites that already agree need none."""

from collections import Counter
from collections.abc import Callable

from phalanx.errors import Violation
from phalanx.protocol.connections import Connections
from phalanx.protocol.messages import Slice, Want
from phalanx.protocol.work import Lend, Order

MOST_LOANS = 24
"""A member gets at most this many models, which is more than there are ballots."""


class Handover:
    """A site asks for one model at a time, and takes bytes only from the member that it asked."""

    def __init__(self, links: Connections, most_bytes: int, order: Callable[[Order], None]) -> None:
        self.file: tuple[str, bytes] | None = None
        """The hash and the bytes of the model file that this site has signed or taken."""
        self.received = bytearray()
        self.complete = False
        self.most_bytes = most_bytes
        self._links, self._order = links, order
        self._asked: tuple[str, str] | None = None
        self._loans = Counter[str]()

    def ask(self, member: str, want: Want) -> None:
        self._asked, self.received, self.complete = (member, want.model), bytearray(), False
        self._links.send(member, want)

    def take(self) -> bytes:
        """What has come, if that is all. Whatever still comes is ignored."""
        data = bytes(self.received) if self.complete else b""
        self._asked, self.received = None, bytearray()
        return data

    def on_slice(self, member: str, piece: Slice) -> None:
        if self._asked == (member, piece.model) and not self.complete:
            if len(self.received) + len(piece.data) > self.most_bytes:
                raise Violation("it sent a model that is too large")
            self.received += piece.data
            self.complete = piece.last

    def on_want(self, member: str, want: Want) -> None:
        self._loans[member] += 1
        if self._loans[member] > MOST_LOANS:
            self.lend(member, want.model, b"")
        elif self.file and self.file[0] == want.model:
            self.lend(member, *self.file)
        else:
            self._order(Lend(member, want))

    def lend(self, member: str, model: str, data: bytes) -> None:
        """Empty `data` says that this site does not have the model."""
        self._links.send(member, Slice(model, data, last=True))
