"""Three sites of unequal size. Alice holds six of the ten digits, Bob three and Carol one."""

import torch
from sklearn.datasets import load_digits

DIGITS = {"alice": range(6), "bob": range(6, 9), "carol": range(9, 10)}


def split(name: str) -> tuple[list[tuple[torch.Tensor, int]], list[tuple[torch.Tensor, int]]]:
    """A site's training rows, and test rows of all ten digits."""
    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32).unsqueeze(1)
    rows = list(zip(images, digits.target.tolist(), strict=True))
    return [row for index, row in enumerate(rows) if index % 5 and row[1] in DIGITS[name]], rows[::5]
