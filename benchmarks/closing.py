"""What the closing adds to a run on throttled links, beside one exchange. Needs root, for network namespaces.

    python benchmarks/closing.py RUN.toml [KEY=VALUE ...]

Four sites each have an uplink of 20 Mbit/s and 25 ms of delay each way.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import execute, sites
from wan import Wan

from phalanx.daemon import process, site
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.node import Node
from phalanx.protocol.work import ENDLESS
from phalanx.run.fields import Phase
from phalanx.store.results import Result

SITES = 4


class Stopwatch(Hooks):
    def __init__(self) -> None:
        self.times: dict[str, float] = {}
        self.exchanges: list[float] = []

    def phase(self, round: int, phase: Phase) -> None:
        self.times[phase] = time.perf_counter()
        if phase == "mix" and round < ENDLESS:
            self.exchanges.append(self.times["mix"] - self.times["step"])

    def concluded(self, result: Result) -> None:
        self.times["end"] = time.perf_counter()


def one_site(run_file: Path, name: str, folder: Path, overrides: list[str]) -> None:
    here, watch = site.load(run_file, name, overrides, folder=folder), Stopwatch()
    process.tune_allocator()
    result = process.serve(lambda: Node(here.run, here.identity, here.folder, watch), here.listen)
    times = watch.times
    figures = {
        "the whole run": result.seconds,
        "one exchange with no steps": watch.exchanges[-1],
        "from the last mix to the agreed model": times["sign"] - times["mix"],
        "from the last mix to the receipt on disk": times["score"] - times["mix"],
        "from the last mix to the verdict, with the final evaluation": times["end"] - times["mix"],
        "models lent": float("lend" in times),
    }
    (folder / "figures.json").write_text(json.dumps({"model": result.model, "figures": figures}))


def main(run_file: str, overrides: list[str]) -> None:
    with Wan(SITES, 0.025, megabits=[20] * SITES, mtu=9000) as wan, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keys = [
            *overrides,
            f"training.evaluate_every={2**30}",
            sites(folder, [f"{each}:7000" for each in wan.addresses]),
        ]
        program = "env", "OMP_NUM_THREADS=1", sys.executable, __file__, "--site", run_file
        execute(*(wan.on(index, *program, f"node-{index}", folder / str(index), *keys) for index in range(SITES)))
        found = [json.loads((folder / str(index) / "figures.json").read_text()) for index in range(SITES)]
    print(
        f"Different models: {len({each['model'] for each in found})}\n\n| Seconds | Median site | Most |\n|---|---|---|"
    )
    for title in found[0]["figures"]:
        values = [each["figures"][title] for each in found]
        print(f"| {title} | {median(values):.2f} | {max(values):.2f} |")


if __name__ == "__main__":
    if sys.argv[1] == "--site":
        one_site(Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]), sys.argv[5:])
    else:
        main(sys.argv[1], sys.argv[2:])
