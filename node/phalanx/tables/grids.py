"""The formats of a table's file. Each gives rows of text, and knows nothing of headers."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import polars as pl
import webencodings

from phalanx.errors import PhalanxError, unknown
from phalanx.run.task_section import Reading

SEPARATORS = ",;\t|"
TITLE_ROWS = 50
MAX_BYTES = 4 << 30
MAX_CELLS = 250_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class Grid:
    """One way to read a file: with one separator, or one of its worksheets."""

    top: list[list[str]]
    """The first rows, among which the header is."""
    body: Callable[[int, int], pl.DataFrame]
    """Given how many rows to skip and a width: that many columns, and one more for whatever lies beyond them."""
    separator: str | None = None
    """None for a format whose numbers are not stored as text."""
    worksheet: str | None = None


def read(path: Path, reading: Reading) -> list[Grid]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PhalanxError(f"{path} is larger than {MAX_BYTES >> 30} GiB; load it in a task of your own")
        content = path.read_bytes()
    except OSError as error:
        raise PhalanxError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix.lower() in WORKBOOKS:
        return _workbook(path, content, reading.worksheet)
    if path.suffix.lower() in (".parquet", ".pq"):
        return [_parquet(path, content)]
    return list(_delimited(path, _decode(path, content, reading.encoding)))


def _decode(path: Path, content: bytes, encoding: str | None) -> str:
    try:
        text: str = webencodings.decode(content, encoding or "utf-8", "strict")[0]
    except LookupError:
        raise PhalanxError(f"{encoding!r} is not an encoding; try windows-1252, utf-16 or shift_jis") from None
    except UnicodeDecodeError:
        raise PhalanxError(
            f"{path} is not {encoding or 'UTF-8'} text; name its encoding with --encoding or task.encoding. "
            "Excel in western Europe and the Americas saves windows-1252"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _delimited(path: Path, text: str) -> Iterator[Grid]:
    # R's write.table puts spaces between quoted names. Any other space is part of a cell.
    for separator in SEPARATORS + " " * bool(re.match(r'("[^"\n]*" )+"[^"\n]*"\n', text)):
        top: list[list[str]] = []
        with suppress(csv.Error):
            top.extend(islice(_records(text[: 1 << 21], separator), TITLE_ROWS))
        yield Grid(top, partial(_rows, path, text, separator), separator)


def _records(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(map(itemgetter(0), re.finditer(r".*\n|.+", text)), delimiter=separator, skipinitialspace=True)


def _rows(path: Path, text: str, separator: str, skipped: int, width: int) -> pl.DataFrame:
    _limit(path, text.count("\n") * width)
    schema = {str(index): pl.String for index in range(width + 1)}
    if _is_regular(text, separator):
        # Polars is twenty times as quick as Python, but reads stray quotes otherwise and refuses very long rows.
        with suppress(pl.exceptions.PolarsError):
            content = f"{separator.join(schema)}\n{text}".encode()
            return pl.read_csv(content, separator=separator, schema=schema).slice(skipped).fill_null("")
    records, parts = islice(_records(text, separator), skipped, None), [pl.DataFrame(schema=schema)]
    try:
        while block := list(islice(records, 1 + 1_000_000 // width)):
            for row in block:
                if row and row[-1].endswith("\n") and separator in row[-1]:
                    raise csv.Error(f"the cell {row[-1][:30]!r} runs on to the end of the file")
                row[width:] = [*[""] * (width - len(row)), "".join(row[width:])]
            parts.append(pl.DataFrame(list(zip(*block, strict=True)), schema, orient="col"))
    except csv.Error as error:
        raise PhalanxError(f"{path}: {error}; is a quote left open?") from None
    return pl.concat(parts, rechunk=True)


def _is_regular(text: str, separator: str) -> bool:
    """Whether every quote is where RFC 4180 allows one."""
    cell = f'(?:"(?:[^"]|"")*"|[^"{separator}\\n]*)'
    return '"' not in text or bool(pl.Series([text]).str.contains(f"\\A(?:{cell}[{separator}\\n])*{cell}\\z")[0])


def _workbook(path: Path, content: bytes, chosen: str | None) -> list[Grid]:
    import fastexcel

    try:
        _limit_workbook(path, content)
        book = fastexcel.read_excel(content)
        if chosen is not None and chosen not in book.sheet_names:
            raise unknown("worksheet", chosen, book.sheet_names)
        names = [chosen] if chosen else book.sheet_names
        sheets = [book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string") for name in names]
        return [
            _stored(each.to_polars(), each.name)
            for each in sheets
            if each.width and (chosen or each.visible == "visible")
        ]
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0][:200]
        raise PhalanxError(f"{path} is not a whole workbook, or has a password ({cause})") from None


def _limit_workbook(path: Path, content: bytes) -> None:
    """The reader fills the whole rectangle out to the farthest cell, however few cells there are."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
            raise PhalanxError(f"{path} unpacks to more than {MAX_BYTES >> 30} GiB; save it as CSV")
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            markup = archive.read(name)
            rows = max(map(int, re.findall(rb'<row [^>]*?r="([0-9]{1,9})"', markup)), default=0)
            letters = set(re.findall(rb'<c r="([A-Z]{1,3})[0-9]+"[^>/]*>', markup))
            columns = (sum((letter - 64) * 26**at for at, letter in enumerate(each[::-1])) for each in letters)
            _limit(path, 4 * rows * max(columns, default=0))


def _parquet(path: Path, content: bytes) -> Grid:
    try:
        lazy = pl.scan_parquet(io.BytesIO(content))
        kinds = lazy.collect_schema()
        _limit(path, lazy.select(pl.len()).collect().item() * len(kinds))
        columns = [_as_text(each) for each in lazy.collect() if not (each.dtype.is_nested() or each.dtype == pl.Binary)]
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise PhalanxError(f"{path} is not a whole Parquet file ({str(error).partition(chr(10))[0][:200]})") from None
    return _stored(pl.DataFrame([pl.Series(each.name, [each.name]).append(each) for each in columns]), None)


def _as_text(column: pl.Series) -> pl.Series:
    days = column.dt.total_milliseconds() / 86_400_000 if column.dtype == pl.Duration else column
    return days.cast(pl.String)


def _stored(cells: pl.DataFrame, worksheet: str | None) -> Grid:
    cells = cells.fill_null("")
    cells.columns = [str(index) for index in range(cells.width)]

    def body(skipped: int, width: int) -> pl.DataFrame:
        beyond = pl.concat_str(pl.lit(""), *cells.columns[width:])
        return cells.slice(skipped).with_columns(beyond.alias(str(width)))[:, : width + 1]

    return Grid([list(row) for row in cells.head(TITLE_ROWS).iter_rows()], body, None, worksheet)


def _limit(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise PhalanxError(f"{path} spans too many cells; delete stray ones, or load it in a task of your own")
