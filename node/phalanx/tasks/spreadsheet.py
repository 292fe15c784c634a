"""The `csv` task."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from phalanx.errors import PhalanxError, unknown
from phalanx.learning.task import NodeInfo, Task
from phalanx.run.config import Run
from phalanx.run.task_section import Schema, TaskSection
from phalanx.tables import draft, encoding, examples
from phalanx.tables import sheet as sheets
from phalanx.tables.cells import Cells
from phalanx.tasks import lots, partitions
from phalanx.tasks.blend import FOLDS, Blend
from phalanx.tasks.goals import Classes, TwoClasses
from phalanx.tasks.partitions import Rows
from phalanx.tasks.table_model import BLENDS, TableModel

log = logging.getLogger("phalanx")

OWN_FILE = "{name}"
INFERRED = (
    "ε does not cover this schema, which was worked out from the rows of %s, scales every row and goes into the "
    "model's file: %s. For the guarantee, state a [task.schema] that owes nothing to the rows."
)
OWN_UPDATE = {"lr", "momentum", "weight_decay"}
"""A run file that states any of these gets the momentum SGD that they describe."""
WARM_UP = 0.03
WIDE = 500
"""With this many inputs the noise of each step is large, so more of the run is spent on letting it settle."""
MOST_REMARKS = 12


@dataclass(frozen=True)
class Table:
    schema: Schema
    inputs: Tensor
    targets: Tensor
    lots: NDArray[np.float64] | None
    """Under privacy, two numbers for each row that decide where it goes."""


_TABLES: dict[tuple[Path, str], Table] = {}
"""Each file is read once. Forked nodes find theirs here: they lack the table library's threads."""


def build(run: Run, node: NodeInfo) -> Task:
    # These models gain nothing from threads, which on a busy machine make each step a hundred times as slow.
    torch.set_num_threads(1)
    table = load(run, run.honest[node.index])
    inputs, targets = table.inputs, table.targets
    train, test = _split_row_by_row(run, node, table) if run.privacy else _split_evenly(run, node, targets)
    # Under privacy each further weight adds noise, and a blend's candidates would share one budget.
    plain = run.privacy and run.task.model in BLENDS
    model = TableModel.new(run.task.model_copy(update={"model": "logistic"} if plain else {}), table.schema)
    learnt = inputs[train]
    if isinstance(model.module, Blend):
        folds = np.empty(len(train), np.float32)
        folds[_by_stratum(_strata(targets)[train], run.seed)] = np.arange(len(train)) % FOLDS
        learnt = torch.cat([learnt, torch.from_numpy(folds)[:, None]], dim=1)
    shifts = isinstance(model.goal, TwoClasses) and model.threshold()
    task = Task(
        model=model.module,
        train=TensorDataset(learnt, targets[train]),
        test=TensorDataset(inputs[test], targets[test]) if len(test) else None,
        loss=model.goal.loss,
        step=model.step if shifts or isinstance(model.module, Blend) else None,
        # Unless a class is rare, accuracy and each class's recall say enough.
        metrics={} if isinstance(model.goal, Classes) and not shifts else model.goal.metrics(),
        about=model.about(),
    )
    return _tuned(task, run, encoding.width(table.schema))


def _tuned(task: Task, run: Run, width: int) -> Task:
    """With an optimiser and a schedule, unless the run file asks for its own update."""
    if run.privacy or run.training.algorithm != "dsgd" or OWN_UPDATE & run.training.model_fields_set:
        return task

    def schedule(position: int) -> float:
        done = min(1.0, (position + 0.5) / run.length)
        return min(1.0, 0.1 + done / WARM_UP) * math.cos(math.pi / 2 * min(done, 0.999)) ** (2 if width < WIDE else 4)

    def optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            parameters, min(0.03 if run.task.model == "logistic" else 0.01, 0.2 / math.sqrt(width))
        )

    return replace(
        task, optimizer=task.model.optimizer if isinstance(task.model, Blend) else optimizer, schedule=schedule
    )


