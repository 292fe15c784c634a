"""What local steps at few bits cost in accuracy, in the simulator: `python benchmarks/local_steps.py TABLE...`."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import phalanx
from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate

SEEDS = (11, 12, 13)
SORTED = {"name": "digits", "model": "mlp", "partition": "sorted"}
ATTACKS = ("ipm", "alie", "dissensus", "anchor", "ascent", "centred-ascent")
STEPS, LOCAL_STEPS = 600, 30


def adamw_digits(node: phalanx.NodeInfo) -> phalanx.Task:
    images, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    images, tested = images.float() / 16, torch.arange(len(labels)) % 4 == 1
    own = ~tested & (labels * node.count // 10 == node.index)
    return phalanx.Task(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        TensorDataset(images[own], labels[own]),
        TensorDataset(images[tested], labels[tested]),
        optimizer=torch.optim.AdamW,
    )


def pooled(seed: int, rows: int) -> float:
    """Plain PyTorch on all the rows."""
    torch.manual_seed(seed)
    task = adamw_digits(phalanx.NodeInfo("pooled", 0, 1))
    assert isinstance(task.train, TensorDataset) and isinstance(task.test, TensorDataset)
    optimizer = torch.optim.AdamW(task.model.parameters())
    for _ in range(STEPS):
        inputs, labels = task.train[torch.randint(len(task.train), (rows,))]
        optimizer.zero_grad()
        task.loss(task.model(inputs), labels).backward()
        optimizer.step()
    inputs, labels = task.test.tensors
    return float((task.model(inputs).argmax(1) == labels).float().mean())


def simulated(
    seed: int, nodes: int = 5, codec: str = "int2", steps: int = STEPS, training: Any = None, **sections: Any
) -> float:
    training = {"local_steps": LOCAL_STEPS, "evaluate_every": 10**6} | (training or {})
    document = {"seed": seed, "rounds": steps // training["local_steps"], "task": SORTED, "training": training}
    run = Run.model_validate(document | {"network": {"nodes": nodes, "codec": codec}} | sections)
    return float(simulate(run).summary()["accuracy"]["mean"])


ADAMW = partial(simulated, task={"name": f"{__file__}:adamw_digits"})
LONG = partial(simulated, nodes=10, steps=1800, training={"lr": 0.3})
LOST = [{"kind": "kill", "node": f"node-{index}", "round": 8} for index in (2, 5, 8)]
TABLES: dict[str, dict[str, Callable[[int], float]]] = {
    "codecs": {"int8, no momentum": partial(simulated, codec="int8", training={"outer_momentum": 0.0})}
    | {codec: partial(simulated, codec=codec) for codec in ("int8", "int4", "int2", "int1")},
    "adamw": {
        "pooled, 32 rows": partial(pooled, rows=32),
        "pooled, 160 rows": partial(pooled, rows=160),
        "1 step, own moments": partial(ADAMW, codec="int8", training={"local_steps": 1, "share_moments": False}),
        "1 step": partial(ADAMW, codec="int8", training={"local_steps": 1}),
        "30 steps, own moments": partial(ADAMW, training={"share_moments": False}),
        "30 steps": ADAMW,
    },
    "liars": {"none": simulated} | {kind: partial(simulated, nodes=6, attack={"kind": kind}) for kind in ATTACKS},
    "fill-in": {
        "nobody lost": LONG,
        "drop": partial(LONG, faults=LOST, fill_in={"method": "drop"}),
        "prototype": partial(LONG, faults=LOST),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    torch.set_num_threads(1)
    for table in parser.parse_args().tables:
        for name, measure in TABLES[table].items():
            scores = [100 * measure(seed) for seed in SEEDS]
            print(f"{table}, {name}: {fmean(scores):.1f} ({', '.join(f'{each:.1f}' for each in scores)})", flush=True)


if __name__ == "__main__":
    main()
