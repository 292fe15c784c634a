"""A pretrained Hugging Face encoder with a new head. The encoder is frozen, so only the head crosses the wire.

Each site has short messages on one topic. Needs `pip install transformers`.
"""

from itertools import product

import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset
from transformers import AutoModel, AutoTokenizer, logging

import phalanx

logging.disable_progress_bar()
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ["the invoice", "my refund", "the monthly fee", "a card payment", "the price", "my bill"],
    ["the parcel", "my delivery", "the courier", "a shipment", "the tracking number", "my package"],
    ["the password", "my login", "the sign-in code", "a locked account", "the username", "my passcode"],
]
FORMS = ["I have a question about {}.", "Something is wrong with {}.", "Can you help me with {}?"]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER).requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(TOPICS))

    def forward(self, **tokens: Tensor) -> Tensor:
        mask = tokens["attention_mask"].unsqueeze(-1)
        return self.head((self.encoder(**tokens).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1))


def messages(topics: range, subjects: slice) -> StackDataset:
    rows = [(form.format(each), topic) for topic in topics for each, form in product(TOPICS[topic][subjects], FORMS)]
    tokens = AutoTokenizer.from_pretrained(ENCODER)([text for text, _ in rows], padding=True, return_tensors="pt")
    return StackDataset(**tokens, labels=torch.tensor([topic for _, topic in rows]))


def build(node: phalanx.NodeInfo) -> phalanx.Task:
    return phalanx.Task(
        model=Classifier(),
        train=messages(range(node.index, node.index + 1), slice(4)),
        test=messages(range(len(TOPICS)), slice(4, None)),  # Every topic, in words that no site has seen.
    )
