"""Many simulated runs, on every core, each done only once however often the command is interrupted."""

import hashlib
import json
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import TypeVar

import torch

import phalanx
import phalanx_cluster
from phalanx import tasks
from phalanx.daemon.process import tune_allocator
from phalanx.run.config import Run
from phalanx.store import files
from phalanx_cluster.processes import usable_cores
from phalanx_cluster.simulator.runner import simulate

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Outcome:
    accuracy: float
    """The final mean over honest nodes, in percent."""
    curve: list[tuple[int, float]]
    agents: int


def play(runs: Mapping[K, Run], folder: Path) -> dict[K, Outcome]:
    """Each run's outcome. `folder` remembers them under a digest of the run's settings and of Phalanx's own code."""
    sources = sorted(path for each in (phalanx, phalanx_cluster) for path in Path(each.__path__[0]).rglob("*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()
    paths = {
        key: folder / f"{hashlib.sha256(code + run.model_dump_json().encode()).hexdigest()[:24]}.json"
        for key, run in runs.items()
    }
    missing = {path: runs[key] for key, path in paths.items() if not path.exists()}
    if missing:
        torch.set_num_threads(1)
        tune_allocator()
        for run in {(run.task.name, run.task.data): run for run in missing.values()}.values():
            tasks.preload(run)
        with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
            for done, _ in enumerate(pool.imap_unordered(_play_one, missing.items()), 1):
                if 20 * done // len(missing) > 20 * (done - 1) // len(missing):
                    print(f"{done} of {len(missing)} runs done", file=sys.stderr)
    return {key: Outcome(**json.loads(path.read_bytes())) for key, path in paths.items()}


def _play_one(job: tuple[Path, Run]) -> None:
    path, record = job[0], simulate(job[1])
    by_round = defaultdict(list)
    for values in record.metrics:
        by_round[values["round"]].append(100 * values["accuracy"])
    curve = [(round, fmean(scores)) for round, scores in sorted(by_round.items())]
    agents = sum(event["kind"] == "agent-started" for event in record.events)
    files.write_json(path, {"accuracy": curve[-1][1], "curve": curve, "agents": agents})


def spread(outcomes: Iterable[Outcome]) -> str:
    scores = [outcome.accuracy for outcome in outcomes]
    return f"{fmean(scores):.1f} ± {pstdev(scores):.1f}" if len(scores) > 1 else f"{scores[0]:.1f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
