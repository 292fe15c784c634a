"""The `csv` task."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from phalanx.errors import PhalanxError
from phalanx.learning.task import NodeInfo, Task
from phalanx.run.config import Run
from phalanx.run.task_section import Schema
from phalanx.tables import schema as schemas
from phalanx.tables import sheet as sheets
from phalanx.tables.cells import Numbers
from phalanx.tasks import lots, models, partitions
from phalanx.tasks.partitions import Rows

log = logging.getLogger("phalanx")

OWN_FILE = "{name}"
INFERRED = (
    "ε does not cover this schema, which was worked out from the rows of %s, scales every row and goes into the "
    "model's file: %s. For the guarantee, state a [task.schema] that owes nothing to the rows."
)


@dataclass(frozen=True)
class Table:
    schema: Schema
    meaning: str
    inputs: Tensor
    targets: Tensor
    lots: NDArray[np.float64] | None
    """Under privacy, two numbers for each row that decide where it goes."""


_TABLES: dict[tuple[Path, str], Table] = {}
"""Each file is read once. Forked nodes find theirs here: they lack the table library's threads."""


def build(run: Run, node: NodeInfo) -> Task:
    table = load(run, run.honest[node.index])
    targets = table.targets
    train, test = _split_row_by_row(run, node, table) if run.privacy else _split_evenly(run, node, targets)
    scale = table.schema.label.scale
    return Task(
        model=model(run.task.model, table.schema),
        train=TensorDataset(table.inputs[train], targets[train]),
        test=TensorDataset(table.inputs[test], targets[test]) if len(test) else None,
        loss=nn.functional.cross_entropy if targets.ndim == 1 else nn.functional.mse_loss,
        metrics={}
        if targets.ndim == 1
        else {
            "rmse": lambda outputs, truth: scale * (outputs - truth).square().mean().sqrt(),
            "r2": lambda outputs, truth: 1 - (outputs - truth).square().mean() / truth.var(correction=0),
        },
        about={"schema": table.schema.model_dump_json(), "model": run.task.model, "meaning": table.meaning},
    )


def model(kind: str, schema: Schema) -> nn.Module:
    return models.MODELS[kind]((schemas.width(schema),), len(schema.label.categories or [None]))


def load(run: Run, name: str) -> Table:
    task = run.task
    if not task.data or not task.label:
        raise PhalanxError("the csv task needs task.data, the file, and task.label, the column to predict")
    if _own_file(run) and not task.table:
        raise PhalanxError(
            "sites with files of their own must agree on a [task.schema]; `phalanx init --csv` drafts one"
        )
    path = Path(str(task.data).replace(OWN_FILE, name))
    private_seed = run.seed if run.privacy else None
    if (key := (path, repr((task, private_seed, path.exists() and path.stat().st_mtime_ns)))) not in _TABLES:
        sheet = sheets.read(path, [task.label, *(task.table.columns if task.table else ())])
        numbers = Numbers(sheet, task.decimal, private=bool(run.privacy))
        schema = task.table or schemas.infer(numbers, task)
        if sheets.fold(task.label) in map(sheets.fold, schema.columns):
            raise PhalanxError(f"task.schema.columns must not include the label, {task.label!r}")
        targets = schemas.targets(numbers, task.label, schema.label)
        drawn = None
        if run.privacy:
            # Other columns may number the rows, and so change in all of them when one is removed.
            used = [sheet.column(name) for name in sorted([task.label, *schema.columns], key=sheets.fold)]
            drawn = lots.draw(zip(*used, strict=True), run.seed)
        if run.privacy and not task.table:
            log.warning(INFERRED, path.name, schema.model_dump_json(exclude_defaults=True))
        _TABLES[key] = Table(schema, schemas.canonical(schema), schemas.features(numbers, schema), targets, drawn)
    return _TABLES[key]


def _own_file(run: Run) -> bool:
    return run.on_site or OWN_FILE in str(run.task.data)


def _split_evenly(run: Run, node: NodeInfo, targets: Tensor) -> tuple[Rows, Rows]:
    """The node's training rows and the test rows, each with its share of every class."""
    # Numbers are stratified and partitioned by their tenth of the range of ranks.
    strata = (
        targets.numpy()
        if targets.ndim == 1
        else targets[:, 0].argsort(stable=True).argsort().numpy() * 10 // len(targets)
    )
    held_out = _fifth(strata, run.seed)
    train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
    if not _own_file(run):
        train = train[partitions.split(strata[train], node.count, run.task, run.seed)[node.index]]
    return train, test


def _split_row_by_row(run: Run, node: NodeInfo, table: Table) -> tuple[Rows, Rows]:
    """The same under privacy, where adding a row to the file may change the training rows by that row only."""
    assert table.lots is not None
    held_out = table.lots[:, 0] < 1 / 5
    own = ~held_out
    if not _own_file(run):
        classes = len(table.schema.label.categories or range(10))
        # A standardised number is partitioned by its tenth of the normal distribution.
        strata = table.targets if table.targets.ndim == 1 else (torch.special.ndtr(table.targets[:, 0]) * 10).long()
        own &= (
            lots.nodes(strata.clamp(max=classes - 1).numpy(), classes, table.lots[:, 1], node.count, run) == node.index
        )
    if not own.any():
        raise PhalanxError(f"{node.name} is left with no training rows; under [privacy] each row is placed by lot")
    return np.flatnonzero(own), np.flatnonzero(held_out)


def _fifth(strata: Rows, seed: int) -> NDArray[np.bool_]:
    """Every fifth row of each stratum, in a seeded order."""
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    ordered = shuffled[strata[shuffled].argsort(kind="stable")]
    rank = np.arange(len(strata)) - strata[ordered].searchsorted(strata[ordered])
    held_out = np.zeros(len(strata), dtype=np.bool_)
    held_out[ordered[rank % 5 == 2]] = True
    return held_out
