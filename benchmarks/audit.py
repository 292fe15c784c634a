"""An audit of ε with canary rows, on the frames that a neighbour receives: `python benchmarks/audit.py`.

Two real nodes run. Each canary is in the first one's data or not, by a secret coin, and moves one parameter of its
own, so one run gives thousands of independent trials. The second node keeps what it decodes and guesses the coins.
No (ε, δ)-private site lets it be right beyond a certain rate, so its success gives a lower bound on ε.
"""

import json
import math
import tempfile
from pathlib import Path
from unittest.mock import patch

import harness
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import beta  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import phalanx
from phalanx.aggregation.rule import Geometry, Models
from phalanx.learning.privacy import randomness

CANARIES = 3000
ROUNDS = 20
DELTA = 1e-5
RISK = 0.01
"""The chance that the bound is too high."""


class Canaries(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Linear(CANARIES, 1, bias=False)
        nn.init.zeros_(self.values.weight)

    def forward(self, canary: Tensor) -> Tensor:
        # The gradient is far longer than any clipping norm, so a canary has all the influence that a row can have.
        outputs: Tensor = self.values(1e4 * nn.functional.one_hot(canary, CANARIES).float())
        return outputs[:, 0]


def build(node: phalanx.NodeInfo, folder: str, noise: float) -> phalanx.Task:
    """A canary that is left out gives way to a row with no gradient. `noise` scales the real noise."""
    present = torch.from_numpy(np.load(Path(folder) / "coins.npy")) & (node.index == 0)
    if noise != 1:
        add = randomness.add_noise
        patch.object(randomness, "add_noise", lambda vector, deviation: add(vector, noise * deviation)).start()
    Eavesdropper.path = Path(folder) / "frames"
    rows = TensorDataset(torch.arange(CANARIES), present.float())
    return phalanx.Task(Canaries(), rows, loss=lambda outputs, present: -(outputs * present).mean())


class Eavesdropper(phalanx.Rule):
    """Keeps the first node's frames. It mixes only at the end, so that node's own noise alone hides its rows."""

    path = Path()
    rounds = 0

    def apply(self, around: Geometry, models: Models, out: Tensor) -> NDArray[np.float64]:
        if around.names == ["node-0"]:
            with self.path.open("ab") as file:
                models.halves[0].numpy(force=True).tofile(file)
        self.rounds += 1
        models.offsets.combine(around.weights * (self.rounds > ROUNDS), out)
        return np.ones(1)


def lower_bound(scores: NDArray[np.float32], present: NDArray[np.bool_]) -> float:
    """A third of the canaries choose a threshold, and the others give Clopper-Pearson bounds on its two rates."""

    def bound(part: slice, threshold: float) -> float:
        inside, outside = scores[part][present[part]] > threshold, scores[part][~present[part]] > threshold
        found = beta.ppf(RISK / 2, inside.sum(), len(inside) - inside.sum() + 1) if inside.any() else 0.0
        false = beta.ppf(1 - RISK / 2, outside.sum() + 1, len(outside) - outside.sum()) if not outside.all() else 1.0
        return math.log(max(1.0, (found - DELTA) / false))

    first, rest = slice(CANARIES // 3), slice(CANARIES // 3, None)
    return bound(
        rest, max(np.quantile(scores[first], np.linspace(0.01, 0.99, 99)), key=lambda each: bound(first, each))
    )


def audit(epsilon: float, noise: float = 1.0) -> tuple[float, float]:
    """The ε that the site is told, and the audit's lower bound."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, present = Path(scratch), np.random.default_rng().random(CANARIES) < 0.5
        np.save(folder / "coins.npy", present)
        (folder / "run.toml").write_text(
            f"""
            rounds = {ROUNDS}
            network = {{ nodes = 2, wait = "all" }}
            training.momentum = 0.0
            task.name = {json.dumps(f"{__file__}:build")}
            task.options = {{ folder = {json.dumps(scratch)}, noise = {noise} }}
            aggregation.rule = {json.dumps(f"{__file__}:Eavesdropper")}
            privacy = {{ epsilon = {epsilon}, delta = {DELTA} }}
            """
        )
        told = harness.summary(folder / "run.toml")["nodes"]["node-0"]["epsilon"]
        frames = np.fromfile(folder / "frames", np.float32).reshape(-1, CANARIES)[:ROUNDS]
    # The clipping norm changes from step to step, so each step is scaled by its own spread.
    steps = np.diff(frames, axis=0, prepend=0)
    return told, lower_bound((steps / steps.std(axis=1, keepdims=True)).sum(axis=0), present)


if __name__ == "__main__":
    print("| Noise | Stated ε | Lower bound |\n|---|---|---|")
    for budget, share in (1.0, 1.0), (3.0, 1.0), (8.0, 1.0), (3.0, 0.25), (3.0, 0.0):
        print(f"| {share:.0%} | {' | '.join(f'{each:.2f}' for each in audit(budget, share))} |", flush=True)
