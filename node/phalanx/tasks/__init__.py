"""From the run file's [task] section to one node's Task."""

import random

import numpy as np
import torch
from torch.utils.data import TensorDataset

from phalanx.config import Run
from phalanx.errors import PhalanxError, unknown
from phalanx.learning.task import NodeInfo, Task
from phalanx.tasks import custom, datasets, models, partitions


def build(run: Run, name: str) -> Task:
    """The task of node `name`. Every node gets the same initial model, because the seed comes first."""
    honest = run.honest
    # Attackers hold no share of their own, so they borrow an honest node's.
    node = NodeInfo(name, run.members.index(name) % len(honest), len(honest))
    if ":" in run.task.name:
        function = custom.find(run.task.name)
        _seed(run.seed)
        return custom.call(function, node, run.task.options)
    data = _load(run)
    rows = partitions.split(data.labels.numpy(), node.count, run.task, run.seed)[node.index]
    _seed(run.seed)
    return Task(
        model=models.MODELS[run.task.model](tuple(data.inputs.shape[1:]), data.classes),
        train=TensorDataset(data.inputs[rows], data.labels[rows]),
        test=data.test,
    )


def preload(run: Run) -> None:
    """Find the task's faults early, and load what forked nodes can share. Calls no user's `build`."""
    if ":" in run.task.name:
        custom.find(run.task.name)
    else:
        build(run, run.members[0])


def _load(run: Run) -> datasets.Labelled:
    name = run.task.name
    if name not in datasets.NAMES:
        raise unknown("task.name", name, [*datasets.NAMES, "file.py:function"])
    if run.task.options:
        raise PhalanxError(f"task.options go to your own function, and {name} takes none")
    return datasets.load(name, run.task.data, run.seed)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
