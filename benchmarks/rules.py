"""Every rule under every attack, in the simulator: `python benchmarks/rules.py BYZANTINE.toml TABLE...`.

A cell is the accuracy at the attack's worst strength, as a mean over seeds.
"""

import argparse
from collections.abc import Iterable, Sequence
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean

from harness import faults

from phalanx.run import runfile
from phalanx.run.config import Run
from phalanx_cluster.experiments import grid

Point = tuple[str, tuple[float, float]]
Sweep = dict[str, list[tuple[float, float]]]
"""For each attack, the (strength, noise) pairs to try. Further keys of [attack] may follow its name."""

PAPER: Sweep = {
    "ipm": [(1, 0), (4, 0)],
    "alie": [(1, 0), (4, 0), (12, 0)],
    "dissensus": [(0.5, 0), (1.5, 0)],
    **{attack: [(1, 0)] for attack in ("mimic", "huge", "nan")},
}
HARD: Sweep = {
    "ascent": [(0.7, 0), (1, 0), (1.2, 0), (3, 0)],
    "centred-ascent": [(1, 0), (0.5, 0.35), (1, 0.7)],
    **{attack: [(1, 0)] for attack in ("anchor", "label-flip", "adaptive")},
}
TIMED: Sweep = {
    **{f"{attack} start=-15": [(3, 0)] for attack in ("one-class", "one-site", "centred-ascent")},
    "stories start=-60": [(2, 0)],
    "one-class start=45 lasts=5 every=50": [(2, 0)],
    "one-site": [(1, 0)],
    "anchor lag=8": [(1, 0)],
}
FIELD = ["scclip", "scclip-oracle", "cs+", "rfa", "ios", "ubar", "trimmed-mean", "median", "krum", "rfa/nnm"]


def complete(nodes: int) -> list[str]:
    return [f"network.nodes={nodes}", "network.topology=complete", "attack.nodes=1", "aggregation={}"]


GROUPS = {
    "30 nodes, 5 attackers": [],
    "30 nodes, 10 attackers, δ 0.4": ["attack.nodes=10", "aggregation.delta_max=0.4"],
    **{f"{nodes} nodes, 1 attacker": complete(nodes) for nodes in (10, 6, 4, 3)},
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
        overrides += [f"attack.{each}" for each in f"kind={attack} strength={strength} noise={noise}".split()]
        return runfile.load(self._run_file, [*overrides, "training.mixing_rounds=0", "training.evaluate_every=1000"])

    def scores(
        self, settings: list[str], rule: str, points: Sequence[Point], seeds: Sequence[int]
    ) -> dict[Point, float]:
        runs = {(each, seed): self.run(settings, rule, *each, seed) for each, seed in product(points, seeds)}
        outcomes = grid.play(runs, self._cache)
        return {each: fmean(outcomes[each, seed].accuracy for seed in seeds) for each in points}

    def table(self, groups: dict[str, list[str]], rules: Sequence[str], sweep: Sweep) -> None:
        """The first rule is the bound."""
        rows = []
        for group, settings in groups.items():
            scores = [self.scores(settings, rule, points_of(sweep), self._seeds) for rule in rules]
            for rule, each in zip(rules, scores, strict=True):
                worst = [min(each[attack, point] for point in sweep[attack]) for attack in sweep]
                gap = min(scores[0].values()) - min(worst)
                rows.append([group, rule, *(f"{score:.1f}" for score in worst), f"{gap:z.1f}"])
        print(grid.table(["Group", "Rule", *sweep, "Worst gap"], rows), flush=True)

    def ranking(self, settings: list[str], rivals: Sequence[str], sweep: Sweep, scouting: list[str]) -> None:
        """`rtc+` at its worst, and each rival under the first attack that brings it lower, which can only flatter it.

        A rival meets the attacks in the order of the harm that they do it under `scouting`, on one seed.
        """
        points = points_of(sweep)
        bound = min(self.scores(settings, "oracle", points, self._seeds).values())
        found = {"rtc+": self.scores(settings, "rtc+", points, self._seeds)}
        for rule in rivals:
            scouted, found[rule] = self.scores(scouting, rule, points, self._seeds[:1]), {}
            for each in sorted(points, key=scouted.__getitem__):
                found[rule] |= self.scores(settings, rule, [each], self._seeds)
                if found[rule][each] < min(found["rtc+"].values()):
                    break
        rows = []
        for rule, scores in found.items():
            (attack, point), accuracy = min(scores.items(), key=itemgetter(1))
            rows.append([rule, f"{attack} × {point[0]}", f"{accuracy:.1f}", f"{bound - accuracy:z.1f}"])
        print(grid.table(["Rule", "Worst attack", "Accuracy", "Gap"], rows), flush=True)


def points_of(sweep: Sweep) -> list[Point]:
    return [(attack, point) for attack in sweep for point in sweep[attack]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("tables", nargs="+", choices=["calm", "hard", "field", "cnn"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[51, 52, 53])
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    bench = Bench(options.run_file, options.seeds, options.cache)
    if "calm" in options.tables:
        bench.table(CALM, ["mean", "rtc+", "rtc"], {"none": [(1, 0)]})
    if "hard" in options.tables:
        for group, settings in GROUPS.items():
            bench.table({group: settings}, ["oracle", "rtc+"], PAPER | HARD | TIMED)
            bench.ranking(settings, ["rtc"], PAPER | HARD, scouting=settings)
    if "field" in options.tables:
        bench.ranking([], ["rtc", *FIELD], PAPER, scouting=[])
    if "cnn" in options.tables:
        bench.ranking(["task.model=cnn"], ["rtc", *FIELD], PAPER, scouting=[])


if __name__ == "__main__":
    main()
