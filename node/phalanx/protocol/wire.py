"""Between the protocol's values and the bytes of peer.proto. The form of all that a peer sends is checked here."""

from collections.abc import Iterator
from dataclasses import asdict

from google.protobuf.message import DecodeError

from phalanx.errors import Violation
from phalanx.protocol.messages import (
    WHOLE,
    ChunkSizes,
    Control,
    Frame,
    Goodbye,
    Ping,
    Pong,
    Proposal,
    Resync,
    Slice,
    Status,
    Taken,
    Want,
    Will,
)
from phalanx.protocol.statements import Signed
from phalanx.run.limits import MAX_MOMENT_BYTES
from phalanx.v1 import peer_pb2 as pb

MAX_MESSAGE_BYTES = (1 << 20) + (16 << 10) + MAX_MOMENT_BYTES
"""Room for the largest chunk, its header and a second moment."""
MOST_STATEMENTS, SLICE_BYTES = 16, 1 << 20


def pack_frame(frame: Frame) -> list[bytes]:
    messages = []
    for index, payload in enumerate(frame.chunks):
        envelope = pb.Envelope()
        chunk = envelope.chunk  # Filled in place: the constructor would copy the payload twice.
        chunk.sender, chunk.round, chunk.sequence, chunk.base, chunk.until = frame[:5]
        chunk.index, chunk.payload, chunk.codec = index, payload, frame.codec
        if frame.moments and not index:
            chunk.moments = frame.moments
        messages.append(envelope.SerializeToString())
    return messages


def pack_slices(whole: Slice) -> Iterator[bytes]:
    for start in range(0, len(whole.data) or 1, SLICE_BYTES):
        end = start + SLICE_BYTES
        yield pack(Slice(whole.model, whole.data[start:end], end >= len(whole.data)))


def pack_part(data: bytes, last: bool) -> bytes:
    envelope = pb.Envelope()
    envelope.part.data, envelope.part.last = data, last
    return envelope.SerializeToString()


def pack(message: Control | pb.Hello) -> bytes:
    match message:
        case Taken(sender, sequence):
            envelope = pb.Envelope(taken=pb.Taken(sender=sender, sequence=sequence))
        case pb.Hello():
            envelope = pb.Envelope(hello=message)
        case Status():
            envelope = pb.Envelope(status=pb.Status(**asdict(message)))
        case Proposal():
            envelope = pb.Envelope(proposal=pb.Proposal(**message._asdict()))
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
        case Want(model, frozen):
            envelope = pb.Envelope(want=pb.Want(model=model, frozen=frozen))
        case Slice(model, data, last):
            envelope = pb.Envelope(slice=pb.Slice(model=model, data=data, last=last))
        case list():
            signed = [pb.Statements.Signed(**each._asdict()) for each in message]
            envelope = pb.Envelope(statements=pb.Statements(signed=signed))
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
    """Reads one link. It holds at most one unfinished message and frame, and only chunks of the expected size."""

    def __init__(self, sizes: ChunkSizes) -> None:
        self._sizes = sizes
        self._parts = bytearray()
        self._frame: Frame | None = None

    def read(self, data: bytes) -> Frame | Control | None:
        """The message that `data` completes, if any. Raises Violation."""
        envelope = _parse(data)
        if (kind := envelope.WhichOneof("body")) == "part":
            self._parts += envelope.part.data
            if len(self._parts) > MAX_MESSAGE_BYTES:
                raise Violation("the parts of one message were too long")
            if not envelope.part.last:
                return None
            envelope, self._parts = _parse(bytes(self._parts)), bytearray()
            kind = envelope.WhichOneof("body")
        match kind:
            case "chunk":
                return self._add(envelope.chunk)
            case "taken":
                return Taken(envelope.taken.sender, envelope.taken.sequence)
            case "status":
                status = envelope.status
                return Status(status.round, status.started, status.linked_hops, status.waiting, status.diverged)
            case "goodbye" if envelope.goodbye.reason in (reason.value for reason in Goodbye):
                return Goodbye(envelope.goodbye.reason)
            case "proposal":
                return Proposal(*(getattr(envelope.proposal, name) for name in Proposal._fields))
            case "resync":
                return Resync(envelope.resync.sender)
            case "ping":
                return Ping(envelope.ping)
            case "pong":
                return Pong(envelope.pong)
            case "will":
                return Will(envelope.will)
            case "statements" if len(envelope.statements.signed) <= MOST_STATEMENTS:
                return [Signed(each.text, each.signature) for each in envelope.statements.signed]
            case "want":
                return Want(envelope.want.model[:64], envelope.want.frozen[:64])
            case "slice":
                return Slice(envelope.slice.model, envelope.slice.data, envelope.slice.last)
        raise Violation(f"it sent an unexpected message ({kind or 'empty'})")

    def _add(self, chunk: pb.Chunk) -> Frame | None:
        header = (chunk.sender, chunk.round, chunk.sequence, chunk.base, chunk.until)
        frame = self._frame or Frame(*header, [], chunk.codec, chunk.moments)
        if frame[:5] != header or frame.codec != chunk.codec:
            raise Violation(f"frame {frame.sequence} was cut short")
        if chunk.index != len(frame.chunks):
            raise Violation(f"a chunk of frame {chunk.sequence} came out of order")
        if frame.sequence == 0 or frame.base not in (0, 0 if frame.codec == WHOLE else frame.sequence - 1):
            raise Violation(f"frame {frame.sequence} cannot build on {frame.base}")
        if (sizes := self._sizes.codecs.get(frame.codec)) is None:
            raise Violation(f"frame {frame.sequence} has the unknown codec {frame.codec[:16]!r}")
        if len(frame.moments) not in (0, self._sizes.moments):
            raise Violation(f"a second moment had {len(frame.moments)} bytes, not {self._sizes.moments}")
        payload = chunk.payload
        if len(payload) != sizes[chunk.index]:
            raise Violation(f"a chunk had {len(payload)} bytes, not {sizes[chunk.index]}")
        frame.chunks.append(payload)
        self._frame = frame if len(frame.chunks) < len(sizes) else None
        return None if self._frame else frame
