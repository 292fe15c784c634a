"""Three loops with equal epochs and a decaying rate on 60%, 30% and 10% of the digits, with and without `steps`."""

import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product, repeat
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import phalanx
from phalanx.transport import identity

NAMES, EPOCHS = ["a", "b", "c"], 20
SPLITS = {"the same classes": 0.0, "mostly their own classes": 0.7, "no class in common": 1.0}
DIGITS = load_digits()
INPUTS, LABELS = torch.tensor(DIGITS.data / 8 - 1).float(), torch.tensor(DIGITS.target)
TESTED = torch.arange(len(LABELS)) % 5 == 0


def shares(own: float) -> list[Tensor]:
    """A row goes to the owner of its class with probability `own`, and otherwise to the owner of a random class."""
    dice = np.random.default_rng(0)
    digits = torch.tensor(np.where(dice.random(len(LABELS)) < own, LABELS, dice.integers(10, size=len(LABELS))))
    return [~TESTED & ((digits >= 6).long() + (digits >= 9) == site) for site in range(3)]


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def train(model: nn.Module, rows: Tensor, adam: bool, run: Path | None, name: str, spread: bool) -> float:
    data = TensorDataset(INPUTS[rows], LABELS[rows])
    loader, parameters = DataLoader(data, 32, shuffle=True), model.parameters()
    optimizer = torch.optim.AdamW(parameters, 5e-3) if adam else torch.optim.SGD(parameters, 0.05, 0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps := EPOCHS * len(loader))
    planned = steps if spread else None
    with (
        phalanx.join(run, name, model, loss=cross_entropy, sample=data, steps=planned) if run else nullcontext() as peer
    ):
        for inputs, labels in (batch for _ in range(EPOCHS) for batch in loader):
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
            if peer:
                peer.exchange()
    return float((model(INPUTS[TESTED]).argmax(1) == LABELS[TESTED]).float().mean())


def run_file(folder: Path) -> Path:
    with (path := folder / "run.toml").open("w") as file:
        for name in NAMES:
            identity.generate(name, folder)
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            file.write(f'[[peers]]\nname = "{name}"\ncertificate = "{name}.crt"\naddress = "{address}"\n')
    return path


def together(own: float, adam: bool, spread: bool) -> float:
    models = [new_model() for _ in NAMES]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(NAMES)) as pool:
        run = run_file(Path(folder))
        return min(pool.map(train, models, shares(own), repeat(adam), repeat(run), NAMES, repeat(spread)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Sites hold | Optimiser | Pooled | With `steps` | Without |\n|---|---|---|---|---|")
    for (split, own), adam in product(SPLITS.items(), (False, True)):
        scores = (
            train(new_model(), ~TESTED, adam, None, "", False),
            together(own, adam, True),
            together(own, adam, False),
        )
        print(f"| {split} | {'AdamW' if adam else 'SGD'} |", *(f"{score:.1%} |" for score in scores), flush=True)
