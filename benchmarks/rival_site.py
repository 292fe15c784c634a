"""What the rivals in time_to_accuracy.py share: their settings, and a site that trains in a plain PyTorch loop."""

import json
import sys
import time
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from phalanx import tasks
from phalanx.learning import batches
from phalanx.learning.objective import Objective
from phalanx.run import runfile
from phalanx.run.config import Run


@dataclass(frozen=True)
class Rival:
    system: Literal["FedAvg", "FedAvgM", "FedAdam", "DiLoCo"]
    local_steps: int
    rounds: int = 1
    lr: float | None = None
    """The sites' learning rate. Left out, it is the one that Phalanx uses."""
    server_lr: float = 1.0
    server_momentum: float = 0.0
    tau: float = 1e-3
    """What FedAdam adds to the root of its second moment."""
    by_rows: bool = True
    """Whether Flower weighs a site by its rows. DiLoCo weighs all alike."""


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


@torch.no_grad()
def assign(parameters: Iterable[Tensor], values: Iterable[Any]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(torch.as_tensor(value))


class Site:
    """It has the model, the rows and the batches that the Phalanx site of the same number has."""

    def __init__(self, run: Run, index: int) -> None:
        self._training, self._seed = run.training, (run.seed, index)
        self._task = tasks.build(run, run.members[index])
        if self._task.schedule or self._task.local:
            sys.exit("the rivals' loop follows neither a task's schedule nor its local parts")
        self._objective = Objective(self._task).train()
        self.parameters = trainable(self._objective)

    def begin(self, rival: Rival) -> None:
        training = self._training
        if self._task.optimizer:
            self.optimizer = cast(torch.optim.Optimizer, self._task.optimizer(self.parameters))
            for group in self.optimizer.param_groups:
                group["lr"] = rival.lr or group["lr"]
        else:
            # The run file's momentum is a running mean, and torch's is a running sum.
            lr = (rival.lr or training.lr) * (1 - training.momentum)
            self.optimizer = torch.optim.SGD(
                self.parameters, lr, training.momentum, weight_decay=training.weight_decay, fused=True
            )
        self.weight = len(cast(Sized, self._task.train)) if rival.by_rows else 1
        self._batches = batches.endless(self._task.train, training.batch_size, self._seed)

    def train(self, steps: int) -> None:
        for batch in islice(self._batches, steps):
            self.optimizer.zero_grad()
            self._objective.forward(batch).loss.backward()
            self.optimizer.step()


@dataclass(frozen=True)
class Job:
    """One run of a rival. Its processes meet in `folder`, off the network, so that no import is on the clock."""

    folder: Path
    run_file: str
    overrides: list[str]
    addresses: list[str]
    """One for each site, and then the server's."""
    rival: Rival

    def save(self) -> None:
        values = [self.run_file, self.overrides, self.addresses, vars(self.rival)]
        (self.folder / "job.json").write_text(json.dumps(values))

    @classmethod
    def load(cls, folder: Path) -> Self:
        run_file, overrides, addresses, rival = json.loads((folder / "job.json").read_text())
        return cls(folder, run_file, overrides, addresses, Rival(**rival))

    @property
    def sites(self) -> int:
        return len(self.addresses) - 1

    def site(self, index: int) -> Site:
        site = Site(runfile.load(Path(self.run_file), self.overrides), index)
        site.begin(self.rival)
        return site

    def meet(self, place: str, rank: int) -> None:
        """Wait until every process has come this far."""
        (self.folder / f"{place}-{rank}").touch()
        while len(list(self.folder.glob(f"{place}-*"))) < len(self.addresses):
            time.sleep(0.02)

    def note_time(self, rank: int) -> None:
        with (self.folder / f"times-{rank}").open("a") as times:
            print(time.monotonic(), file=times)

    def seconds(self) -> float:
        """From the first time that any process noted to the last. Namespaces share one clock."""
        times = [float(each) for path in self.folder.glob("times-*") for each in path.read_text().split()]
        return max(times) - min(times)

    def save_model(self, values: Iterable[Any]) -> None:
        tensors = {f"{index:06}": torch.as_tensor(each).detach() for index, each in enumerate(values)}
        save_file(tensors, self.folder / "model.safetensors")

    def model(self) -> list[Tensor]:
        return [each for _, each in sorted(load_file(self.folder / "model.safetensors").items())]
