"""A table's file as named columns of text."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from phalanx.errors import PhalanxError, nearest
from phalanx.run.task_section import Reading
from phalanx.tables import grids
from phalanx.tables.grids import TITLE_ROWS, Grid

MAX_COLUMNS = 20_000
NO_HEADER = 'name the columns with --header A,B,C (task.header), or give --no-header and a label such as "column 3"'
Mask = NDArray[np.bool_]


def fold(name: str) -> str:
    """The form in which names are compared: letter case, spacing and Unicode form do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).lower()


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str | None
    """None for a workbook or a Parquet file."""
    headers: dict[str, str]
    """From each column's folded name to its name as written."""
    cells: pl.DataFrame
    """Trimmed text under the folded names, with no empty rows."""
    rows: pl.Series
    """Each row's number, as a spreadsheet shows it."""
    row_names: pl.Series | None = None
    """A first column that has no header, as R and pandas write one."""

    def column(self, name: str) -> pl.Series:
        if fold(name) not in self.headers:
            guess = self.headers[nearest(name, self.headers)]
            raise PhalanxError(f"{self.path} has no column {name!r}; the nearest is {guess!r}")
        return self.cells.get_column(fold(name))

    def only(self, kept: Mask) -> Self:
        if kept.all():
            return self
        names = self.row_names if self.row_names is None else self.row_names.filter(kept)
        return replace(self, cells=self.cells.filter(pl.Series(kept)), rows=self.rows.filter(kept), row_names=names)

    def point_at(self, column: pl.Series, bad: Mask, cause: str) -> str:
        """A sentence about the first cell for which `bad` is true."""
        first, count = int(bad.argmax()), int(bad.sum())
        where = f"{self.path}, row {self.rows[first]}, column {self.headers[column.name]!r}"
        return f"{where}: {column[first][:60]!r} {cause}{f' ({count - 1:,} more cells are like it)' * (count > 1)}"

    def refuse(self, column: pl.Series, bad: Mask, cause: str) -> None:
        if bad.any():
            raise PhalanxError(self.point_at(column, bad, cause))


def read(path: Path, expected: Sequence[str], reading: Reading | None = None) -> Sheet:
    """The header is the first row that names the most of the `expected` columns. What is above it is a title."""
    reading = reading or Reading()
    ways = grids.read(path, reading)
    if reading.header is None:
        grid, above = _find_header(path, ways, expected)
        header, skipped = grid.top[above], above + 1
    else:
        (grid, header), skipped = _supply_header(path, ways, reading.header), 0
    if len(header) > MAX_COLUMNS:
        raise PhalanxError(f"{path} has more than {MAX_COLUMNS} columns")
    cells = grid.body(skipped, len(header)).select(pl.all().str.strip_chars())
    numbers = pl.int_range(skipped + 1, skipped + 1 + len(cells), eager=True)
    filled = cells.select(pl.any_horizontal(pl.all() != "")).to_series()
    if not filled.all():
        cells, numbers = cells.filter(filled), numbers.filter(filled)
    if not len(cells):
        raise PhalanxError(f"{path} has no rows under its header")
    columns = cells.get_columns()
    if len(extra := (columns[-1] != "").arg_true()):
        if not _has_row_names(grid, skipped, len(header), columns[0]):
            raise PhalanxError(
                f"{path}, row {numbers[extra[0]]}: more cells than the header has; quote any {grid.separator!r}"
            )
        header = ["", *header]
    headers, kept = {}, []
    for name, column in zip(header, columns, strict=False):
        if fold(name) in headers:
            raise PhalanxError(f"{path} has two columns named {name.strip()!r}")
        if name.strip():  # A column with no name is a row index, or a stray separator.
            headers[fold(name)] = " ".join(name.split())
            kept.append(column.alias(fold(name)))
    row_names = columns[0] if not header[0].strip() and (columns[0] != "").any() else None
    sheet = Sheet(path, grid.separator, headers, pl.DataFrame(kept), numbers, row_names)
    if reading.header is None:
        _require_a_header(sheet, expected[0])
    return sheet


def _find_header(path: Path, ways: list[Grid], expected: Collection[str]) -> tuple[Grid, int]:
    wanted, found = set(map(fold, expected)), []
    seen: dict[str, str] = {}
    for grid in ways:
        scores = [0]
        for record in grid.top:
            names = set(map(fold, record)) - {""}
            if len(names) > 1 and len(seen) < 1000:
                seen |= {fold(name): name.strip() for name in record}
            counts = len(names) > 1 or len(wanted) == 1
            scores.append(counts * (2 * len(names & wanted) - (len(names) == 1)))
        found.append((max(scores), grid, scores.index(max(scores)) - 1))
    if not (best := max((score for score, _, _ in found), default=0)):
        name = next(iter(expected))
        hint = f"; the nearest is {seen[nearest(name, seen)][:60]!r}" if seen else ""
        raise PhalanxError(
            f"{path} has no header with a column {name!r} in its first {TITLE_ROWS} rows{hint}. "
            f"If it has no header, {NO_HEADER}"
        )
    equals = [(grid, index) for score, grid, index in found if score == best]
    _require_one_worksheet(path, [grid for grid, _ in equals])
    return equals[0]


def _supply_header(path: Path, ways: list[Grid], names: list[str]) -> tuple[Grid, list[str]]:
    _require_one_worksheet(path, ways)

    def width(grid: Grid) -> int:
        widths = sorted(len(row) for row in grid.top if row)
        return widths[len(widths) // 2] if widths else 0

    # Commas come last, since they may also be decimal marks.
    fitting = [grid for grid in reversed(ways) if width(grid) > 1 and (not names or width(grid) == len(names))]
    if not fitting:
        raise PhalanxError(f"{path} has {max(map(width, ways), default=0)} columns, and {len(names)} names are given")
    return fitting[0], names or [f"column {index + 1}" for index in range(width(fitting[0]))]


def _require_one_worksheet(path: Path, ways: list[Grid]) -> None:
    if len(names := [grid.worksheet for grid in ways if grid.worksheet]) > 1:
        raise PhalanxError(f"{path} has such a table in {names}; choose one with --worksheet or task.worksheet")


def _has_row_names(grid: Grid, skipped: int, width: int, first: pl.Series) -> bool:
    """R gives its row names no header. An unquoted decimal comma also adds a cell, between two runs of digits."""
    rows = [row for row in grid.top[skipped:-1] or grid.top[skipped:] if row]
    split = (row[at].isdigit() and row[at + 1].isdigit() for row in rows for at in range(1, len(row) - 1))
    doubtful = grid.separator == "," and any(split) and first[:2].to_list() != ["1", "2"]
    return all(len(row) == width + 1 for row in rows) and first.n_unique() == len(first) and not doubtful


def _require_a_header(sheet: Sheet, name: str) -> None:
    """A row that was taken for the header is data if its cells come again below it, in rows that are not its copies."""
    if fold(name) in sheet.headers and sheet.cells.width > 1:
        top = sheet.cells.head(1000)
        again = top.filter(top[fold(name)].str.to_lowercase() == fold(name))
        copies = sum(list(map(fold, row)) == top.columns for row in again.iter_rows())
        numbers = pl.Series(top.columns).cast(pl.Float64, strict=False).is_not_null()
        if len(again) - copies > 1 and (numbers.any() or len(again) - copies > len(top) / 10):
            first = ", ".join(list(sheet.headers.values())[:4])[:80]
            raise PhalanxError(f"{sheet.path} seems to have no header, since {first!r} is like its rows; {NO_HEADER}")
