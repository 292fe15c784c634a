"""What privacy costs in accuracy and in fill-in's recovery: `python benchmarks/privacy.py MNIST_FOLDER HEART_FOLDER`.

The heart folder holds the four `processed.*.data` files of the UCI heart disease data.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate

SEEDS = 31, 32, 33
BUDGETS = None, 3.0, 1.0
SAME_SPLIT = {"noise_multiplier": 1e-9, "max_grad_norm": 1e3}
"""Next to no noise or clipping, but the test rows that a private run of the csv task has."""
HEART_HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease"
HEART_SCALES = {"age": (55, 10), "trestbps": (130, 20), "chol": (200, 100), "thalach": (140, 25), "oldpeak": (1, 1)}
HEART_CATEGORIES = {"sex": "01", "cp": "1234", "fbs": "01", "restecg": "012", "exang": "01"}


def play(task: dict[str, Any], nodes: int, epsilon: float | None, seed: int, fill_in: str | None = None) -> float:
    """The sites' mean accuracy in percent. With a `fill_in` method, one of them is lost."""
    document = {
        "seed": seed,
        "task": task,
        "network": {"nodes": nodes},
        "training": {"evaluate_every": 1000},
        "privacy": {"epsilon": epsilon} if epsilon else SAME_SPLIT if task["name"] == "csv" else None,
        "fill_in": {"method": fill_in or "drop"},
        "faults": [{"kind": "kill", "node": f"node-{seed % nodes}", "round": 8}] if fill_in else [],
    }
    return float(100 * simulate(Run.model_validate(document)).summary()["accuracy"]["mean"])


def row(title: str, task: dict[str, Any], nodes: int, fill_in: str | None = None) -> None:
    means = [fmean(play(task, nodes, epsilon, seed, fill_in) for seed in SEEDS) for epsilon in BUDGETS]
    print(f"| {title} | {' | '.join(f'{each:.1f}' for each in means)} |", flush=True)


def heart(source: Path, folder: Path) -> dict[str, Any]:
    """The csv task, with one file for each hospital and a schema of round figures."""
    for index, path in enumerate(sorted(source.glob("processed.*.data"))):
        cells = [line.rpartition(",") for line in path.read_text().split()]
        lines = [f"{inputs},{'no' if grade == '0' else 'yes'}" for inputs, _, grade in cells]
        (folder / f"node-{index}.csv").write_text("\n".join([HEART_HEADER, *lines]))
    columns: dict[str, Any] = {name: {"mean": mean, "scale": scale} for name, (mean, scale) in HEART_SCALES.items()}
    columns |= {name: {"categories": list(values)} for name, values in HEART_CATEGORIES.items()}
    schema = {"label": {"categories": ["no", "yes"]}, "columns": columns}
    return {"name": "csv", "data": folder / "{name}.csv", "label": "disease", "schema": schema}


def main(mnist: str, hearts: str) -> None:
    torch.set_num_threads(1)
    print("| | No privacy | ε = 3 | ε = 1 |\n|---|---|---|---|")
    digits = {"name": "mnist", "data": Path(mnist).resolve(), "partition": "sorted"}
    with tempfile.TemporaryDirectory() as folder:
        for model in "logistic", "mlp":
            row(f"Heart, {model}", heart(Path(hearts), Path(folder)) | {"model": model}, 4)
    for model in "logistic", "mlp":
        row(f"MNIST, {model}", digits | {"model": model}, 5)
        for method in "drop", "prototype":
            row(f"MNIST, {model}, one site lost, `{method}`", digits | {"model": model}, 5, method)


if __name__ == "__main__":
    main(*sys.argv[1:])
