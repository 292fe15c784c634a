"""MiniLM with LoRA on banking77 (Casanueva and others, PolyAI), shared out with Dirichlet(0.3) label skew."""

import csv
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

import phalanx
from phalanx.run.task_section import TaskSection
from phalanx.tasks import partitions

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 24


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        encoder = AutoModel.from_pretrained(ENCODER, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.encoder = get_peft_model(encoder, LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]))
        self.head = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Any:
        tokens = tokens[:, tokens.any(dim=0)]  # Columns of padding alone would only cost time.
        real = tokens > 0
        states = self.encoder(input_ids=tokens, attention_mask=real).last_hidden_state
        return self.head((states * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True))


def read(path: Path, intents: list[str]) -> tuple[Tensor, Tensor]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    encode = AutoTokenizer.from_pretrained(ENCODER)
    tokens = encode([row["text"] for row in rows], padding="max_length", truncation=True, max_length=TOKENS)
    return torch.tensor(tokens["input_ids"]), torch.tensor([intents.index(row["category"]) for row in rows])


def build(node: phalanx.NodeInfo, data: str, lr: float = 5e-3, partition: str = "dirichlet") -> phalanx.Task:
    """`data` holds train.csv, test.csv and categories.json. The test rows are every fourth, in a shuffled order."""
    folder = Path(data)
    intents = json.loads((folder / "categories.json").read_text())
    (tokens, labels), test = read(folder / "train.csv", intents), read(folder / "test.csv", intents)
    section = TaskSection.model_validate({"partition": partition, "alpha": 0.3})
    own = partitions.split(labels.numpy(), node.count, section, 0)[node.index]
    chosen = 4 * torch.randperm(len(test[0]) // 4, generator=torch.Generator().manual_seed(0))
    return phalanx.Task(
        model=Classifier(len(intents)),
        train=TensorDataset(tokens[own], labels[own]),
        test=TensorDataset(*(each[chosen] for each in test)),
        optimizer=partial(torch.optim.AdamW, lr=lr),
    )
