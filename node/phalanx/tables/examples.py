"""A labelled sheet as inputs and targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Schema, SiteReading, TaskSection
from phalanx.tables import draft, encoding, rows
from phalanx.tables.cells import Cells
from phalanx.tables.sheet import Sheet, fold


@dataclass(frozen=True)
class Examples:
    sheet: Sheet
    """The rows that are used."""
    inputs: NDArray[np.float32]
    targets: NDArray[Any]
    """Class numbers (rows,), standardised values (rows, 1), or times and events (rows, 2)."""
    remarks: list[str]


def columns(task: TaskSection, schema: Schema | None, site: SiteReading) -> list[str]:
    """The names of those that are read from a site's file, beginning with the label."""
    outcome = [site.names.get(name, name) for name in (task.label, task.time) if name]
    return [*outcome, *(encoding.sources(schema, site) if schema else ())]


def read(cells: Cells, schema: Schema, task: TaskSection, site: SiteReading, keeps_far: bool = False) -> Examples:
    assert task.label
    for name in filter(None, (task.label, task.time)):
        if fold(name) in map(fold, schema.columns):
            raise PhalanxError(f"task.schema.columns must not include {name!r}, which is what is predicted")
    label, *time = columns(task, None, site)
    cells, remarks = rows.labelled(cells, label, *time)
    encoder = encoding.Encoder(cells, schema, site)
    labels = encoder.labels(task.label, keeps_far)
    if not (known := ~np.isnan(labels)).any():
        raise PhalanxError(f"{cells.sheet.path} has no row with a label that can be used")
    encoder.cells, labels = cells.only(known), labels[known]
    targets: NDArray[Any] = labels.astype(np.int64) if schema.label.categories else labels.astype(np.float32)[:, None]
    if task.time:
        times = rows.times(encoder.cells, encoder.column(task.time))
        targets = np.stack([times, labels == draft.event(schema.label, task.event)], axis=1).astype(np.float32)
    return Examples(encoder.cells.sheet, encoder.features(), targets, remarks + encoder.remarks)
