"""Reading a CSV file into columns of text."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

import polars as pl

from phalanx.errors import PhalanxError, nearest

SEPARATORS = ",;\t|"
TITLE_ROWS = 50
MAX_BYTES = 4 << 30
MAX_COLUMNS = 20_000


def fold(name: str) -> str:
    """The form in which names are compared: letter case, spacing and Unicode form do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).lower()


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    headers: dict[str, str]
    """From each column's folded name to its name as written."""
    cells: pl.DataFrame
    """Trimmed text under the folded names, with no empty rows."""
    rows: pl.Series
    """Each row's number, as a spreadsheet shows it."""

    def column(self, name: str) -> pl.Series:
        if fold(name) not in self.headers:
            guess = self.headers[nearest(name, self.headers)]
            raise PhalanxError(f"{self.path} has no column {name!r}; the nearest is {guess!r}")
        return self.cells[fold(name)]

    def refuse(self, column: pl.Series, bad: pl.Series, cause: str) -> None:
        """Raise an error that names the first cell for which `bad` is true, if there is one."""
        if len(places := bad.arg_true()):
            more = f" ({len(places) - 1} more cells are like it)" if len(places) > 1 else ""
            where = f"{self.path}, row {self.rows[places[0]]}, column {self.headers[column.name]!r}"
            raise PhalanxError(f"{where}: {column[places[0]][:60]!r} {cause}{more}")


def read(path: Path, expected: Collection[str]) -> Sheet:
    """The header is the first row that names the most of the `expected` columns. What is above it is a title."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PhalanxError(f"{path} is larger than {MAX_BYTES >> 30} GiB; load it in a task of your own")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PhalanxError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PhalanxError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    separator, header, above = _find_header(path, text, expected)
    if len(header) > MAX_COLUMNS:
        raise PhalanxError(f"{path} has more than {MAX_COLUMNS} columns")
    cells = _parse(path, text, separator, above + 1, len(header))
    numbers = pl.int_range(above + 2, above + 2 + len(cells), eager=True)
    filled = cells.select(pl.any_horizontal(pl.all() != "")).to_series()
    cells, numbers = cells.filter(filled), numbers.filter(filled)
    if not len(cells):
        raise PhalanxError(f"{path} has no rows under its header")
    if len(extra := (cells[:, -1] != "").arg_true()):
        raise PhalanxError(f"{path}, row {numbers[extra[0]]}: more cells than the header has; quote any {separator!r}")
    headers, kept = {}, []
    for name, column in zip(header, cells, strict=False):
        if fold(name) in headers:
            raise PhalanxError(f"{path} has two columns named {name.strip()!r}")
        if name.strip():  # A column with no name is a row index, or a stray separator.
            headers[fold(name)] = name.strip()
            kept.append(column.alias(fold(name)))
    return Sheet(path, separator, headers, pl.DataFrame(kept), numbers)


def _find_header(path: Path, text: str, expected: Collection[str]) -> tuple[str, list[str], int]:
    wanted, best = set(map(fold, expected)), (0, ",", [""], 0)
    seen: dict[str, str] = {}
    for separator in SEPARATORS:
        records = csv.reader(io.StringIO(text[: 1 << 21]), delimiter=separator, skipinitialspace=True)
        try:
            for index, record in enumerate(islice(records, TITLE_ROWS)):
                names = set(map(fold, record)) - {""}
                if len(names) > 1 or len(wanted) == 1:
                    seen |= {fold(name): name.strip() for name in record if len(names) > 1}
                    if (score := 2 * len(names & wanted) - (len(names) == 1)) > best[0]:
                        best = score, separator, record, index
        except csv.Error:
            continue
    if not best[0]:
        name = next(iter(expected))
        hint = f"; the nearest is {seen[nearest(name, seen)]!r}" if seen else ""
        raise PhalanxError(f"{path} has no header with a column {name!r} in its first {TITLE_ROWS} rows{hint}")
    return best[1:]


def _parse(path: Path, text: str, separator: str, skipped: int, width: int) -> pl.DataFrame:
    """The rows under the header. One more column gathers whatever a row has beyond the header's width."""
    # Python's reader accepts what spreadsheets do, such as a space before a quote or a row that stops short.
    records = csv.reader(map(itemgetter(0), re.finditer(r".*\n|.+", text)), delimiter=separator, skipinitialspace=True)
    schema = {str(index): pl.String for index in range(width + 1)}
    parts = [pl.DataFrame(schema=schema)]
    try:
        list(islice(records, skipped))
        while block := list(islice(records, 1 + 100_000 // width)):
            for row in block:
                if row and row[-1].endswith("\n") and separator in row[-1]:
                    raise csv.Error(f"the cell {row[-1][:30]!r} runs on to the end of the file")
                row[width:] = [*[""] * (width - len(row)), "".join(row[width:])]
            part = pl.DataFrame(list(zip(*block, strict=True)), schema, orient="col")
            parts.append(part.select(pl.all().str.strip_chars()))
    except csv.Error as error:
        raise PhalanxError(f"{path}: {error}; is a quote left open?") from None
    return pl.concat(parts, rechunk=True)
