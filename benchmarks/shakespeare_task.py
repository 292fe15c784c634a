"""A character transformer of 1.1M parameters. Each site holds one stretch of the text, and the end is the test."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import phalanx

CONTEXT, WIDTH, LAYERS, HEADS = 32, 208, 2, 4
TEST_CHARACTERS = 2**14


class Transformer(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, text: Tensor) -> Any:
        states = self.characters(text) + self.places.weight
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for layer in self.layers:
            states = layer(states, future, is_causal=True)
        return self.head(states).transpose(1, 2)  # Cross-entropy takes the classes second.


def windows(text: Tensor) -> TensorDataset:
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())


def build(node: phalanx.NodeInfo, data: str, lr: float = 2e-3) -> phalanx.Task:
    """`data` holds input.txt, as Karpathy's char-rnn compiles it."""
    raw = torch.frombuffer(bytearray((Path(data) / "input.txt").read_bytes()), dtype=torch.uint8)
    alphabet, text = raw.unique(return_inverse=True)
    return phalanx.Task(
        model=Transformer(len(alphabet)),
        train=windows(text[:-TEST_CHARACTERS].tensor_split(node.count)[node.index]),
        test=windows(text[-TEST_CHARACTERS:]),
        optimizer=partial(torch.optim.AdamW, lr=lr),
    )
