"""What DP-SGD costs in accuracy and in fill-in's recovery: `python benchmarks/privacy.py MNIST_FOLDER`."""

import sys
from pathlib import Path
from statistics import fmean

import torch

from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate

SEEDS = 31, 32


def play(data: str, noise: float, method: str | None, seed: int) -> tuple[float, float]:
    """The mean accuracy in percent, and the largest ε. With a `method`, one of the five sites is lost."""
    document = {
        "seed": seed,
        "rounds": 300,
        "task": {"name": "mnist", "data": Path(data).resolve(), "partition": "sorted"},
        "network": {"nodes": 5},
        "training": {"evaluate_every": 1000},
        "privacy": {"noise_multiplier": noise} if noise else None,
        "fill_in": {"method": method or "drop"},
        "faults": [{"kind": "kill", "node": f"node-{seed % 5}", "round": 8}] if method else [],
    }
    summary = simulate(Run.model_validate(document)).summary()
    return 100 * summary["accuracy"]["mean"], max(node.get("epsilon") or 0.0 for node in summary["nodes"].values())


def main(data: str) -> None:
    torch.set_num_threads(1)
    print("| Noise multiplier | ε | Nobody lost | `drop` | `prototype` |\n|---|---|---|---|---|")
    for noise in (0.0, 0.6, 1.0, 2.0):
        runs = [[play(data, noise, method, seed) for seed in SEEDS] for method in (None, "drop", "prototype")]
        accuracies = " | ".join(f"{fmean(accuracy for accuracy, _ in each):.1f}" for each in runs)
        print(f"| {noise} | {runs[0][0][1]:.2f} | {accuracies} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
