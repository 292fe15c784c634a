"""Rounds per second beside the baselines, interleaved: `python benchmarks/speed.py SPEED.toml`."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Memory, execute, summary

ROUNDS = {"S": 2000, "M": 200, "L": 25}
Contender = Callable[[str, int, Memory | None], float]


def script(python: str, name: str) -> Contender:
    def run(size: str, rounds: int, memory: Memory | None) -> float:
        output = execute([python, Path(__file__).with_name(name), size, rounds], memory)
        return float(json.loads(output.splitlines()[-1])["rounds_per_second"])

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--sizes", default="SML")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def phalanx(size: str, rounds: int, memory: Memory | None) -> float:
        run = summary(options.run_file, f"task.options.size={size}", f"rounds={rounds}", memory=memory)
        return float(run["rounds_per_second"])

    contenders = {"Phalanx": phalanx, "gloo": script(sys.executable, "gloo.py")}
    print("| Size | System | Rounds/s, median | Range | Phalanx is |\n|---|---|---|---|---|")
    for size in options.sizes:
        paces: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.repeats):
            for name, run in contenders.items():
                paces[name].append(run(size, ROUNDS[size], None))
        for name, each in paces.items():
            ratio = median(paces["Phalanx"]) / median(each)
            print(
                f"| {size} | {name} | {median(each):.4g} | {min(each):.4g} to {max(each):.4g} | {ratio:.2f}× |",
                flush=True,
            )


if __name__ == "__main__":
    main()
