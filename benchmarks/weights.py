"""Sites of very different sizes beside pooled training, in the simulator: `python benchmarks/weights.py MNIST`."""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import phalanx
from phalanx.run.config import Run
from phalanx.tasks import datasets
from phalanx_cluster.simulator.world import World

SIZES, OWN_CLASS, STEPS = (20_000, 2_000, 200, 50), 9, 2000


@cache
def mnist(folder: str) -> tuple[Tensor, ...]:
    data = datasets.load("mnist", Path(folder), 0)
    images, test_images = (each.view(-1, 1, 28, 28) for each in (data.inputs, data.test.tensors[0]))
    small, test_small = (functional.avg_pool2d(each, 2).flatten(1) for each in (images, test_images))
    return small, data.labels, test_small, data.test.tensors[1]


def build(node: phalanx.NodeInfo, folder: str, seed: int, skew: str) -> phalanx.Task:
    """`skew` is "none", "labels" for label shares of each site's own, or "class" if the third alone has OWN_CLASS."""
    images, labels, *test = mnist(folder)
    generator, left, taken = torch.Generator().manual_seed(seed), torch.ones(len(labels)), []
    for index, size in enumerate(SIZES):
        liking = torch.rand(10, generator=generator) ** 2 + 0.05 if skew == "labels" else torch.ones(10)
        if skew == "class":
            liking[OWN_CLASS] = 1000.0 if index == 2 else 0.0
        taken.append(torch.multinomial(left * liking[labels], size, generator=generator))
        left[taken[-1]] = 0
    own = torch.cat(taken) if node.name == "pooled" else taken[node.index]
    model = nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))
    return phalanx.Task(model, TensorDataset(images[own], labels[own]), TensorDataset(*test))


@torch.no_grad()
def scores(task: phalanx.Task) -> list[float]:
    assert isinstance(task.test, TensorDataset)
    images, labels = task.test.tensors
    right = (task.model(images).argmax(1) == labels).float()
    return [100 * float(right.mean()), 100 * float(right[labels == OWN_CLASS].mean())]


def plain(name: str, options: dict[str, Any]) -> list[float]:
    """Plain PyTorch, with the run file's default optimiser."""
    torch.manual_seed(options["seed"])
    task = build(phalanx.NodeInfo(name, 0, 1), **options)
    assert isinstance(task.train, TensorDataset)
    optimizer = torch.optim.SGD(task.model.parameters(), 0.1, momentum=0.9, dampening=0.9)
    for _ in range(STEPS):
        images, labels = task.train[torch.randint(len(task.train), (32,))]
        optimizer.zero_grad()
        task.loss(task.model(images), labels).backward()
        optimizer.step()
    return scores(task)


def simulated(options: dict[str, Any], local_steps: int, **sections: Any) -> list[float]:
    """The scores of the largest site, and how often an honest site was distrusted."""
    training = {"cadence": [{"round": 8, "local_steps": local_steps, "codec": "int8"}]}
    task, accused = {"name": f"{__file__}:build", "options": options}, []
    run = Run.model_validate({"seed": options["seed"], "steps": STEPS, "task": task, "training": training} | sections)
    world = World(run, lambda _, event: accused.append(event.kind == "distrusted" and event.peer in run.honest))
    while world.play():
        pass
    return [*scores(world.seats["node-0"].trainer.learner.task), sum(accused)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="A folder of the four IDX files.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--skews", nargs="+", default=["none", "labels", "class"])
    parser.add_argument("--local-steps", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--attacks", nargs="*", default=["ipm", "ascent", "anchor", "label-flip"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases: dict[str, dict[str, Any]] = {"by rows": {}, "equal": {"aggregation": {"weights": "equal"}}}
    cases |= {shape: {"network": {"topology": shape}} for shape in ("ring", "star")}
    cases |= {kind: {"network": {"nodes": 5}, "attack": {"kind": kind}} for kind in arguments.attacks}
    print(f"Accuracy, recall of class {OWN_CLASS}, and accusations, as means over the seeds.")
    for skew in arguments.skews:
        each = [{"folder": arguments.mnist, "seed": seed, "skew": skew} for seed in arguments.seeds]
        for name in ("pooled", "the largest alone"):
            show(f"{skew}, {name}", [plain(name, options) for options in each])
        for steps in arguments.local_steps:
            for name, sections in cases.items():
                show(f"{skew}, {steps} steps, {name}", [simulated(options, steps, **sections) for options in each])


def show(name: str, figures: list[list[float]]) -> None:
    print(f"{name}:", *(f"{each:.1f}" for each in torch.tensor(figures).mean(dim=0)), flush=True)


if __name__ == "__main__":
    main()
