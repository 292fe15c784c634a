"""Every rule under every attack, in the simulator: `python benchmarks/rules.py BYZANTINE.toml TABLE...`.

A cell is the accuracy at the attack's worst strength, as a mean over seeds.
"""

import argparse
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

from harness import faults

from phalanx import runfile
from phalanx.config import Run
from phalanx_cluster.experiments import grid

Point = tuple[str, tuple[float, float]]
Sweep = dict[str, list[tuple[float, float]]]
"""For each attack, the (strength, noise) pairs to try."""

PAPER: Sweep = {
    "ipm": [(1, 0), (4, 0)],
    "alie": [(1, 0), (4, 0), (12, 0)],
    "dissensus": [(0.5, 0), (1.5, 0)],
    **{attack: [(1, 0)] for attack in ("mimic", "huge", "nan")},
}
HARD: Sweep = {
    "ascent": [(1, 0), (3, 0)],
    "centred-ascent": [(1, 0), (0.5, 0.35), (1, 0.7)],
    **{attack: [(1, 0)] for attack in ("anchor", "label-flip", "adaptive")},
}
FIELD = ["scclip", "scclip-oracle", "cs+", "rfa", "ios", "ubar", "trimmed-mean", "median", "krum", "rfa/nnm"]


def complete(nodes: int) -> list[str]:
    return [f"network.nodes={nodes}", "network.topology=complete", "attack.nodes=1", "aggregation={}"]


GROUPS = {
    "30 nodes, 5 attackers": [],
    "30 nodes, 10 attackers, δ 0.4": ["attack.nodes=10", "aggregation.delta_max=0.4"],
    **{f"{nodes} nodes, 1 attacker": complete(nodes) for nodes in (6, 4, 3)},
}
SPLIT = faults({"kind": "partition", "nodes": [f"node-{index}" for index in range(5)], "round": 50, "rounds": 130})
CALM = {
    **{f"{nodes} nodes, complete": complete(nodes) for nodes in (10, 4, 3)},
    **{f"10 nodes, {shape}": [*complete(10), f"network.topology={shape}"] for shape in ("regular", "star", "ring")},
    "10 nodes, split in two for 130 rounds": [*complete(10), SPLIT, "fill_in.method=drop"],
}


class Bench:
    def __init__(self, run_file: Path, seeds: Sequence[int], cache: Path) -> None:
        self._run_file, self._seeds, self._cache = run_file, seeds, cache

    def run(self, settings: Iterable[str], rule: str, attack: str, point: tuple[float, float], seed: int) -> Run:
        name, _, pre = rule.partition("/")
        attack, (strength, noise) = ("echo", (1, 0)) if rule == "oracle" else (attack, point)
        overrides = [*settings, f"seed={seed}", f"aggregation.rule={name}", *[f"aggregation.pre={pre}"] * bool(pre)]
        overrides += [f"attack.kind={attack}", f"attack.strength={strength}", f"attack.noise={noise}"]
        return runfile.load(self._run_file, [*overrides, "training.mixing_rounds=0", "training.evaluate_every=1000"])

    def rows(self, group: str, settings: list[str], rules: Sequence[str], sweep: Sweep) -> list[list[str]]:
        cells = [(rule, attack, point) for rule, attack in product(rules, sweep) for point in sweep[attack]]
        runs = {(cell, seed): self.run(settings, *cell, seed) for cell, seed in product(cells, self._seeds)}
        outcomes = grid.play(runs, self._cache)
        mean = {cell: fmean(outcomes[cell, seed].accuracy for seed in self._seeds) for cell in cells}
        worst = {
            rule: [min(mean[rule, attack, point] for point in sweep[attack]) for attack in sweep] for rule in rules
        }
        return [
            [group, rule, *(f"{each:.1f}" for each in row), f"{min(worst[rules[0]]) - min(row):z.1f}"]
            for rule, row in worst.items()
        ]

    def table(self, groups: dict[str, list[str]], rules: Sequence[str], sweep: Sweep) -> None:
        rows = [row for group, settings in groups.items() for row in self.rows(group, settings, rules, sweep)]
        print(grid.table(["Group", "Rule", *sweep, "Worst gap"], rows), flush=True)

    def ranking(self, settings: list[str], rivals: Sequence[str], sweep: Sweep) -> None:
        """Each rule at its worst. A rival's worst is found on the first seed alone, which can only flatter it."""
        points = [(attack, point) for attack in sweep for point in sweep[attack]]

        def worst(rule: str, among: Sequence[Point], seeds: Sequence[int]) -> tuple[float, Point]:
            runs = {(each, seed): self.run(settings, rule, *each, seed) for each, seed in product(among, seeds)}
            outcomes = grid.play(runs, self._cache)
            return min((fmean(outcomes[each, seed].accuracy for seed in seeds), each) for each in among)

        bound, found = worst("oracle", points, self._seeds)[0], {"rtc+": worst("rtc+", points, self._seeds)}
        for rule in rivals:
            found[rule] = worst(rule, [worst(rule, points, self._seeds[:1])[1]], self._seeds)
        rows = [
            [rule, f"{attack} × {point[0]}", f"{accuracy:.1f}", f"{bound - accuracy:z.1f}"]
            for rule, (accuracy, (attack, point)) in found.items()
        ]
        print(grid.table(["Rule", "Worst attack", "Accuracy", "Gap"], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("tables", nargs="+", choices=["calm", "hard", "field", "cnn"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[31, 32, 33])
    parser.add_argument("--cnn-rivals", nargs="+", default=["rtc", *FIELD])
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"), help="Delete it after changing a rule.")
    options = parser.parse_args()
    bench = Bench(options.run_file, options.seeds, options.cache)
    if "calm" in options.tables:
        bench.table(CALM, ["mean", "rtc+", "rtc"], {"none": [(1, 0)]})
    if "hard" in options.tables:
        for group, settings in GROUPS.items():
            bench.table({group: settings}, ["oracle", "rtc+"], PAPER | HARD)
            bench.ranking(settings, ["rtc"], PAPER | HARD)
    if "field" in options.tables:
        bench.ranking([], ["rtc", *FIELD], PAPER)
    if "cnn" in options.tables:
        strongest = {attack: PAPER[attack][-1:] for attack in ("ipm", "alie", "dissensus", "mimic", "huge")}
        bench.ranking(["task.model=cnn"], options.cnn_rivals, strongest)


if __name__ == "__main__":
    main()
