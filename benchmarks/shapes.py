"""Tasks of awkward shapes, on random data. As a script, a loop that joins: `shapes.py RUN.toml NAME SIZE ROUNDS`."""

import sys
import time

import torch
import workload
from torch import nn
from torch.utils.data import TensorDataset

import phalanx


def _task(model: nn.Module, width: int, node: phalanx.NodeInfo) -> phalanx.Task:
    generator = torch.Generator().manual_seed(node.index)
    rows = TensorDataset(torch.randn(256, width, generator=generator), torch.randint(10, (256,), generator=generator))
    return phalanx.Task(model=model, train=rows, test=None)


def many_tensors(node: phalanx.NodeInfo) -> phalanx.Task:
    """A thousand tensors of at most 256 values."""
    layers = [layer for _ in range(250) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))]
    return _task(nn.Sequential(*layers), 16, node)


def huge(node: phalanx.NodeInfo) -> phalanx.Task:
    """100 million parameters."""
    return _task(nn.Sequential(nn.Linear(10_000, 10_000), nn.ReLU(), nn.Linear(10_000, 10)), 10_000, node)


def own_loop(run_file: str, name: str, size: str, rounds: int) -> None:
    model, step = workload.build(size, int(name[-1]))
    with phalanx.join(run_file, name=name, model=model) as peer:
        for round in range(rounds):
            if round == workload.WARM_UP:
                began = time.perf_counter()
            step()
            peer.exchange()
        print(f"pace {(rounds - workload.WARM_UP) / (time.perf_counter() - began)}\n", end="")


if __name__ == "__main__":
    own_loop(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
