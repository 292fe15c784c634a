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
TILE_BLOCKS = 256
"""Blocks worked on at once, so that every pass after the first finds them in cache."""
CHANGE_CHUNK = 1 << 20
FULL_CHUNK = 1 << 18
MAX_CHUNK_BYTES = CHANGE_CHUNK + 2 * CHANGE_CHUNK // BLOCK


def chunk_sizes(size: int, full: bool) -> list[int]:
    """The length in bytes of each chunk of a frame, for a model of `size` values."""
    if full:
        return [4 * min(FULL_CHUNK, size - start) for start in range(0, size, FULL_CHUNK)]
    counts = (min(CHANGE_CHUNK, size - start) for start in range(0, size, CHANGE_CHUNK))
    return [(BLOCK + 2) * math.ceil(count / BLOCK) for count in counts]


class _Chunk:
    """Views, made once, of one chunk's part of a replica and of the buffer that its bytes pass through."""

    def __init__(self, blocks: Tensor, buffer: Tensor, scratch: Tensor) -> None:
        count = len(blocks)
        self.buffer = buffer[: count * (BLOCK + 2)]
        self.host = self.buffer.cpu()
        """The same memory, unless the replica is on an accelerator."""
        self.bytes = self.host.numpy()
        values = buffer[: count * BLOCK].view(torch.int8).view(count, BLOCK)
        self.scales = buffer[count * BLOCK : count * (BLOCK + 2)].view(torch.bfloat16).view(count, 1)
        self.tiles = [
            (replica, tile_values, tile_scales, scratch[: len(replica)])
            for replica, tile_values, tile_scales in zip(
                blocks.split(TILE_BLOCKS), values.split(TILE_BLOCKS), self.scales.split(TILE_BLOCKS), strict=True
            )
        ]


class Replica:
    """What one sender has sent so far, as `vector` of shape (d,). Chunks must have the lengths of `chunk_sizes`."""

    def __init__(self, size: int, device: torch.device | None = None) -> None:
        self._blocks = torch.zeros(math.ceil(size / BLOCK), BLOCK, device=device)
        self.vector = self._blocks.view(-1)[:size]
        buffer = self._blocks.new_empty(chunk_sizes(size, full=False)[0], dtype=torch.uint8)
        scratch = self._blocks.new_empty(min(TILE_BLOCKS, len(self._blocks)), BLOCK)
        self._chunks = [_Chunk(blocks, buffer, scratch) for blocks in self._blocks.split(CHANGE_CHUNK // BLOCK)]

    def apply(self, chunks: Sequence[bytes], full: bool) -> None:
        if full:
            for part, data in zip(self.vector.split(FULL_CHUNK), chunks, strict=True):
                part.copy_(torch.from_numpy(np.frombuffer(data, "<f4").copy()))
            return
        for chunk, data in zip(self._chunks, chunks, strict=True):
            chunk.bytes[:] = np.frombuffer(data, np.uint8)
            if chunk.host is not chunk.buffer:
                chunk.buffer.copy_(chunk.host)
            for replica, values, scales, scratch in chunk.tiles:
                replica.addcmul_(scratch.copy_(values), scales)

    def dump(self) -> list[bytes]:
        """The chunks of a full frame."""
        return [part.numpy(force=True).tobytes() for part in self.vector.split(FULL_CHUNK)]

    def follow(self, target: Tensor) -> list[bytes] | None:
        """Move to within 1/250 of each block's largest change from `target`, and return the chunks that say so.

        Returns None, and leaves the replica meaningless, if the change is not finite.
        """
        chunks = []
        pieces = iter(target.split(TILE_BLOCKS * BLOCK))
        for chunk in self._chunks:
            for replica, values, scales, change in chunk.tiles:
                piece = next(pieces)
                if len(piece) == replica.numel():
                    torch.sub(piece.view_as(replica), replica, out=change)
                else:
                    flat = change.view(-1)
                    torch.sub(piece, replica.view(-1)[: len(piece)], out=flat[: len(piece)])
                    flat[len(piece) :] = 0
                # Dividing by 126 leaves room for rounding the scale down to bfloat16.
                largest = change.abs().amax(dim=1, keepdim=True)
                scale = scales.copy_(largest.clamp_min_(1e-30).div_(126)).float()
                values.copy_(change.div_(scale).round_())
                replica.addcmul_(change, scale)
            if not math.isfinite(chunk.scales.max()):
                return None
            if chunk.host is not chunk.buffer:
                chunk.host.copy_(chunk.buffer)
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
