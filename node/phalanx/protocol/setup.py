"""What the protocol must know of one node, besides the run file."""

from collections.abc import Collection
from dataclasses import dataclass

from phalanx.protocol.messages import ChunkSizes
from phalanx.protocol.statements import Signer
from phalanx.v1 import peer_pb2 as pb


@dataclass(frozen=True)
class Setup:
    name: str
    hello: pb.Hello
    sizes: ChunkSizes
    signer: Signer
    resume_at: int | None = None
    synchronous: bool = True
    departed: Collection[str] = ()
    unfit: frozenset[str] = frozenset()
    will: bytes | None = None
    size: int = 0
    """The number of values in the model."""
    position: int = 0
    """The steps that it had taken at `resume_at`."""
    file_bytes: int = 1 << 20
    """The most that a member's model file can take."""
