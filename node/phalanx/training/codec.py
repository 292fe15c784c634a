"""The change codec. Both ends keep a replica and add the same quantised change, so error never accumulates.

A scale has 8 significant bits and a value 7, so their product is exact in float32. Replicas therefore
stay identical bit for bit, whether or not a processor fuses the multiplication with the addition.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BLOCK = 256
"""Values that share a scale."""
TILE_BLOCKS = 1024
"""Blocks worked on at once, so that every pass after the first finds them in cache."""
CHANGE_CHUNK = 1 << 20
FULL_CHUNK = 1 << 18


def chunk_sizes(size: int, full: bool) -> list[int]:
    """The length in bytes of each chunk of a frame, for a model of `size` values."""
    if full:
        return [4 * min(FULL_CHUNK, size - start) for start in range(0, size, FULL_CHUNK)]
    counts = (min(CHANGE_CHUNK, size - start) for start in range(0, size, CHANGE_CHUNK))
    return [(BLOCK + 2) * math.ceil(count / BLOCK) for count in counts]


class _Tile:
    """Views, made once, of some blocks of a replica, of their bytes, and of scratch space."""

    def __init__(self, blocks: Tensor, size: int, values: Tensor, scales: Tensor, scratch: Tensor) -> None:
        self._blocks, self._values, self._scales, self._change = blocks, values, scales, scratch[: len(blocks)]
        self._vector, self._flat_change = blocks.view(-1)[:size], self._change.view(-1)[:size]
        self._padding = self._change.view(-1)[size:] if size < blocks.numel() else None

    def apply(self) -> None:
        self._blocks.addcmul_(self._change.copy_(self._values), self._scales)

    def follow(self, target: Tensor) -> None:
        change = self._change
        torch.sub(target, self._vector, out=self._flat_change)
        if self._padding is not None:
            self._padding.zero_()
        # Dividing by 126 leaves room for rounding the scale down to bfloat16.
        largest = change.abs().amax(dim=1, keepdim=True)
        scales = largest.copy_(self._scales.copy_(largest.clamp_min_(1e-30).div_(126)))
        self._values.copy_(change.div_(scales).round_())
        self._blocks.addcmul_(change, scales)


class _Chunk:
    """One chunk's tiles, and the buffer that its bytes pass through. The replica has `size` values from here on."""

    def __init__(self, blocks: Tensor, size: int, buffer: Tensor, scratch: Tensor) -> None:
        count = len(blocks)
        self.buffer = buffer[: count * (BLOCK + 2)]
        self.host = self.buffer.cpu()
        """The same memory, unless the replica is on an accelerator."""
        self.bytes = self.host.numpy().data
        values = buffer[: count * BLOCK].view(torch.int8).view(count, BLOCK)
        self.scales = buffer[count * BLOCK : count * (BLOCK + 2)].view(torch.bfloat16).view(count, 1)
        self.host_scales = self.host[count * BLOCK :].view(torch.bfloat16)
        spans = (slice(start, start + TILE_BLOCKS) for start in range(0, count, TILE_BLOCKS))
        self.tiles = [
            _Tile(blocks[span], size - span.start * BLOCK, values[span], self.scales[span], scratch) for span in spans
        ]


class Replica:
    """What one sender has sent so far, as `vector` of shape (d,). Chunks must have the lengths of `chunk_sizes`."""

    def __init__(self, size: int, device: torch.device | None = None) -> None:
        self._blocks = torch.zeros(math.ceil(size / BLOCK), BLOCK, device=device)
        self.vector = self._blocks.view(-1)[:size]
        buffer = self._blocks.new_empty(chunk_sizes(size, full=False)[0], dtype=torch.uint8)
        scratch = self._blocks.new_empty(min(TILE_BLOCKS, len(self._blocks)), BLOCK)
        self._chunks = [
            _Chunk(blocks, size - index * CHANGE_CHUNK, buffer, scratch)
            for index, blocks in enumerate(self._blocks.split(CHANGE_CHUNK // BLOCK))
        ]
        self._target: Tensor | None = None
        self._pieces: Sequence[Tensor] = ()

    def apply(self, chunks: Sequence[bytes], full: bool) -> None:
        if full:
            for part, data in zip(self.vector.split(FULL_CHUNK), chunks, strict=True):
                part.copy_(torch.from_numpy(np.frombuffer(data, "<f4").copy()))
            return
        for chunk, data in zip(self._chunks, chunks, strict=True):
            chunk.bytes[:] = data
            if chunk.host is not chunk.buffer:
                chunk.buffer.copy_(chunk.host)
            for tile in chunk.tiles:
                tile.apply()

    def dump(self) -> list[bytes]:
        """The chunks of a full frame."""
        return [part.numpy(force=True).tobytes() for part in self.vector.split(FULL_CHUNK)]

    def follow(self, target: Tensor) -> list[bytes] | None:
        """Move to within 1/250 of each block's largest change from `target`, and return the chunks that say so.

        Returns None, and leaves the replica meaningless, if the change is not finite.
        """
        chunks = []
        if target is not self._target:
            self._target, self._pieces = target, target.split(TILE_BLOCKS * BLOCK)
        pieces = iter(self._pieces)
        for chunk in self._chunks:
            for tile in chunk.tiles:
                tile.follow(next(pieces))
            if chunk.host is not chunk.buffer:
                chunk.host.copy_(chunk.buffer)
            if not math.isfinite(chunk.host_scales.max()):
                return None
            chunks.append(chunk.bytes.tobytes())
        return chunks


class Encoder:
    """The sending end."""

    def __init__(self, size: int, exact: bool, device: torch.device | None = None) -> None:
        self.replica = Replica(size, device)
        self._exact = exact
        self._fresh = True

    def encode(self, half: Tensor) -> tuple[list[bytes], bool]:
        """The next frame's chunks, and whether it is a full frame. The first one always is."""
        if not self._exact and not self._fresh and (chunks := self.replica.follow(half)):
            return chunks, False
        self._fresh = False
        self.replica.vector.copy_(half)
        return self.replica.dump(), True

    def fork(self) -> "Encoder":
        """An encoder that goes on from the same replica, but by itself."""
        twin = Encoder(len(self.replica.vector), self._exact, self.replica.vector.device)
        twin.replica.vector.copy_(self.replica.vector)
        twin._fresh = self._fresh
        return twin
