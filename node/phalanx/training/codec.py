"""The change codec. Both ends keep a replica and add the same quantised change, so error never accumulates.

All arithmetic on the way into a replica is exact but for that one addition, so replicas stay identical bit for bit.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from phalanx.learning.flat import FlatModel
from phalanx.protocol.messages import FINE, WHOLE
from phalanx.training.low_rank import Matrix
from phalanx.training.quantisers import QUANTISERS
from phalanx.training.quantisers.quantiser import BLOCK, Quantiser

CODECS = (*QUANTISERS, WHOLE)
LOW_RANK, FEWEST, BESIDE_LOW_RANK = "low-rank", "int1", "int2"
"""A low-rank frame takes the place of one in the second codec. What is in no large matrix goes in the third."""
MOST_MISSED = 1 - 2 / math.pi
"""The share of a change's squared length that one bit a value leaves unsent. A low-rank frame must do as well."""
TILE_BLOCKS = 1024
"""Blocks worked on at once, so that every pass after the first finds them in cache."""
CHANGE_BLOCKS = 1 << 12
FULL_CHUNK = 1 << 18


def is_coarse(codec: str) -> bool:
    """Whether a replica stays so far from its half-step that the sender must reckon with the difference."""
    return codec not in (FINE, WHOLE)


class Layout(NamedTuple):
    """A vector of `size` values, of which the first `trainable` are parameters and the rest buffers."""

    size: int
    trainable: int
    matrices: tuple[Matrix, ...] = ()
    """The parameters that a low-rank frame sends as factors."""

    @classmethod
    def of(cls, flat: FlatModel) -> Self:
        starts = accumulate((view.numel() for view in flat.views), initial=0)
        found = (
            Matrix(start, len(view), view[0].numel())
            for start, view in zip(starts, flat.views, strict=False)
            if view.ndim > 1 and view.numel()
        )
        layout = cls(len(flat.vector), flat.size, tuple(each for each in found if each.rank))
        gains = sum(layout.chunk_sizes(LOW_RANK)) < 0.7 * sum(layout.chunk_sizes(FEWEST))
        return layout if gains else layout._replace(matrices=())

    @property
    def codecs(self) -> tuple[str, ...]:
        return (*CODECS, LOW_RANK) if self.matrices else CODECS

    def factored(self, codec: str) -> tuple[Matrix, ...]:
        """The matrices that the first chunks of a frame hold."""
        return self.matrices if codec == LOW_RANK else ()

    def spans(self, codec: str) -> list[tuple[slice, Quantiser]]:
        """The blocks of each further chunk of a change.

        Buffers move on another scale than parameters, and a rotation would smear one over the other. So whatever
        follows the last whole block of parameters always has eight bits.
        """
        blocks = math.ceil(self.size / BLOCK)
        coarse = self.trainable // BLOCK if is_coarse(codec) else 0
        runs, first, name = [], 0, BESIDE_LOW_RANK if codec == LOW_RANK else codec
        for matrix in self.factored(codec):
            runs.append((first, math.ceil(matrix.start / BLOCK), name))
            first = matrix.stop // BLOCK
        return [
            (slice(start, min(end, start + CHANGE_BLOCKS)), QUANTISERS[name])
            for first, end, name in (*runs, (first, coarse, name), (coarse, blocks, FINE))
            for start in range(first, end, CHANGE_BLOCKS)
        ]

    def chunk_sizes(self, codec: str) -> list[int]:
        """The length in bytes of each chunk of a frame."""
        if codec == WHOLE:
            return [4 * min(FULL_CHUNK, self.size - start) for start in range(0, self.size, FULL_CHUNK)]
        blocks = [(BLOCK * each.bits // 8 + 2) * (span.stop - span.start) for span, each in self.spans(codec)]
        return [matrix.length for matrix in self.factored(codec)] + blocks


class _Tile:
    """Views, made once, of some blocks of a replica, of their bytes, and of scratch space."""

    def __init__(self, blocks: Tensor, values: slice, codes: Tensor, scales: Tensor, scratch: Tensor) -> None:
        self._blocks, self._codes, self._scales, self._change = blocks, codes, scales, scratch[: len(blocks)]
        self._values, size = values, values.stop - values.start
        self._vector, self._flat_change = blocks.view(-1)[:size], self._change.view(-1)[:size]
        self._padding = self._change.view(-1)[size:] if size < blocks.numel() else None
        self._target = self._piece = self._vector

    def apply(self, quantiser: Quantiser, sequence: int) -> None:
        quantiser.read(self._change, self._codes, sequence)
        self._blocks.addcmul_(self._change, self._scales)

    def follow(self, target: Tensor, quantiser: Quantiser, sequence: int) -> None:
        if target is not self._target:
            self._target, self._piece = target, target[self._values]
        torch.sub(self._piece, self._vector, out=self._flat_change)
        if self._padding is not None:
            self._padding.zero_()
        quantiser.write(self._change, self._codes, self._scales, sequence)
        self._blocks.addcmul_(self._change, self._scales)


class _Chunk:
    """The tiles of one `span` of a replica's blocks, and the buffer that their bytes pass through."""

    def __init__(
        self, blocks: Tensor, size: int, span: slice, quantiser: Quantiser, buffer: Tensor, scratch: Tensor
    ) -> None:
        count, width = span.stop - span.start, BLOCK * quantiser.bits // 8
        self.quantiser, self.buffer = quantiser, buffer[: count * (width + 2)]
        self.host = self.buffer.cpu()
        """The same memory, unless the replica is on an accelerator."""
        self.bytes = self.host.numpy().data
        codes = self.buffer[: count * width].view(torch.int8).view(count, width)
        scales = self.buffer[count * width :].view(torch.bfloat16).view(count, 1)
        self.host_scales = self.host[count * width :].view(torch.bfloat16)
        self.tiles, start = [], span.start * BLOCK
        for part, *coded in zip(*(each.split(TILE_BLOCKS) for each in (blocks[span], codes, scales)), strict=True):
            self.tiles.append(_Tile(part, slice(start, min(size, start + part.numel())), coded[0], coded[1], scratch))
            start += part.numel()


class Replica:
    """What one sender has sent so far, as `vector` of shape (d,). Chunks must have the lengths of `chunk_sizes`."""

    def __init__(self, layout: Layout, device: torch.device | None = None) -> None:
        self.layout = layout
        self._blocks = torch.zeros(math.ceil(layout.size / BLOCK), BLOCK, device=device)
        self.vector = self._blocks.view(-1)[: layout.size]
        self._buffer = self._blocks.new_empty(layout.chunk_sizes(FINE)[0], dtype=torch.uint8)
        self._scratch = self._blocks.new_empty(min(TILE_BLOCKS, len(self._blocks)), BLOCK)
        self._chunks: dict[str, list[_Chunk]] = {}

    def apply(self, chunks: Sequence[bytes], codec: str, sequence: int) -> None:
        if codec == WHOLE:
            for part, data in zip(self.vector.split(FULL_CHUNK), chunks, strict=True):
                part.copy_(torch.from_numpy(np.frombuffer(data, "<f4").copy()))
            return
        matrices = self.layout.factored(codec)
        for matrix, data in zip(matrices, chunks, strict=False):
            matrix.add(data, self.vector)
        for chunk, data in zip(self._chunks_of(codec), chunks[len(matrices) :], strict=True):
            chunk.bytes[:] = data
            if chunk.host is not chunk.buffer:
                chunk.buffer.copy_(chunk.host)
            for tile in chunk.tiles:
                tile.apply(chunk.quantiser, sequence)

    def dump(self) -> list[bytes]:
        """The chunks of a whole frame."""
        return [part.numpy(force=True).tobytes() for part in self.vector.split(FULL_CHUNK)]

    def factor(self, target: Tensor, sequence: int) -> list[bytes]:
        """The first chunks of a low-rank frame that leads to `target`, or none if it would miss too much."""
        chunks, slack = [], 0.0
        for matrix in self.layout.matrices:
            if not (fitted := matrix.fit(matrix.within(target) - matrix.within(self.vector), sequence)):
                return []
            chunks.append(fitted[0])
            slack += (MOST_MISSED - fitted[1]) * (matrix.stop - matrix.start)
        return chunks if slack >= 0 else []

    def follow(self, target: Tensor, codec: str, sequence: int, factors: Sequence[bytes] = ()) -> list[bytes] | None:
        """Move as near to `target` as `codec` can, and return the chunks that say so, after those of `factors`.

        Returns None, and leaves the replica meaningless, if the change is not finite.
        """
        chunks = list(factors)
        for matrix, data in zip(self.layout.factored(codec), factors, strict=True):
            matrix.add(data, self.vector)
        for chunk in self._chunks_of(codec):
            for tile in chunk.tiles:
                tile.follow(target, chunk.quantiser, sequence)
            if chunk.host is not chunk.buffer:
                chunk.host.copy_(chunk.buffer)
            if not math.isfinite(chunk.host_scales.max()):
                return None
            chunks.append(chunk.bytes.tobytes())
        return chunks

    def _chunks_of(self, codec: str) -> list[_Chunk]:
        if codec not in self._chunks:
            self._chunks[codec] = [
                _Chunk(self._blocks, self.layout.size, span, quantiser, self._buffer, self._scratch)
                for span, quantiser in self.layout.spans(codec)
            ]
        return self._chunks[codec]


class Encoder:
    """The sending end. Its first frame is a change from `start`, or whole if there is none."""

    def __init__(self, layout: Layout, device: torch.device | None = None, start: Tensor | None = None) -> None:
        self.replica = Replica(layout, device)
        self.sequence = 0
        """Of the last frame."""
        self._known = start is not None
        if start is not None:
            self.replica.vector.copy_(start)

    def encode(self, half: Tensor, codec: str) -> tuple[list[bytes], str]:
        """The next frame's chunks and codec, which is float32 if no change can lead to `half`."""
        self.sequence += 1
        if codec != WHOLE and self._known:
            factors = self.replica.factor(half, self.sequence) if codec == FEWEST else []
            codec = LOW_RANK if factors else codec
            if chunks := self.replica.follow(half, codec, self.sequence, factors):
                return chunks, codec
        self.skip_to(half)
        return self.replica.dump(), WHOLE

    def skip_to(self, half: Tensor) -> None:
        """Do to the replica what a whole frame does."""
        self._known = True
        self.replica.vector.copy_(half)

    def fork(self) -> "Encoder":
        """An encoder that goes on from the same replica, but by itself."""
        twin = Encoder(self.replica.layout, self.replica.vector.device, self.replica.vector)
        twin.sequence = self.sequence
        return twin
