"""The table of the poster by Stępka, Trębacz, Gisolfi, Miller and Dubrawski, with digits and MNIST added."""

from itertools import product
from pathlib import Path

from phalanx.run.config import Run
from phalanx_cluster.experiments import grid, plots

NODES = {"iris": 3, "wine": 3, "digits": 5, "mnist": 5}
"""Each holds one class, or two of the ten digits."""
METHODS = ["reference", "drop", "last", "random", "ibe", "dlg", "cpl", "prototype", "will"]
TRAINING: dict[str, dict[str, float]] = {
    "adpsgd": {"lr": 0.1},
    "dfedavgm": {"lr": 0.02, "local_steps": 3},
    "djam": {"lr": 0.1, "local_steps": 3, "coupling": 10.0},
    "fsr": {"lr": 0.1, "local_steps": 2, "coupling": 1.0},
}
LOST_AT = 10


def _run(name: str, algorithm: str, method: str, seed: int, data: Path | None, rounds: int) -> Run:
    fault = {"kind": "kill", "node": f"node-{seed % NODES[name]}", "round": LOST_AT}
    training = TRAINING[algorithm] | ({"coupling": 10.0} if algorithm == "fsr" and NODES[name] > 3 else {})
    return Run.model_validate(
        {
            "seed": seed,
            "rounds": rounds,
            "task": {"name": name, "data": data if name == "mnist" else None, "partition": "sorted"},
            "network": {"nodes": NODES[name]},
            "training": {"algorithm": algorithm, "mixing_rounds": 0, "evaluate_every": 10, **training},
            "fill_in": {"method": "drop" if method == "reference" else method},
            "faults": [] if method == "reference" else [fault],
        }
    )


def reproduce(folder: Path, data: Path | None, seeds: range, quick: bool) -> str:
    names = ["iris"] if quick else list(NODES)
    cells = product(names, TRAINING, METHODS, seeds)
    outcomes = grid.play({cell: _run(*cell, data, 50 if quick else 300) for cell in cells}, folder / "cache")
    rows = []
    for name in names:
        panels = {
            algorithm: {method: [outcomes[name, algorithm, method, seed] for seed in seeds] for method in METHODS}
            for algorithm in TRAINING
        }
        plots.draw(folder / f"{name}.png", name, panels, LOST_AT)
        rows += [[name, algorithm, *map(grid.spread, lines.values())] for algorithm, lines in panels.items()]
    return grid.table(["Data", "Algorithm", *METHODS], rows)
