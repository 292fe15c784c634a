"""An MLP on digits sorted by label, with steps and evaluations of a chosen length.

As a program it is a site's own loop: `python unequal_task.py RUN.toml NAME FOLDER ROWS EPOCHS STEPS PAUSE`.
"""

import sys
import time
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import phalanx
from phalanx.store import files
from phalanx.tasks import datasets


def build(
    node: phalanx.NodeInfo,
    hidden: int = 64,
    step: float = 0.01,
    evaluation: float = 0.0,
    seed: int = 0,
    gate: tuple[str, int] | None = None,
    opens: str | None = None,
) -> phalanx.Task:
    """A site with a `gate` pauses in that round until the file exists. One that `opens` it does so as it starts."""

    def schedule(round: int) -> float:
        if opens:
            Path(opens).touch()
        while gate and round == gate[1] and not Path(gate[0]).exists():
            time.sleep(0.01)
        return 1.0

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        time.sleep(step if outputs.requires_grad else evaluation * len(targets) / 360)
        return nn.functional.cross_entropy(outputs, targets)

    data = datasets.load("digits", None, seed)
    own = data.labels.argsort(stable=True).tensor_split(node.count)[node.index]
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    return phalanx.Task(model, TensorDataset(data.inputs[own], data.labels[own]), data.test, loss, schedule=schedule)


def own_loop(run_file: Path, name: str, folder: Path, rows: int, epochs: int, steps: int, pause: float) -> None:
    """Site 0 holds the digits up to 3, site 1 those up to 6, and site 2 the rest. It pauses halfway."""
    seed = int(run_file.read_text().split()[2])
    data, index = datasets.load("digits", None, seed), int(name[-1])
    own = (torch.bucketize(data.labels, torch.tensor([3, 6])) == index).nonzero().view(-1)[:rows]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    loader = DataLoader(TensorDataset(data.inputs[own], data.labels[own]), 32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    with phalanx.join(run_file, name, model, out=folder) as peer:
        for step, (inputs, targets) in enumerate(islice(chain.from_iterable(repeat(loader, epochs)), steps)):
            time.sleep(0.01 + pause * (step == steps // 2))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            peer.exchange()
    inputs, targets = data.test.tensors
    accuracy = float((model(inputs).argmax(dim=1) == targets).float().mean())
    files.write_json(folder / "result.json", {"score": {"accuracy": accuracy}})


if __name__ == "__main__":
    rows, epochs, steps = map(int, sys.argv[4:7])
    own_loop(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), rows, epochs, steps, float(sys.argv[7]))
