"""From the run file's [task] section to one node's Task."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import TensorDataset

from phalanx.errors import PhalanxError, unknown
from phalanx.learning.task import NodeInfo, Task
from phalanx.run import plugins
from phalanx.run.config import Run
from phalanx.tasks import datasets, models, partitions, seeding


def build(run: Run, name: str, reseed: bool = True) -> Task:
    """The task of node `name`. Every node gets the same initial model; `seeding.one_start` explains `reseed`."""
    honest = run.honest
    # Attackers hold no share of their own, so they borrow an honest node's.
    node = NodeInfo(name, run.members.index(name) % len(honest), len(honest))
    if ":" in run.task.name:
        function = plugins.find("task.name", run.task.name)
        with seeding.one_start(run.seed, reseed and node.count > 1):
            return _call(function, node, run.task.options)
    if run.task.name == "csv":
        from phalanx.tasks import spreadsheet  # Other tasks need not load the table library.

        seeding.seed(run.seed)
        return spreadsheet.build(run, node)
    data = _load(run)
    rows = partitions.split(data.labels.numpy(), node.count, run.task, run.seed)[node.index]
    seeding.seed(run.seed)
    return Task(
        model=models.MODELS[run.task.model](tuple(data.inputs.shape[1:]), data.classes),
        train=TensorDataset(data.inputs[rows], data.labels[rows]),
        test=data.test,
        input_range=data.range,
    )


def preload(run: Run) -> None:
    """Find the task's faults early, and load what forked nodes can share. Calls no user's `build`."""
    if ":" in run.task.name:
        # A file that touches CUDA on import would leave forked nodes unable to use it. Counting devices does not.
        if not torch.cuda.device_count():
            plugins.find("task.name", run.task.name)
    else:
        for name in run.honest if "{name}" in str(run.task.data) else run.honest[:1]:
            build(run, name)


def _call(function: Callable[..., object], node: NodeInfo, options: dict[str, Any]) -> Task:
    try:
        inspect.signature(function).bind(node, **options)
    except TypeError as error:
        raise PhalanxError(f"task.options do not fit the task's function: {error}") from None
    task = function(node, **options)
    if not isinstance(task, Task):
        raise PhalanxError(f"the task's function must return a phalanx.Task, not {type(task).__name__}")
    return task


def _load(run: Run) -> datasets.Labelled:
    name = run.task.name
    if name not in datasets.NAMES:
        raise unknown("task.name", name, [*datasets.NAMES, "csv", "file.py:function"])
    if run.task.model not in models.MODELS:
        raise PhalanxError(f"task.model = {run.task.model!r} is for the csv task; use logistic, mlp or cnn")
    if run.task.options:
        raise PhalanxError(f"task.options go to your own function, and {name} takes none")
    return datasets.load(name, run.task.data, run.seed)
