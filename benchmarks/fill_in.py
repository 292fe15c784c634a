"""What fill-in wins back, in the simulator: `python benchmarks/fill_in.py MNIST_FOLDER TABLE...`.

Recovery is (method − drop) / (reference − drop), of accuracies summed over seeds and, when pooled, scenarios.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from phalanx.run.config import Run
from phalanx_cluster.experiments import grid


class Scenario(NamedTuple):
    data: str
    model: str
    graph: str = "complete"
    lost: int = 3
    at: int = 8
    partition: str = "sorted"
    liar: str | None = None
    local_steps: int = 1

    def __str__(self) -> str:
        notes = [self.data, self.model, self.graph, self.partition, f"{self.lost} lost at {self.at}"]
        return ", ".join(
            notes + [f"liar: {self.liar}"] * bool(self.liar) + [f"{self.local_steps} steps"] * (self.local_steps > 1)
        )

    def run(self, method: str, seed: int, mnist: Path) -> Run:
        nodes = 3 if self.data in ("iris", "wine") else 10
        lr = {"digits": 0.1 if self.model == "cnn" else 0.3, "mnist": 0.05}.get(self.data, 0.1)
        victims = [(seed + 3 * index) % nodes for index in range(self.lost)] * (method != "reference")
        document: dict[str, Any] = {
            "seed": seed,
            "rounds": (300 if nodes == 3 else 600) if self.local_steps == 1 else 100,
            "task": {
                "name": self.data,
                "model": self.model,
                "partition": self.partition,
                "data": mnist if self.data == "mnist" else None,
            },
            "network": {"nodes": nodes + bool(self.liar), "topology": self.graph},
            "training": {"lr": lr, "local_steps": self.local_steps, "evaluate_every": 1000},
            "fill_in": {"method": "drop" if method == "reference" else method},
            "attack": {"kind": self.liar or "none"},
            "faults": [{"kind": "kill", "node": f"node-{victim}", "round": self.at} for victim in victims],
        }
        if self.liar:
            document["aggregation"] = {"delta_max": 4 / 11}  # Room for the liar and any agents that it hosts.
        return Run.model_validate(document)


OWN_CLASSES = [
    *(
        Scenario(data, model, lost=1, at=at)
        for data, (model, at) in product(("iris", "wine"), (("logistic", 8), ("mlp", 150)))
    ),
    Scenario("digits", "mlp"),
    Scenario("digits", "logistic", lost=1, at=300),
    Scenario("digits", "mlp", "regular"),
    Scenario("mnist", "logistic", at=300),
    Scenario("mnist", "mlp"),
    Scenario("mnist", "logistic", "regular", lost=1),
]
TABLES = {
    "pooled": (OWN_CLASSES, ["prototype", "ibe", "dlg", "cpl"]),
    "cnn": ([Scenario("digits", "cnn"), Scenario("mnist", "cnn")], ["prototype"]),
    "shared": (
        [
            Scenario(data, model, partition=partition)
            for (data, model), partition in product((("digits", "mlp"), ("mnist", "logistic")), ("iid", "dirichlet"))
        ],
        ["prototype"],
    ),
    "liars": (
        [Scenario("digits", "mlp", liar=liar) for liar in ("centred-ascent", "label-flip", "alie")],
        ["prototype"],
    ),
    "converged": (
        [Scenario(data, "logistic", lost=1, local_steps=50) for data in ("iris", "wine")],
        ["prototype", "ibe", "dlg", "cpl"],
    ),
}


def table(scenarios: Sequence[Scenario], methods: Sequence[str], seeds: Sequence[int], mnist: Path, cache: Path) -> str:
    columns = ["reference", "drop", *methods]
    cells = product(scenarios, columns, seeds)
    outcomes = grid.play({(each, method, seed): each.run(method, seed, mnist) for each, method, seed in cells}, cache)

    def row(name: str, among: Sequence[Scenario]) -> list[str]:
        reference, drop, *rest = (
            fmean(outcomes[each, method, seed].accuracy for each in among for seed in seeds) for method in columns
        )
        gap = reference - drop
        shown = (f"{each:.1f} ({(each - drop) / gap:.0%})" if gap > 1 else f"{each:.1f}" for each in rest)
        return [name, f"{reference:.1f}", f"{drop:.1f}", *shown]

    return grid.table(
        ["Scenario", *columns], [*(row(str(each), [each]) for each in scenarios), row("pooled", scenarios)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23, 24, 25])
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    for scenarios, methods in map(TABLES.__getitem__, options.tables):
        print(
            table(scenarios, options.methods or methods, options.seeds, options.mnist.resolve(), options.cache),
            flush=True,
        )


if __name__ == "__main__":
    main()
