"""Which rows of a sheet can be learnt from, and their classes and times."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from phalanx.errors import PhalanxError
from phalanx.tables import asides
from phalanx.tables.cells import MISSING, Cells, Values, among, category

BLANK, UNLISTED = -1, -2


def labelled(cells: Cells, label: str, time: str | None = None) -> tuple[Cells, list[str]]:
    """The rows that are data and have a label, and remarks on the others."""
    remarks: list[str] = []
    if not cells.private:  # Totals and units are told by comparing rows.
        kept, remarks = asides.drop(cells.sheet)
        cells = cells.only(kept)
    sheet, column = cells.sheet, cells.sheet.column(label)
    if not cells.private and cells.share(column) > 0.9:
        lacking = cells.parsed(column).blank
    else:
        lacking = among(column, cells.missing)
    if time:
        lacking = lacking | cells.parsed(sheet.column(time)).blank
    if lacking.all():
        raise PhalanxError(f"{sheet.path} has no row with a value for {label!r}{f' and {time!r}' * bool(time)}")
    if count := int(lacking.sum()):
        remarks.append(
            f"{sheet.path.name}: skipped {count:,} of {len(lacking):,} rows that have no label"
            f"{' or no time' * bool(time)}, starting with row {sheet.rows[int(lacking.argmax())]}"
        )
    return cells.only(~lacking), remarks


def codes(
    column: pl.Series,
    categories: Sequence[str],
    spellings: Mapping[str, str] | None = None,
    missing: frozenset[str] = MISSING,
) -> NDArray[np.int64]:
    """Each cell's place among the `categories`, or BLANK, or UNLISTED."""
    places = {category(name): place for place, name in enumerate(categories)}
    if len(places) < len(categories):
        raise PhalanxError(f"task.schema lists a category of {column.name!r} twice")
    others = {category(other): places[category(name)] for other, name in (spellings or {}).items()}
    known, cells = dict.fromkeys(missing, BLANK) | others | places, column.to_list()
    written = {cell: known.get(category(cell), UNLISTED) for cell in set(cells)}
    return np.fromiter(map(written.__getitem__, cells), np.int64, len(cells))


def times(cells: Cells, column: pl.Series) -> Values:
    if cells.share(column) < 0.5:
        cells.sheet.refuse(column, ~cells.parsed(column).numeric, "is no length of time, such as a number of days")
    values = cells.numbers(column)
    cells.sheet.refuse(column, values < 0, "is a negative time; mend it, or give it to --missing (task.missing)")
    return values
