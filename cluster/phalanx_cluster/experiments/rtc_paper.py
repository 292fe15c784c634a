"""Figures 1 to 3 of Yang and Ghaderi."""

from itertools import product
from pathlib import Path

from phalanx.run import topology
from phalanx.run.config import Run
from phalanx_cluster.experiments import grid, plots

FIGURES = {1: ("logistic", 5), 2: ("cnn", 5), 3: ("cnn", 10)}
"""The model, and the number of attackers."""
RULES = ["oracle", "rtc+", "rtc", "scclip-oracle", "rfa", "ubar"]
STRENGTHS = {"ipm": 2.0, "ipm-mean": 1.0, "alie": 1.0, "dissensus": 1.0}
"""The paper does not give its ε."""


def _run(figure: int, attack: str, rule: str, seed: int, data: Path | None, quick: bool) -> Run:
    model, attackers = FIGURES[figure]
    attack = "echo" if rule == "oracle" else attack  # The oracle hears no attacker, so one run serves for all.
    run = Run.model_validate(
        {
            "seed": seed,
            "rounds": 10 if quick else 300,
            "task": {
                "name": "digits" if quick else "mnist",
                "data": None if quick else data,
                "model": model,
                "partition": "sorted",
            },
            "network": {"topology": "erdos-renyi", "nodes": 12 if quick else 30, "p": 0.5},
            "training": {
                "lr": 0.3 if quick else 0.1,
                "weight_decay": 1e-4,
                "mixing_rounds": 0,
                "evaluate_every": 5 if quick else 30,
            },
            "aggregation": {"rule": rule, "weights": "equal"},
            "attack": {
                "kind": attack,
                "nodes": attackers * 2 // 5 if quick else attackers,
                "strength": STRENGTHS.get(attack, 1.0),
            },
        }
    )
    # As in the paper, δ is the most that attackers really weigh around any honest node.
    graph, honest = topology.build(run), set(run.honest)
    delta = graph.weight * max(len(set(graph.neighbours[name]) - honest) for name in honest)
    return run.model_copy(update={"aggregation": run.aggregation.model_copy(update={"delta_max": delta})})


def reproduce(folder: Path, data: Path | None, seeds: range, quick: bool) -> str:
    cells = product(FIGURES, STRENGTHS, RULES, seeds)
    outcomes = grid.play({cell: _run(*cell, data, quick) for cell in cells}, folder / "cache")
    rows = []
    for figure, (model, attackers) in FIGURES.items():
        panels = {
            attack: {rule: [outcomes[figure, attack, rule, seed] for seed in seeds] for rule in RULES}
            for attack in STRENGTHS
        }
        setting = f"{model}, {attackers * 2 // 5} of 12 attack" if quick else f"{model}, {attackers} of 30 attack"
        plots.draw(folder / f"figure-{figure}.png", f"Figure {figure}: {setting}", panels)
        rows += [
            [f"{figure}: {setting}", attack, *map(grid.spread, lines.values())] for attack, lines in panels.items()
        ]
    return grid.table(["Figure", "Attack", *RULES], rows)
