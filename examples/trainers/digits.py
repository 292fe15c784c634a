"""Three sites of unequal size, with 60%, 30% and 10% of the rows. Each has mostly digits of its own."""

import random

import torch
from sklearn.datasets import load_digits

OWNERS = ["alice"] * 6 + ["bob"] * 3 + ["carol"]
Rows = list[tuple[torch.Tensor, int]]


def split(name: str) -> tuple[Rows, Rows]:
    """A site's training rows, or everyone's for "all", and test rows of all ten digits."""
    digits, dice = load_digits(), random.Random(0)
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32).unsqueeze(1)
    rows = list(zip(images, digits.target.tolist(), strict=True))
    owners = [OWNERS[digit] if dice.random() < 0.7 else dice.choice(OWNERS) for _, digit in rows]
    return [row for index, row in enumerate(rows) if index % 5 and name in (owners[index], "all")], rows[::5]
