"""What the text in a cell means: a number, a category, or nothing."""

import re
import unicodedata
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from phalanx.run.task_section import LARGEST, Reading
from phalanx.tables import dates
from phalanx.tables.sheet import Mask, Sheet

Values = NDArray[np.float64]
"""NaN stands for a missing value."""

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
MISSING_NUMBER = [
    *MISSING,
    *("none", "-", "--", "–", "—", ".", "..", "<na>", "nat", "n.a.", "nd", "n.d.", "unknown", "missing", "not done"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "\\n", "inf", "-inf"),
]
NARROW = list("0123456789.,+-%")
WIDE = [chr(ord(each) + 0xFEE0) for each in NARROW]
"""As Chinese and Japanese keyboards type them."""
BLOCK = 500_000
"""Short columns are read together, up to this many cells, since each call to the table library has a fixed cost."""
WAY_PAST = (
    "mend it, or count it as missing with --missing TEXT (task.missing). "
    "`init` and `card` also take --category COLUMN and --ignore COLUMN"
)
SET_DECIMAL = 'set task.decimal or --decimal to "." or ","'


def _pattern(point: str, group: str) -> str:
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{2,3}})*[{group} '][0-9]{{3}}"
    return f"^[+-]?(?:(?:{whole})(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:e[+-]?[0-9]+)?%?$"


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@lru_cache(maxsize=1 << 16)
def category(cell: str) -> str:
    """A cell as it is compared: folded, with no closing full stop, and with 1.0 the same as 1."""
    folded = " ".join(unicodedata.normalize("NFKC", cell).lower().replace("\0", " ").split())
    if folded.endswith(".") and folded[-2:-1].isalpha():
        return folded[:-1]
    return whole[1] if folded.endswith("0") and (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", folded)) else folded


class Parsed(NamedTuple):
    """The cells' values if the decimal mark is a point, and if it is a comma. NaN is for one that is then no number."""

    point: Values
    comma: Values
    blank: Mask
    padded: Mask
    """Whether a whole number has a leading zero, as codes have and quantities do not."""

    @property
    def numeric(self) -> Mask:
        numeric: Mask = ~(np.isnan(self.point) & np.isnan(self.comma))
        return numeric

    def votes(self) -> NDArray[np.int64]:
        """How many cells are numbers only with a point, and how many only with a comma."""
        point, comma = np.isnan(self.point), np.isnan(self.comma)
        return np.array([np.count_nonzero(comma & ~point), np.count_nonzero(point & ~comma)])


def parse(text: pl.Series, missing: Collection[str] = ()) -> Parsed:
    point = text.cast(pl.Float64, strict=False).to_numpy(writable=True)
    plain = np.isfinite(point)
    comma = np.where(text.str.contains(".", literal=True).to_numpy(), np.nan, point)
    if (both := np.flatnonzero(plain & (text.str.slice(-4, 1) == ".").to_numpy())).size:
        comma[both] = _convert(text.gather(both), ",")
    blank = np.zeros(len(text), np.bool_)
    if (rest := np.flatnonzero(~plain)).size:
        others = text.gather(rest)
        written = others.unique()
        places = others.replace_strict(written, pl.int_range(len(written), eager=True)).to_numpy()
        tidy = _tidy(written)
        point[rest], comma[rest] = _convert(tidy, ".")[places], _convert(tidy, ",")[places]
        blank[rest] = tidy.is_in(MISSING_NUMBER).to_numpy()[places]
    if missing:
        blank |= among(text, missing)
        point[blank] = comma[blank] = np.nan
    padded = text.str.starts_with("0").to_numpy() & (point >= 1)
    return Parsed(point, comma, blank, padded)


def among(text: pl.Series, folded: Collection[str]) -> Mask:
    return text.is_in([each for each in text.unique() if category(each) in folded]).to_numpy()


def _tidy(text: pl.Series) -> pl.Series:
    """A value beyond an instrument's limit, such as <0.5, counts as the limit."""
    text = (
        text.str.replace_many(WIDE, NARROW)
        .str.to_lowercase()
        .str.replace_all(r"\s*[$€£¥]\s*", "")
        .str.replace(r"\s+%", "%")
    )
    text = text.str.replace_all(r"\s", " ").str.replace(r"^(?:[<>]=?|[≤≥~']) ?([-+−.,0-9])", "$1")
    text = text.str.replace_many(["−", "\N{RIGHT SINGLE QUOTATION MARK}"], ["-", "'"])
    return text.str.replace(r"^\((.+)\)$", "-$1")


def _convert(text: pl.Series, mark: str) -> Values:
    plain = text.str.replace_many([*" '%", "," if mark == "." else "."], [""]).str.replace(",", ".", literal=True)
    values = plain.cast(pl.Float64, strict=False).to_numpy() / (1 + 99 * text.str.ends_with("%").to_numpy())
    return np.where(text.str.contains(PATTERNS[mark]).to_numpy(), values, np.nan)


class Cells:
    """Reads the values of one sheet, which has one decimal mark throughout."""

    def __init__(self, sheet: Sheet, reading: Reading, private: bool = False) -> None:
        """If `private`, no row may change how another is read."""
        self.sheet, self.reading, self.private = sheet, reading, private
        self._missing = set(map(category, reading.missing))
        self.missing = MISSING | self._missing
        """The folded cells that stand for no category."""
        self._parsed: dict[str, Parsed] = {}
        self._dates: dict[str, Values] = {}

    def only(self, kept: Mask) -> "Cells":
        return self if kept.all() else Cells(self.sheet.only(kept), self.reading, self.private)

    def parsed(self, column: pl.Series) -> Parsed:
        if column.name not in self._parsed:
            together = max(1, BLOCK // max(1, len(column)))
            first = self.sheet.cells.get_column_index(column.name) // together * together
            block = self.sheet.cells[:, first : first + together].get_columns()
            parts = parse(pl.concat(block, rechunk=True), self._missing)
            for index, each in enumerate(block):
                self._parsed[each.name] = Parsed(*(part.reshape(len(block), -1)[index] for part in parts))
        return self._parsed[column.name]

    def share(self, column: pl.Series) -> float:
        """The share of the cells that are not missing which could be numbers."""
        parsed = self.parsed(column)
        return int(np.count_nonzero(parsed.numeric)) / max(1, int(np.count_nonzero(~parsed.blank)))

    def likely(self, column: pl.Series) -> Values:
        """The cells that could be numbers, with no complaint about the others or about the decimal mark."""
        parsed = self.parsed(column)
        values = np.where(np.isnan(parsed.point), parsed.comma, parsed.point)
        if (np.abs(parsed.point - parsed.comma) > 0).any() and not parsed.votes()[0]:
            mark = self.reading.decimal or ".,"[int(self._votes.argmax())]
            values = parsed.comma if mark == "," else values
        return values[~np.isnan(values)]

    def numbers(self, column: pl.Series, placeholders: Collection[float | str] = ()) -> Values:
        """Raises PhalanxError for a cell that is no number."""
        parsed, refuse = self.parsed(column), self.sheet.refuse
        present = ~parsed.blank
        if words := {category(each) for each in placeholders if isinstance(each, str)}:
            present &= ~among(column, words)
        refuse(column, present & ~parsed.numeric, f"is not a number; {WAY_PAST}")
        mark = self._mark(column, present)
        values = parsed.point if mark == "." else parsed.comma
        refuse(column, present & np.isnan(values), f"is not a number with the decimal mark {mark!r}, as the rest are")
        if self.private and not self.reading.decimal and mark != ("," if self.sheet.separator == ";" else "."):
            doubt = f"reads two ways, and under [privacy] other rows may not settle it; {SET_DECIMAL}"
            refuse(column, np.abs(parsed.point - parsed.comma) > 0, doubt)
        refuse(column, np.abs(values) > LARGEST, "is too large")
        numbers = [each for each in placeholders if not isinstance(each, str)]
        return np.where(present & ~np.isin(values, numbers), values, np.nan) if placeholders else values

    def days(self, column: pl.Series) -> Values:
        """Dates, as days since 1970."""
        if column.name not in self._dates:
            present = ~self.parsed(column).blank
            self._dates[column.name] = dates.read(self.sheet, column, present, self.reading.dates, self.private)
        return self._dates[column.name]

    def _mark(self, column: pl.Series, present: Mask) -> str:
        """The decimal mark: as the run file says, or as this column's cells show, or else the other columns'."""
        parsed, stored = self.parsed(column), self.sheet.separator is None
        doubtful = present & (parsed.point != parsed.comma)
        if not doubtful.any():
            return "."
        # A workbook's own numbers have a point, whatever its text has.
        typed = stored and not column.str.contains(",", literal=True).any()
        if self.reading.decimal and (self.private or not typed):
            return self.reading.decimal
        if typed:
            return "."
        if (votes := parsed.votes()).any() or (not stored and (votes := self._votes).any()):
            return ".,"[int(votes.argmax())]
        if self.sheet.separator != "," or column.str.contains(",", literal=True).any():
            self.sheet.refuse(column, doubtful, f"could have a decimal mark or a thousands separator; {SET_DECIMAL}")
        return "."

    @cached_property
    def _votes(self) -> NDArray[np.int64]:
        numeric = (self.parsed(each).votes() for each in self.sheet.cells if self.share(each) > 0.8)
        return sum(numeric, np.zeros(2, np.int64))
