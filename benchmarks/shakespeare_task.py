"""A character transformer, by default of 1.1M parameters. Each site holds a stretch of text; the end is the test."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import phalanx

HEADS = 4
TEST_CHARACTERS = 2**14


class Transformer(nn.Module):
    def __init__(self, characters: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, text: Tensor) -> Any:
        states = self.characters(text) + self.places.weight
        future = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        for layer in self.layers:
            states = layer(states, future, is_causal=True)
        return self.head(states).transpose(1, 2)  # Cross-entropy takes the classes second.


def windows(text: Tensor, context: int) -> TensorDataset:
    rows = text.unfold(0, context + 1, context)
    return TensorDataset(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())


def build(
    node: phalanx.NodeInfo, data: str, lr: float = 2e-3, context: int = 32, width: int = 208, layers: int = 2
) -> phalanx.Task:
    """`data` holds input.txt, as Karpathy's char-rnn compiles it."""
    raw = torch.frombuffer(bytearray((Path(data) / "input.txt").read_bytes()), dtype=torch.uint8)
    alphabet, text = raw.unique(return_inverse=True)
    return phalanx.Task(
        model=Transformer(len(alphabet), context, width, layers),
        train=windows(text[:-TEST_CHARACTERS].tensor_split(node.count)[node.index], context),
        test=windows(text[-TEST_CHARACTERS:], context),
        optimizer=partial(torch.optim.AdamW, lr=lr),
    )
