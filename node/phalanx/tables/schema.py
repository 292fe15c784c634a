"""Inferring a schema from a sheet, and encoding a sheet under one."""

import logging
import math
import re

import numpy as np
import polars as pl
import torch
from torch import Tensor

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Column, Schema, TaskSection
from phalanx.tables import cells
from phalanx.tables.cells import Numbers
from phalanx.tables.sheet import Sheet, fold

log = logging.getLogger("phalanx")

MAX_CATEGORIES = 200
MAX_VALUES = 2 * 10**9
MAX_NUMERIC_CLASSES = 10
IDENTIFIER = re.compile(r"(.*[ _.-])?(id|index|row|no|nr|number|#)|unnamed: ?\d+")


def infer(numbers: Numbers, task: TaskSection) -> Schema:
    assert task.label
    sheet = numbers.sheet
    label = sheet.column(task.label)
    skipped = {label.name, *(sheet.column(name).name for name in task.ignore)}
    columns = {}
    for column in sheet.cells:
        if column.name in skipped:
            continue
        name = sheet.headers[column.name]
        if numbers.share(column) > 0.5:
            if not (IDENTIFIER.fullmatch(column.name) and column.n_unique() == len(column)):
                columns[name] = _scaling(numbers.read(column))
                continue
        elif (folded := cells.categories(column.unique())).is_in(cells.MISSING).all():
            continue
        elif folded.n_unique() <= min(MAX_CATEGORIES, max(10, len(column) // 2)):
            columns[name] = Column(categories=_spellings(column))
            continue
        log.warning("%s: leaving out %r, an identifier or free text", sheet.path.name, name)
    if not columns:
        raise PhalanxError(f"{sheet.path} has no column to learn from besides {task.label!r}")
    return Schema(columns=columns, label=_label(sheet, label, numbers, task.target))


def _label(sheet: Sheet, column: pl.Series, numbers: Numbers, target: str | None) -> Column:
    if target == "number" or (target is None and numbers.share(column) > 0.5):
        values = numbers.read(column)
        if target or values.n_unique() > MAX_NUMERIC_CLASSES or (values != values.round()).any():
            return _scaling(values).model_copy(update={"missing": False})
    classes = _spellings(column)
    if not 2 <= len(classes) <= 1000:
        raise PhalanxError(f"{sheet.path}: the label {column.name!r} has {len(classes)} classes, not 2 to 1000")
    return Column(categories=classes)


def _spellings(column: pl.Series) -> list[str]:
    """One spelling of each category, in the order of their folded forms."""
    written = column.unique(maintain_order=True)
    both = pl.DataFrame({"written": written, "folded": cells.categories(written)})
    both = both.filter(~pl.col("folded").is_in(cells.MISSING)).unique("folded", keep="first").sort("folded")
    return both["written"].to_list()


def _scaling(values: pl.Series) -> Column:
    """Rounded to two digits of the spread. That is enough to train on, and says little about the rows."""
    present = values.drop_nulls().to_numpy()
    spread = float(present.std()) if np.ptp(present) else 1.0
    digits = 1 - math.floor(math.log10(spread))
    return Column(mean=round(float(present.mean()), digits), scale=round(spread, digits), missing=values.has_nulls())


def width(schema: Schema) -> int:
    return sum(
        len(column.categories) if column.categories else 1 + column.missing for column in schema.columns.values()
    )


def features(numbers: Numbers, schema: Schema) -> Tensor:
    """(rows, width). A missing number is the mean, with a flag if the schema has one; a missing category is none."""
    sheet, start = numbers.sheet, 0
    if len(sheet.rows) * width(schema) > MAX_VALUES:
        raise PhalanxError(f"{sheet.path} would be over {MAX_VALUES:,} values; list its widest columns in task.ignore")
    matrix = np.zeros((len(sheet.rows), width(schema)), np.float32)
    for name in sorted(schema.columns, key=fold):
        spec, column = schema.columns[name], sheet.column(name)
        if spec.categories:
            codes = _codes(sheet, column, spec.categories)
            matrix[codes.is_not_null().arg_true().to_numpy(), start + codes.drop_nulls().to_numpy()] = 1
            start += len(spec.categories)
        else:
            values = numbers.read(column)
            matrix[:, start] = ((values - spec.mean) / spec.scale).fill_null(0).to_numpy()
            if spec.missing:
                matrix[:, start + 1] = values.is_null().to_numpy()
            start += 1 + spec.missing
    return torch.from_numpy(matrix)


def targets(numbers: Numbers, label: str, spec: Column) -> Tensor:
    """Class numbers (rows,), or standardised values (rows, 1)."""
    sheet = numbers.sheet
    column = sheet.column(label)
    values = _codes(sheet, column, spec.categories) if spec.categories else numbers.read(column)
    sheet.refuse(column, values.is_null(), "is no label; fill it in or delete the row")
    if spec.categories:
        return torch.tensor(values.to_numpy())
    return torch.tensor(((values - spec.mean) / spec.scale).to_numpy(), dtype=torch.float32)[:, None]


def canonical(schema: Schema) -> str:
    """The schema with nothing that may differ between two sites that encode alike."""

    def plain(spec: Column) -> object:
        return _folded(spec.categories) if spec.categories else (spec.mean, spec.scale, spec.missing)

    return repr((sorted((fold(name), plain(spec)) for name, spec in schema.columns.items()), plain(schema.label)))


def _folded(names: list[str]) -> list[str]:
    return cells.categories(pl.Series(names)).to_list()


def _codes(sheet: Sheet, column: pl.Series, categories: list[str]) -> pl.Series:
    known, written = _folded(categories), column.unique()
    folded = column.replace_strict(written, cells.categories(written))
    if len(set(known)) < len(known):
        raise PhalanxError(f"task.schema lists a category of {column.name!r} twice")
    codes = folded.replace_strict(known, list(range(len(known))), default=None, return_dtype=pl.Int64)
    listed = ", ".join(map(repr, categories[:8])) + ", ..." * (len(categories) > 8)
    sheet.refuse(column, codes.is_null() & ~folded.is_in(cells.MISSING), f"is not in the schema, which lists {listed}")
    return codes
