"""Seconds to a target on throttled links, beside Flower and torchft. Needs root, for network namespaces.

    python benchmarks/time_to_accuracy.py RUN.toml CASE --rivals PYTHON --steps STEPS

A case in rivals.toml gives the sites, their uplinks, the target and each rival's tuned settings. Every site is a
process with one torch thread, and a server's own link has no limit. The clock runs from the first link to the final
model. Imports, loading the data and evaluation are not on it.

PYTHON can import phalanx and has `flwr`, `torchft` and `opentelemetry-sdk==1.39.*`, with which torchft 0.2 loads.
Flower needs an older protobuf than Phalanx does, so they cannot share an environment.
"""

import argparse
import json
import sys
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness import PHALANX, execute, settings, sites
from judge import Judge, describe, shortfall
from rival_site import Job, Rival
from wan import Wan

from phalanx.learning.evaluation import Score
from phalanx.run import runfile

HERE = Path(__file__).parent
ON_HOST = "env", "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1"
KEEP_MEMORY = f"MALLOC_MMAP_THRESHOLD_={2**25}", f"MALLOC_TRIM_THRESHOLD_={2**31 - 1}"
"""Phalanx tells glibc to keep freed buffers, so the rivals get the same."""
NO_EVALUATION = f"training.evaluate_every={2**30}"
Outcome = tuple[float, list[Score]]
"""The seconds, and the score of each final model."""


def phalanx(run_file: Path, overrides: list[str], wan: Wan, folder: Path) -> Outcome:
    addresses = [f"{address}:7000" for address in wan.addresses[:-1]]
    words = [*ON_HOST, *PHALANX, "run", run_file, *settings(NO_EVALUATION, *overrides, sites(folder, addresses))]
    execute(*(wan.on(i, *words, "--as", f"node-{i}", "--out", folder / str(i)) for i in range(len(addresses))))
    results = [json.loads((folder / str(i) / "result.json").read_text()) for i in range(len(addresses))]
    return max(each["seconds"] for each in results), [Score(**each["score"]) for each in results]


def other(
    python: str, run_file: Path, overrides: list[str], rival: Rival, judge: Judge, wan: Wan, folder: Path
) -> Outcome:
    job = Job(folder, str(run_file), overrides, wan.addresses, rival)
    job.save()
    program = HERE / ("rival_diloco.py" if rival.system == "DiLoCo" else "rival_flower.py")
    execute(*(wan.on(rank, *ON_HOST, *KEEP_MEMORY, python, program, folder, rank) for rank in range(job.sites + 1)))
    return job.seconds(), [judge.score(job.model())]


def table(outcomes: dict[str, list[Outcome]], carried: dict[str, int], target: dict[str, float]) -> None:
    """A system's score is its worst, over the sites and the repeats."""
    seconds = {name: [time for time, _ in each] for name, each in outcomes.items()}
    print("| System | Seconds | Range | Final score | MB carried | Phalanx is sooner by |\n|---|---|---|---|---|---|")
    worst = {
        name: max((score for _, scores in each for score in scores), key=partial(shortfall, target=target))
        for name, each in outcomes.items()
    }
    met = {name for name, score in worst.items() if shortfall(score, target) <= 0}
    for name, each in seconds.items():
        ratio = f"{median(each) / median(seconds['Phalanx']):.2f}×" if {name, "Phalanx"} <= met else "–"
        score = describe(worst[name], target) + ("" if name in met else ", short of the target")
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"| {name} | {median(each):.1f} | {spread} | {score} | {carried[name] / 1e6:.0f} | {ratio} |")


def main() -> None:
    cases = tomllib.loads((HERE / "rivals.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rivals", metavar="PYTHON", help="Left out, only Phalanx runs.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Which of Phalanx and the case's rivals to run.")
    parser.add_argument("--steps", type=int, help="For Phalanx, in place of the run file's.")
    parser.add_argument("--sites", type=int, help="In place of the case's.")
    parser.add_argument("--link", nargs=2, type=float, metavar=("MBIT/S", "SECONDS"), help="In place of the case's.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="For every system.")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    case = cases[options.case]
    count, (megabits, delay) = options.sites or case["sites"], options.link or (case["megabits"], case["delay"])
    overrides = [*options.set, f"network.nodes={count}"]
    # Building the task here first also downloads a pretrained model, which the hosts cannot do.
    judge = Judge(runfile.load(options.run_file, overrides))
    steps = [f"steps={options.steps}"] if options.steps else []
    contenders: dict[str, Callable[[Wan, Path], Outcome]] = {
        "Phalanx": partial(phalanx, options.run_file, overrides + steps)
    }
    for name, tuned in case["rivals"].items() if options.rivals else ():
        contenders[name] = partial(other, options.rivals, options.run_file, overrides, Rival(**tuned), judge)
    if unknown := set(options.only or ()) - set(contenders):
        parser.error(f"--only takes {', '.join(contenders)}, not {', '.join(unknown)}; a rival needs --rivals")
    outcomes: dict[str, list[Outcome]] = {name: [] for name in options.only or contenders}
    carried = {}
    for name in [*outcomes] * options.repeats:
        # Fresh hosts remember nothing of an earlier run's TCP windows. Large packets spare the router's core.
        with Wan(count + 1, delay, megabits=[megabits] * count + [None], mtu=9000) as wan:
            with tempfile.TemporaryDirectory() as folder:
                outcomes[name].append(contenders[name](wan, Path(folder)))
            carried[name] = wan.carried
        print(f"{name}: {outcomes[name][-1][0]:.1f} s", file=sys.stderr)
    table(outcomes, carried, case["target"])


if __name__ == "__main__":
    main()
