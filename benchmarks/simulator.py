"""The simulator beside a plain PyTorch loop over nodes: `python benchmarks/simulator.py BYZANTINE.toml`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader

from phalanx import tasks
from phalanx.daemon.process import tune_allocator
from phalanx.run import runfile, topology
from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate

COMMON = ["attack.kind=none", "rounds=50", "training.mixing_rounds=0", "training.evaluate_every=1000"]
PUBLISHED = ["aggregation.rule=rtc", "network.codec=float32"]


def plain_loop(run: Run) -> float:
    """Rounds per second of momentum SGD and the published rule, written as a paper's own code would be."""
    graph, training = topology.build(run), run.training
    nodes = {name: tasks.build(run, name) for name in run.members}
    loaders = {name: iter(DataLoader(each.train, training.batch_size, shuffle=True)) for name, each in nodes.items()}  # type: ignore[arg-type]
    optimizers = {
        name: torch.optim.SGD(task.model.parameters(), training.lr, training.momentum, dampening=training.momentum)
        for name, task in nodes.items()
    }
    began = time.perf_counter()
    for _ in range(run.rounds):
        halves = {}
        for name, task in nodes.items():
            inputs, targets = next(loaders[name])
            optimizers[name].zero_grad()
            task.loss(task.model(inputs), targets).backward()
            optimizers[name].step()
            halves[name] = parameters_to_vector(task.model.parameters()).detach()
        for name, task in nodes.items():
            offsets = torch.stack([halves[other] - halves[name] for other in graph.neighbours[name]])
            distances, delta = offsets.norm(dim=1), graph.budget(name)
            kept = distances.argsort(descending=True)[int(delta / graph.weight) :]
            tau = (graph.weight * distances[kept].square().sum() / delta).sqrt()
            clipped = offsets[kept] * (tau / distances[kept]).clamp(max=1)[:, None]
            vector_to_parameters(halves[name] + graph.weight * clipped.sum(dim=0), task.model.parameters())
    return run.rounds / (time.perf_counter() - began)


def simulator(run: Run) -> float:
    return float(simulate(run).summary()["rounds_per_second"])


def main(run_file: Path) -> None:
    tune_allocator()
    torch.set_num_threads(1)
    regular = ["network.topology=regular", "network.degree=8"]
    cases: dict[str, tuple[Callable[[Run], float], list[str]]] = {
        "plain loop, `rtc`, float32": (plain_loop, PUBLISHED),
        "simulator, `rtc`, float32": (simulator, PUBLISHED),
        "simulator, defaults": (simulator, []),
        "simulator, 30 nodes of degree 8": (simulator, regular),
        "simulator, 300 nodes of degree 8": (simulator, [*regular, "network.nodes=300", "rounds=12"]),
    }
    runs = [[play(runfile.load(run_file, COMMON + overrides)) for play, overrides in cases.values()] for _ in range(5)]
    for case, paces in zip(cases, zip(*runs, strict=True), strict=True):
        print(f"| {case} | {median(paces):.3g} rounds/s |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
