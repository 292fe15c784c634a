"""Playing a simulated run from start to end, and writing what a cluster would."""

import math
import time
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path

import torch

from phalanx.daemon.process import tune_allocator
from phalanx.learning.algorithms.private import Private
from phalanx.learning.evaluation import PROGRESS_ROWS
from phalanx.protocol.work import Event
from phalanx.run.config import Run
from phalanx.store import results
from phalanx.store.ledger import Ledger
from phalanx.store.results import Result
from phalanx.store.telemetry import Journal, Timing
from phalanx_cluster.progress import Display
from phalanx_cluster.record import Record, claim
from phalanx_cluster.simulator.world import World


def main(run: Run, folder: Path) -> None:
    tune_allocator()
    torch.set_num_threads(1)  # Sums then have one order on every machine, and small models run no slower.
    record = Record(run)
    display = Display(record)

    def note(node: str, event: Event) -> None:
        record.add_event(node, event)
        display.event(node, event)

    world = World(run, note)
    claim(folder, resume=False)
    display.warn_of_budgets()
    with display.showing():
        _play(world, record, display.refresh)
    for name, node in record.nodes.items():
        if node.result:
            results.write(folder / name, run, world.seats[name].trainer.node, node.result)
        (folder / name).mkdir(exist_ok=True)
    journals = {name: Journal(folder / name, name, run.telemetry.tensorboard) for name in run.honest}
    for values in record.metrics:
        journals[values["node"]].metrics(values)
    record.write(folder)
    display.conclude(folder)


def simulate(run: Run) -> Record:
    """Play `run` and write nothing."""
    record = Record(run)
    _play(World(run, record.add_event), record, lambda: None)
    return record


def _play(world: World, record: Record, show: Callable[[], None]) -> None:
    run, timing = world.run, Timing()
    for round in takewhile(lambda round: round <= world.horizon.last_round, count()):
        for fault in run.faults:
            if fault.round == round:
                record.add_fault(fault, round)
        timing.resume(time.perf_counter())
        world.play(round)
        timing.lap("step", time.perf_counter())
        if round < run.rounds:
            timing.end_round(1)
        evaluating = round + 1 < run.rounds and results.evaluation_due(run, round, round + 1)
        for name, node in record.nodes.items():
            if world.plan.down(name):
                node.state = "killed"
                continue
            node.state, node.round = "training", min(round + 1, run.rounds)
            if evaluating and name in world.honest:
                record.add_metrics(name, results.measure(world.seats[name].trainer.node, round + 1, PROGRESS_ROWS)[1])
        show()
    for name, node in list(record.nodes.items()):
        if node.state == "training" and name in world.honest:
            record.add_result(name, _conclude(world, record, name, timing))
        elif node.state == "training":
            node.state = "finished"


def _conclude(world: World, record: Record, name: str, timing: Timing) -> Result:
    run, node, epsilon = world.run, world.seats[name].trainer.node, None
    score, values = results.measure(node, run.rounds, math.inf)
    record.add_metrics(name, values)
    if isinstance(node.learner, Private):
        ledger = Ledger(node.learner, None)
        for _ in range(node.learner.position // node.learner.steps):
            ledger.spend()
        epsilon = ledger.close()
    alone = results.alone(run, name)
    return Result(
        "finished", run.rounds, score, alone, node.disagreement, epsilon, timing.rounds_per_second, timing.longest
    )
