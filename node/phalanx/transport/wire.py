"""Between the protocol's values and the bytes of peer.proto. All that a peer sends is checked here."""

from dataclasses import asdict, dataclass

from google.protobuf.message import DecodeError

from phalanx.errors import Violation
from phalanx.protocol.messages import Frame, Goodbye, Status
from phalanx.transport import codec
from phalanx.v1 import peer_pb2 as pb

MAX_MESSAGE_BYTES = codec.MAX_CHUNK_BYTES + 1024


@dataclass(frozen=True)
class Resync:
    sender: str


@dataclass(frozen=True)
class Ping:
    number: int


@dataclass(frozen=True)
class Pong:
    number: int


@dataclass(frozen=True)
class Will:
    text: bytes


Control = Status | Goodbye | Resync | Ping | Pong | Will
News = Frame | Status | Goodbye | Will | None
"""What a link hands on. None is a mere sign of life."""


def pack_frame(frame: Frame) -> list[bytes]:
    messages = []
    for index, payload in enumerate(frame.chunks):
        envelope = pb.Envelope()
        chunk = envelope.chunk  # Filled in place: the constructor would copy the payload twice.
        chunk.sender, chunk.round, chunk.sequence, chunk.base = frame[:4]
        chunk.index, chunk.payload = index, payload
        messages.append(envelope.SerializeToString())
    return messages


def pack(message: Control | pb.Hello) -> bytes:
    match message:
        case pb.Hello():
            envelope = pb.Envelope(hello=message)
        case Status():
            envelope = pb.Envelope(status=pb.Status(**asdict(message)))
        case Goodbye():
            envelope = pb.Envelope(goodbye=pb.Goodbye(reason=pb.Goodbye.Reason.ValueType(message.value)))
        case Resync(sender):
            envelope = pb.Envelope(resync=pb.Resync(sender=sender))
        case Ping(number):
            envelope = pb.Envelope(ping=number)
        case Pong(number):
            envelope = pb.Envelope(pong=number)
        case Will(text):
            envelope = pb.Envelope(will=text)
    return envelope.SerializeToString()


def unpack_hello(data: bytes) -> pb.Hello:
    envelope = _parse(data)
    if not envelope.HasField("hello"):
        raise Violation("its first message was not a hello")
    return envelope.hello


def _parse(data: bytes) -> pb.Envelope:
    try:
        return pb.Envelope.FromString(data)
    except DecodeError:
        raise Violation("it sent bytes that are not a message") from None


class Reader:
    """Reads one link. It holds at most one unfinished frame, and only chunks of the expected size."""

    def __init__(self, size: int) -> None:
        self._sizes = {full: codec.chunk_sizes(size, full) for full in (False, True)}
        self._frame: Frame | None = None

    def read(self, data: bytes) -> Frame | Control | None:
        """The message that `data` completes, if any. Raises Violation."""
        envelope = _parse(data)
        kind = envelope.WhichOneof("body")
        if kind == "chunk":
            return self._add(envelope.chunk)
        if self._frame:
            raise Violation(f"frame {self._frame.sequence} was cut short")
        match kind:
            case "status":
                status = envelope.status
                return Status(status.round, status.started, status.reach, status.waiting)
            case "goodbye" if envelope.goodbye.reason in (reason.value for reason in Goodbye):
                return Goodbye(envelope.goodbye.reason)
            case "resync":
                return Resync(envelope.resync.sender)
            case "ping":
                return Ping(envelope.ping)
            case "pong":
                return Pong(envelope.pong)
            case "will":
                return Will(envelope.will)
        raise Violation(f"it sent an unexpected message ({kind or 'empty'})")

    def _add(self, chunk: pb.Chunk) -> Frame | None:
        header = (chunk.sender, chunk.round, chunk.sequence, chunk.base)
        frame = self._frame or Frame(*header, [])
        if frame[:4] != header or chunk.index != len(frame.chunks):
            raise Violation(f"a chunk of frame {chunk.sequence} came out of order")
        if frame.sequence == 0 or frame.base not in (0, frame.sequence - 1):
            raise Violation(f"frame {frame.sequence} cannot build on {frame.base}")
        sizes, payload = self._sizes[not frame.base], chunk.payload
        if len(payload) != sizes[chunk.index]:
            raise Violation(f"a chunk had {len(payload)} bytes, not {sizes[chunk.index]}")
        frame.chunks.append(payload)
        self._frame = frame if len(frame.chunks) < len(sizes) else None
        return None if self._frame else frame