def load(run: Run, name: str) -> Table:
    task = run.task
    _require_settings(run)
    path = Path(str(task.data).replace(OWN_FILE, name))
    site = task.reading(name if _own_file(run) else None)
    version = path.exists() and path.stat().st_mtime_ns
    if (key := (path, repr((task, site, run.seed if run.privacy else None, version)))) not in _TABLES:
        sheet = sheets.read(path, examples.columns(task, task.table, site), site)
        cells = Cells(sheet, site, private=bool(run.privacy))
        schema = encoding.bounded(task.table or _infer(cells, task))
        found = examples.read(cells, schema, task, site)
        for remark in found.remarks[:MOST_REMARKS]:
            log.warning("%s", remark)
        if (more := len(found.remarks) - MOST_REMARKS) > 0:
            log.warning("%s: and %d more remarks like those", path.name, more)
        drawn = None
        if run.privacy:
            # Other columns may number the rows, and so change in all of them when one is removed.
            used = map(found.sheet.column, sorted(examples.columns(task, schema, site), key=sheets.fold))
            drawn = lots.draw(zip(*used, strict=True), run.seed)
        _TABLES[key] = Table(schema, torch.from_numpy(found.inputs), torch.from_numpy(found.targets), drawn)
    return _TABLES[key]


def _require_settings(run: Run) -> None:
    task = run.task
    if not task.label:
        raise PhalanxError("the csv task needs task.label, the column to predict")
    if not task.data and run.on_site:
        raise PhalanxError("name this site's file with --data FILE")
    if not task.data:
        raise PhalanxError(
            "the csv task needs task.data, the file, where {name} stands for each site's name. "
            "To use one site's own file, give --as NAME and --data FILE"
        )
    if _own_file(run) and not task.table:
        raise PhalanxError(
            "sites with files of their own must agree on a [task.schema]; `phalanx assemble` makes one from their cards"
        )
    if task.time and run.privacy:
        raise PhalanxError("[privacy] rules out task.time, because Cox's loss compares one row with others")
    if run.peers and (strangers := task.sites.keys() - set(run.members)):
        raise unknown("site in task.sites", min(strangers), run.members)


def _infer(cells: Cells, task: TaskSection) -> Schema:
    schema, survey = draft.infer(cells, task)
    for name, each in survey.table.columns.items():
        if each.kind == "unused" and name not in task.ignore:
            log.warning("%s: leaving out %r: %s", cells.sheet.path.name, name, survey.reasons[name])
    for warning in survey.warnings:
        log.warning("%s", warning)
    if cells.private:
        log.warning(INFERRED, cells.sheet.path.name, schema.model_dump_json(exclude_defaults=True))
    return schema


def _own_file(run: Run) -> bool:
    return run.on_site or OWN_FILE in str(run.task.data)


def _split_evenly(run: Run, node: NodeInfo, targets: Tensor) -> tuple[Rows, Rows]:
    """The node's training rows and the test rows, each with its share of every class."""
    strata = _strata(targets)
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
    ordered = _by_stratum(strata, seed)
    rank = np.arange(len(strata)) - strata[ordered].searchsorted(strata[ordered])
    held_out = np.zeros(len(strata), dtype=np.bool_)
    held_out[ordered[rank % 5 == 2]] = True
    return held_out


def _by_stratum(strata: Rows, seed: int) -> Rows:
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    return shuffled[strata[shuffled].argsort(kind="stable")]


def _strata(targets: Tensor) -> Rows:
    """The classes, or whether the event happened, or a number's tenth of the range of ranks."""
    if targets.ndim == 1:
        return targets.numpy()
    if targets.shape[1] == 2:
        return targets[:, 1].long().numpy()
    return (targets[:, 0].argsort(stable=True).argsort() * 10 // len(targets)).numpy()
