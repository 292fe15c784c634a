"""`phalanx check`: find what would go wrong before a run does."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from phalanx.commands.dry_run import rehearse, stage
from phalanx.learning import batches
from phalanx.learning.learner import Learner
from phalanx.protocol import forecast
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store.folder import reseeds
from phalanx.store.telemetry import duration
from phalanx.training.same_start import SameStart
from phalanx.training.trainer import make_learner

TIMED_ROUNDS, TIMED_SECONDS = 30, 2.0


def learner(run: Run, name: str, folder: Path | None = None) -> Learner:
    with stage(name, "building the task", "call its function in plain Python for the whole traceback"):
        return make_learner(run, name, reseed=reseeds(folder))


def tasks_agree(run: Run) -> Iterator[str]:
    """Rehearsals for every node of a run on this machine."""
    start, counts = SameStart(), {}
    for name in run.honest:
        each = learner(run, name)
        start.require(name, each)
        counts[name] = batches.rows(each.task.train)
        yield from rehearse(run, each, name)
    yield from too_heavy(run.with_counted(counts))


def too_heavy(run: Run) -> Iterator[str]:
    weights = topology.build(run).weights
    for name, share in weights.too_heavy().items() if weights else ():
        yield (
            f"{name} holds {share:.0%} of the rows, which is too much to be defended against: if it lies, the model "
            'can be ruined. aggregation.weights = "equal" would defend against it, at a cost in accuracy.'
        )


def time_needed(run: Run, learner: Learner, link: forecast.Link) -> str:
    """From a few steps on this machine, which every site's is taken to be like."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < TIMED_ROUNDS and sum(times) < TIMED_SECONDS):
        began = time.perf_counter()
        learner.step(len(times))
        times.append(time.perf_counter() - began)
    step, graph = median(times) / learner.steps, topology.build(run)
    seconds, choice = forecast.estimate(run, graph, len(learner.model), step, learner.steps, link)
    chosen = f", with {choice.local_steps} steps a round and {choice.codec}" if choice else ""
    return f"With steps of {1000 * step:.3g} ms and {link.megabits:g} Mbit/s it takes {duration(seconds)}{chosen}."
