"""Every feature, through the interface that users call: `python benchmarks/breadth.py SCENARIOS [GROUP...]`.

SCENARIOS is the folder of speed.toml and byzantine.toml. Each case is run once.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import torch
from harness import PHALANX, Memory, execute, faults, sites, slowest, summary
from speed import Network, separately
from workload import NODES

import phalanx
from phalanx.aggregation import RULES
from phalanx.learning.algorithms import ALGORITHMS
from phalanx.training.agent_factory import METHODS

SHAPES = Path(__file__).with_name("shapes.py").resolve()
SCENARIOS = Path(sys.argv[1]).resolve()
SPEED, BYZANTINE = SCENARIOS / "speed.toml", SCENARIOS / "byzantine.toml"
CALM = ["attack.kind=none", "training.evaluate_every=1000"]
M = ["task.options.size=M", "rounds=100"]
Cases = Iterator[tuple[str, str]]


def pace(run_file: Path, *overrides: str, command: str = "cluster") -> str:
    return f"{summary(run_file, *overrides, command=command)['rounds_per_second']:.3g} rounds/s"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return median(once() for _ in range(repeats))


def scale() -> Cases:
    for nodes, shape in ((4, "ring"), (30, "ring"), (9, "complete"), (17, "complete")):
        overrides = f"network.nodes={nodes}", f"network.topology={shape}", "rounds=200"
        yield f"S, {nodes} nodes, {shape}", pace(SPEED, *overrides)
    yield (
        "CNN on MNIST, 4 nodes",
        pace(BYZANTINE, *CALM, "task.model=cnn", "network={}", "aggregation={}", "rounds=100"),
    )
    yield "1,000 small tensors, 4 nodes", pace(SPEED, f'task={{name="{SHAPES}:many_tensors"}}', "rounds=40")


def huge() -> Cases:
    memory = Memory()
    run = summary(SPEED, f'task={{name="{SHAPES}:huge"}}', "network.nodes=3", "rounds=6", memory=memory)
    yield "100M parameters, 3 nodes", f"{run['rounds_per_second']:.2g} rounds/s, {memory.largest:,.0f} MB a node"


def interfaces() -> Cases:
    for size, rounds in (("S", 1000), ("M", 100)):
        overrides = [f"task.options.size={size}", f"rounds={rounds}"]
        yield f"`cluster`, {size}", pace(SPEED, *overrides)
        yield f"`run`, {size}", f"{separately(Network(None), SPEED, overrides):.3g} rounds/s"
        with tempfile.TemporaryDirectory() as name:
            (run_file := Path(name) / "run.toml").write_text(sites(Path(name), Network(None).addresses()[:NODES]))
            loops = ([sys.executable, SHAPES, run_file, f"node-{index}", size, rounds] for index in range(NODES))
            yield f"`join`, {size}", f"{slowest(execute(*loops)):.3g} rounds/s"
        yield f"`simulate`, {size}", pace(SPEED, *overrides, command="simulate")


def options() -> Cases:
    for setting in (
        "seed=0",
        "fill_in.method=drop",
        "fill_in.method=ibe",
        "checkpoint.every=1",
        "network.codec=float32",
    ):
        yield f"M, `{setting}`", pace(SPEED, *M, setting)
    for algorithm in ALGORITHMS:
        yield f"S, `{algorithm}`", pace(SPEED, "rounds=300", f"training.algorithm={algorithm}")


def rules() -> Cases:
    torch.set_num_threads(1)
    for size in (1000, 1_000_000):
        own, neighbours, weights = torch.randn(size), torch.randn(16, size), torch.full((16,), 1 / 17)
        for rule in [each for each in RULES if each != "ubar"]:  # It needs a loss, which `aggregate` has not got.
            work = partial(phalanx.aggregate, own, neighbours, weights, rule)
            yield f"`{rule}`, 16 × {size:,}", f"{1000 * seconds(work, 9):.3g} ms"


def fill_in() -> Cases:
    kill = faults({"kind": "kill", "node": "node-1", "round": 10})
    for model in ("mlp", "cnn"):
        for method in METHODS:
            overrides = f"task.model={model}", f"fill_in.method={method}", "network={}", "aggregation={}", kill
            run = summary(BYZANTINE, *CALM, *overrides, "rounds=50", "training.lr=0.05", command="simulate")
            assert any(event["kind"] == "agent-started" for event in run["events"]), f"no agent by {method}"
            yield f"`{method}`, MNIST {model}", f"{run['longest_round_seconds']:.2f} s to make an agent"


def tables() -> Cases:
    for rows in (1000, 250_000, 1_000_000):
        rng = np.random.default_rng(0)
        columns = {f"number {index}": rng.normal(size=rows).round(3) for index in range(16)}
        columns |= {name: rng.choice(["north", "south", "east", "west"], rows) for name in ("a", "b", "c", "label")}
        with tempfile.TemporaryDirectory() as name:
            pl.DataFrame(columns).write_csv(Path(name) / "rows.csv")
            (run_file := Path(name) / "run.toml").write_text('task = {name="csv", data="rows.csv", label="label"}')
            memory = Memory()
            took = seconds(partial(execute, [*PHALANX, "check", run_file], memory=memory))
            yield f"`check`, CSV of {rows:,} × 20", f"{took:.1f} s, {memory.largest:,.0f} MB"


def start() -> Cases:
    yield "`--help`", f"{seconds(partial(execute, [*PHALANX, '--help']), 9):.2f} s"
    for nodes in (4, 30):
        memory = Memory()
        took = seconds(partial(summary, BYZANTINE, *CALM, f"network.nodes={nodes}", "rounds=1", memory=memory))
        yield f"`cluster`, {nodes} nodes, one round", f"{took:.1f} s, {memory.total:,.0f} MB in all"


GROUPS = {each.__name__: each for each in (start, interfaces, scale, options, rules, fill_in, tables, huge)}

if __name__ == "__main__":
    for group in sys.argv[2:] or GROUPS:
        for case, result in GROUPS[group]():
            print(f"| {case} | {result} |", flush=True)
