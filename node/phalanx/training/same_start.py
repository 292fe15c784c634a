"""What sites compare of their models before they train together."""

import hashlib

from phalanx.errors import PhalanxError
from phalanx.learning.learner import Learner
from phalanx.protocol import handshake
from phalanx.v1 import peer_pb2 as pb


def describe(initial: Learner) -> pb.Hello:
    flat, digest = initial.flat, hashlib.sha256(initial.model.numpy(force=True).data).digest()
    return pb.Hello(
        layout=initial.layout(), tensors=flat.names(), initial_model=flat.fingerprint(), initial_digest=digest
    )


class SameStart:
    """Refuses, among sites that are built in one process, what their handshakes would."""

    def __init__(self) -> None:
        self._first: tuple[str, pb.Hello] | None = None

    def require(self, name: str, initial: Learner) -> None:
        hello = describe(initial)
        self._first = self._first or (name, hello)
        if reason := handshake.mismatch(self._first[1], hello):
            raise PhalanxError(f"{name} cannot train with {self._first[0]}: {reason}")
