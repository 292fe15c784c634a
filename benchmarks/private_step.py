"""A private step's time beside that of Opacus's own training loop: `python benchmarks/private_step.py`."""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.layers import DPLSTM
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from phalanx import Task
from phalanx.learning import algorithms, batches
from phalanx.run.config import Privacy, Training
from phalanx.tasks import models

ROWS = 4096


class Wrapped(nn.Module):
    """The same layers inside a class of the user's own, which Phalanx does not take on trust."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Tensor) -> Any:
        return self.layers(inputs)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = DPLSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, inputs: Tensor) -> Any:
        return self.head(self.cell(inputs[:, 0])[0][:, -1])


def images(make: Callable[[], nn.Module]) -> Task:
    return Task(make(), TensorDataset(torch.rand(ROWS, 1, 28, 28), torch.randint(10, (ROWS,))))


def ours(task: Task, batch: int) -> Callable[[], object]:
    return algorithms.create(task, Training(batch_size=batch), [0], Privacy(noise_multiplier=1.0)).step


def theirs(task: Task, batch: int) -> Callable[[], object]:
    """Opacus's defaults, with its ordinary generator, and batches that are gathered as quickly as ours."""
    parameters, rows = [each for each in task.model.parameters() if each.requires_grad], len(task.train)  # type: ignore[arg-type]
    inner = task.optimizer(parameters) if task.optimizer else torch.optim.SGD(parameters, 0.01, momentum=0.9)
    model = GradSampleModule(task.model)
    optimizer = DPOptimizer(inner, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=batch)

    def step() -> None:
        drawn = batches.gather(task.train, (torch.rand(rows) < batch / rows).nonzero().view(-1))
        optimizer.zero_grad(set_to_none=True)
        task.loss(drawn.through(model), drawn.targets).backward()
        optimizer.step()

    return step


def compare(make: Callable[[], Task], batch: int, seconds: float = 2.0) -> list[float]:
    """The median milliseconds of our step and of Opacus's, taken in turns."""
    steps = ours(make(), batch), theirs(make(), batch)
    times: list[list[float]] = [[], []]
    while sum(map(sum, times)) < seconds or len(times[0]) < 9:
        for step, taken in zip(steps, times, strict=True):
            start = time.process_time()
            step()
            taken.append(time.process_time() - start)
    return [1000 * median(each) for each in times]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # Opacus's hooks warn that the inputs need no gradient.
    sys.path.append(str(Path(__file__).parents[1]))
    built_in = {name: partial(make, (1, 28, 28), 10) for name, make in models.MODELS.items()}
    tasks: dict[str, Callable[[], Task]] = {name: partial(images, make) for name, make in built_in.items()}
    for name, make in built_in.items():
        tasks[f"{name}, in a class"] = partial(images, lambda make=make: Wrapped(make()))  # type: ignore[misc]
    tasks["DPLSTM"] = partial(images, Recurrent)
    tasks["BERT with LoRA and AdamW"] = partial(import_module("tests.private_tasks").lora, width=128)
    print("| Model | Batch of 32: ms | Times Opacus's | Batch of 256: ms | Times Opacus's |\n|---|---|---|---|---|")
    for name, task in tasks.items():
        pairs = [compare(task, batch) for batch in (32, 256)]
        print(f"| {name} | {' | '.join(f'{own:.1f} | {own / other:.2f}' for own, other in pairs)} |", flush=True)


if __name__ == "__main__":
    main()
