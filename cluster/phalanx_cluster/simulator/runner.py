"""Playing a simulated run from start to end, and writing what a cluster would."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from phalanx.daemon.process import tune_allocator
from phalanx.learning.algorithms.private import Private
from phalanx.learning.evaluation import PROGRESS_ROWS
from phalanx.protocol.forecast import Link
from phalanx.protocol.work import Event
from phalanx.run.config import Run
from phalanx.store import results, scores, verdict
from phalanx.store.ledger import Ledger
from phalanx.store.model_file import Contents
from phalanx.store.results import Result
from phalanx.store.telemetry import Journal, Timing
from phalanx_cluster.progress import Display
from phalanx_cluster.record import Record, claim
from phalanx_cluster.simulator import ending
from phalanx_cluster.simulator.world import World


def main(run: Run, folder: Path, link: Link | None = None) -> int:
    """Returns the exit status."""
    tune_allocator()
    torch.set_num_threads(1)  # Sums then have one order on every machine, and small models run no slower.
    record = Record(run)
    display = Display(record)

    def note(node: str, event: Event) -> None:
        record.add_event(node, event)
        display.event(node, event)

    world = World(run, note, link)
    claim(folder, resume=False)
    display.warn_of_budgets()
    with display.showing():
        outcomes = _play(world, record, display.refresh)
    for name, node in record.nodes.items():
        learner = world.seats[name].trainer.learner
        if node.result and node.result.model:
            Contents(learner, results.origin(run, learner)).write(folder / name / results.MODEL, outcomes[name].file)
        elif node.result:
            results.write_failure(folder / name, learner)
        if node.result:
            results.write(folder / name, node.result)
        (folder / name).mkdir(exist_ok=True)
    journals = {name: Journal(folder / name, name, run.telemetry.tensorboard) for name in run.honest}
    for values in record.metrics:
        journals[values["node"]].metrics(values)
    record.write(folder)
    display.conclude(folder)
    return record.exit_status()


def simulate(run: Run, link: Link | None = None) -> Record:
    """Play `run` and write nothing. With no mixing rounds it scores each node's own model, as the papers do."""
    record = Record(run)
    _play(World(run, record.add_event, link), record, lambda: None, own_models=run.training.mixing_rounds == 0)
    return record


def _play(
    world: World, record: Record, show: Callable[[], None], own_models: bool = False
) -> dict[str, ending.Outcome]:
    run, timing, done, choices = world.run, Timing(), 0, []
    timing.resume(time.perf_counter())
    while step := world.play():
        timing.lap("step", time.perf_counter())
        for fault in run.faults:
            if fault.round == step.round:
                record.add_fault(fault, step.round)
        choices += [step.choice.model_dump()] if step.choice else []
        if step.round < step.horizon:
            timing.end_round(1)
        round, cadence = min(step.round + 1, world.horizon.own), world.course.cadence
        before, done = done, cadence.position if cadence else round
        evaluating = done < run.length and results.evaluation_due(run, before, done)
        for name, node in record.nodes.items():
            if world.plan.down(name):
                node.state = "killed"
                continue
            node.state, node.round, node.done = "training", round, done
            if evaluating and name in world.honest:
                values = results.measure(world.seats[name].trainer.node, round, PROGRESS_ROWS)[1]
                record.add_metrics(name, values | ({"step": done} if cadence else {}))
        show()
        timing.resume(time.perf_counter())
        if world.diverged:
            break
    alive = [name for name, node in record.nodes.items() if node.state == "training"]
    honest = [name for name in alive if name in world.honest]
    outcomes = {} if own_models else ending.close(world, record, honest)
    scored = {name: replace(_conclude(world, record, name, timing), cadence=choices) for name in honest}
    for name in alive:
        record.nodes[name].state = "finished"
    for name in scored.keys() - outcomes.keys():
        record.add_result(name, scored[name])
    for name, (judgement, _, seals) in outcomes.items():
        result = scored[name]
        if judgement.verdict != "failed":
            remarks = verdict.interruptions(seals)
            result = replace(result, model=seals[name].model, run_file=run.digest, signers=[*seals], remarks=remarks)
        heard = {site: scores.told(run, scored[site].score) for site in seals}
        record.add_result(name, results.conclude(result, judgement, heard, name))
    return outcomes


def _conclude(world: World, record: Record, name: str, timing: Timing) -> Result:
    run, node, epsilon = world.run, world.seats[name].trainer.node, None
    round = min(world.course.round, world.horizon.own)
    score, values = results.measure(node, round, math.inf)
    record.add_metrics(name, values)
    if isinstance(node.learner, Private):
        ledger = Ledger(node.learner, None)
        for _ in range(node.learner.position):
            ledger.spend(1)
        epsilon = ledger.close()
    alone = results.alone(run, name)
    return Result(
        "diverged" if world.diverged else "finished",
        round,
        score,
        alone,
        node.disagreement,
        epsilon,
        timing.rounds_per_second,
        timing.longest,
        steps=run.steps,
        seconds=world.seconds or None,
        site=name,
        members=run.members,
        classes=scores.class_names(node.learner.task),
    )
