"""What a site tells of its columns: rounded figures, each of which rests on several rows."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from phalanx.errors import PhalanxError
from phalanx.run.fields import Section
from phalanx.run.task_section import LARGEST, Figure, Pair, Share
from phalanx.tables import dates, kinds, rows
from phalanx.tables.cells import Cells, Values, category
from phalanx.tables.kinds import FEW, Kind
from phalanx.tables.sheet import MAX_COLUMNS, fold

LEAST = 5
"""A card names no value that fewer rows share."""
MAX_CATEGORIES, MAX_CLASSES, MAX_TEXT = 200, 1000, 300
SAMPLE_CELLS, SAMPLE_ROWS = 2_000_000, 20_000
"""A large sheet's columns are judged on about this many of its cells, but at least this many rows."""
GROUPS = 10
MOST_SPANS = 5
FAR = 5.0
"""A value is far outside a range if it lies this many of the range's widths beyond it."""
NINES = re.compile(r"-?(9+|9+8|8{3,}|7{3,})(\.9+)?")
TELLING = 0.9

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT)]


class Summary(Section):
    kind: Kind
    missing: Share = 0.0
    """The share of rows with no value, placeholders included."""
    mean: Figure = 0.0
    spread: float = Field(default=0.0, ge=0, le=LARGEST)
    range: Pair | None = None
    """The means of the five lowest and of the five highest values."""
    groups: list[Figure] = Field(default=[], max_length=GROUPS)
    """The means of equal groups of rows, from the lowest to the highest."""
    placeholders: list[Figure | Text] = Field(default=[], max_length=2 * FEW)
    shares: dict[Text, Share] = Field(default={}, max_length=MAX_CLASSES)
    """Of each category, or each value of a number that takes few."""
    other: bool = False
    """Whether there are categories too rare to be named."""
    between: list[Text] | None = Field(default=None, min_length=2, max_length=2)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind in ("number", "date") and not (self.range and self.range[0] <= self.range[1]):
            raise ValueError("a number or a date needs a `range` from low to high")
        if any(abs(each - self.mean) > 1000 * self.spread for each in (*(self.range or ()), *self.groups)):
            raise ValueError("its `range` or `groups` lie farther from the `mean` than its `spread` allows")
        if self.kind == "date" and not (abs(self.mean) < 10_000 and self.spread < 10_000):
            raise ValueError("a date's figures are years")
        if self.kind == "number" and not all(re.fullmatch(r"-?\d{1,30}(\.\d{1,30})?", each) for each in self.shares):
            raise ValueError("a number's `shares` are those of numbers")
        if sum(self.shares.values()) > 1.1:
            raise ValueError("its `shares` add up to more than 1")
        return self


class Table(Section):
    label: Text
    time: Text | None = None
    event: Text | None = None
    columns: dict[Text, Summary] = Field(max_length=MAX_COLUMNS + MOST_SPANS)
    """With the label, and without the time."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.label not in self.columns or self.columns[self.label].kind not in ("number", "category"):
            raise ValueError("the label must be among the columns, as a number or a category")
        if len(set(map(fold, self.columns)) - {""}) < len(self.columns):
            raise ValueError("each column needs a name of its own")
        for each in self.columns.values():
            if any(name not in self.columns or self.columns[name].kind != "date" for name in each.between or ()):
                raise ValueError("`between` names two columns of dates")
        return self


@dataclass(frozen=True)
class Wishes:
    """What the user says of a sheet's columns."""

    label: str
    time: str | None = None
    event: str | None = None
    kinds: dict[str, Kind] = field(default_factory=dict)


@dataclass(frozen=True)
class Survey:
    table: Table
    rows: int
    reasons: dict[str, str]
    """Why a column is of its kind, where that is not plain."""
    remarks: list[str]
    """On the rows that were skipped."""
    warnings: list[str]


def survey(cells: Cells, wishes: Wishes, audience: Literal["others", "self"]) -> Survey:
    """For the site itself, a small sheet's rarer categories are named too, and so is every class."""
    cells, remarks = rows.labelled(cells, wishes.label, wishes.time)
    sheet, count = cells.sheet, len(cells.sheet.rows)
    if audience == "others" and count < LEAST:
        raise PhalanxError(f"{sheet.path} has {count} rows with a label, and a card needs at least {LEAST}")
    least = LEAST if audience == "others" else max(1, min(LEAST, count // 20))
    stated = {sheet.column(name).name: kind for name, kind in wishes.kinds.items()}
    label, time = sheet.column(wishes.label), wishes.time and sheet.column(wishes.time).name
    if label.name == time or stated.get(label.name) in ("unused", "date"):
        raise PhalanxError(f"{wishes.label!r} is the label, so it is not also the time, a date or left out")
    target = _label(cells, label, "category" if time else stated.get(label.name), least if audience == "others" else 1)
    columns, reasons, warnings = {_name(cells, label): target}, {}, []

    wanted = max(SAMPLE_ROWS, SAMPLE_CELLS // sheet.cells.width)
    cells = cells.only(np.random.default_rng(0).random(count) < wanted / count)
    if time:
        rows.times(cells, cells.sheet.column(time))
    teller = _Teller(cells, cells.sheet.column(wishes.label), target)
    for column in cells.sheet.cells:
        if column.name not in (label.name, time):
            name, asked = _name(cells, column), stated.get(column.name)
            kind, reasons[name] = (asked, "as you asked") if asked else kinds.judge(cells, column, least)
            columns[name], values = _summarise(cells, column, kind, least)
            if kind != columns[name].kind:
                reasons[name] = f"fewer than {least} rows have a value, or share one"
            elif values is not None and teller.tells(values):
                warnings.append(
                    f"{name!r} gives the label away. If it is not known when a prediction is needed, "
                    "leave it out with --ignore"
                )
    columns |= dict(_spans(cells, columns, least))
    table = Table(label=_name(cells, label), time=time and sheet.headers[time], event=wishes.event, columns=columns)
    return Survey(table, count, reasons, remarks, warnings)


def _name(cells: Cells, column: pl.Series) -> str:
    if len(name := cells.sheet.headers[column.name]) > MAX_TEXT:
        raise PhalanxError(f"{cells.sheet.path}: the name {name[:40]!r}... is longer than {MAX_TEXT} characters")
    return name


def _label(cells: Cells, column: pl.Series, kind: Kind | None, least: int) -> Summary:
    if kind is None and cells.share(column) > 0.5:
        odd, distinct = kinds.strays(cells, column), column.n_unique()
        coded = kinds.CODE.fullmatch(kinds.words(column.name)) or cells.parsed(column).padded.any()
        if not (distinct <= MAX_CLASSES and coded) and not (odd and distinct <= FEW):
            values = np.unique(cells.numbers(column, _words(cells, column, max(2, least))))
            kind = "number" if len(values) > FEW or (values != values.round()).any() else None
    if kind == "number":
        words = _words(cells, column, max(2, least))
        summary = _number(cells.numbers(column, words), max(least, min(LEAST, len(column) // 20)), words, label=True)
    else:
        if len(counts := kinds.tally(cells, column)) > MAX_CLASSES:
            raise PhalanxError(
                f"{cells.sheet.path}: the label {column.name!r} has {len(counts):,} classes, and the most is "
                f"{MAX_CLASSES}; if it is a quantity, give --number for it"
            )
        summary = _categories(counts, len(column), least, MAX_CLASSES)
    if summary.kind == "unused":
        raise PhalanxError(f"{cells.sheet.path}: no value of the label {column.name!r} is shared by {least} rows")
    return summary


def _summarise(cells: Cells, column: pl.Series, kind: Kind, least: int) -> tuple[Summary, Values | None]:
    """Also gives values that sort the rows as the column does."""
    if kind == "number":
        words = _words(cells, column, max(2, least))
        return _number(values := cells.numbers(column, words), least, words), values
    if kind == "date":
        return _date(values := cells.days(column), least), values
    if kind == "category":
        summary = _categories(kinds.tally(cells, column), len(column), least, MAX_CATEGORIES)
        return summary, rows.codes(column, list(summary.shares)).astype(np.float64)
    return Summary(kind="unused"), None


def _words(cells: Cells, column: pl.Series, least: int) -> list[str]:
    """Words that several rows have in place of a number, such as "refused"."""
    common = kinds.strays(cells, column).most_common(FEW)
    return [word for word, count in common if count >= least and len(word) <= 40 and not re.search(r"\d", word)]


def rounded(value: float, spread: float) -> float:
    """To two digits of the spread. That is enough to train on, and says little about the rows."""
    return round(float(value), 1 - math.floor(math.log10(spread))) + 0.0 if spread > 0 else float(value)


def _share(count: int, total: int) -> float:
    return rounded(count / total, count / total)


def _categories(counts: Counter[str], total: int, least: int, most: int) -> Summary:
    common = {name: count for name, count in counts.most_common(most) if count >= least and len(name) <= MAX_TEXT}
    if not common:
        return Summary(kind="unused")
    shares = {name: _share(common[name], total) for name in sorted(common, key=category)}
    missing = _share(total - counts.total(), total)
    return Summary(kind="category", missing=missing, shares=shares, other=len(common) < len(counts))


def _number(values: Values, least: int, words: list[str], label: bool = False) -> Summary:
    ordered, placeholders = np.sort(values[~np.isnan(values)]), list[float | str](words)
    for end in (-1, 0, -1, 0):
        if len(ordered) > least and is_suspect(value := float(ordered[end]), label):
            rest = ordered[ordered != value]
            if len(ordered) - len(rest) >= least <= len(rest) and _stands_apart(value, rest):
                ordered, placeholders = rest, [*placeholders, value]
    if len(ordered) < least:
        return Summary(kind="unused")
    missing, inner = _share(len(values) - len(ordered), len(values)), min(least - 1, (len(ordered) - 1) // 4)
    low, high = ordered[inner], ordered[-1 - inner]
    ordered = ordered[(ordered >= low - FAR * (high - low)) & (ordered <= high + FAR * (high - low))]
    if len(ordered) < least:
        return Summary(kind="unused")
    spread = float(ordered.std()) if ordered[0] < ordered[-1] else 0.0
    shares, groups = {}, []
    if np.count_nonzero(np.diff(ordered)) < FEW and (1e-9 < np.abs(ordered).max() < 1e15 or not ordered.any()):
        for value, count in zip(*np.unique(ordered, return_counts=True), strict=True):
            if count >= least:
                shares[np.format_float_positional(value + 0.0, 12, trim="-")] = _share(int(count), len(values))
    if len(shares) < 2 and spread:
        cuts = np.linspace(0, len(ordered), min(GROUPS, len(ordered) // least) + 1).astype(int)
        means = (np.add.reduceat(ordered, cuts[:-1]) / np.diff(cuts)).tolist()
        # A few huge values would otherwise round all the usual ones to the same figure.
        usual = min(spread, max(means[len(means) * 3 // 4] - means[len(means) // 4], spread / 100))
        groups = [rounded(each, usual) for each in means]
    return Summary(
        kind="number",
        missing=missing,
        mean=rounded(ordered.mean() if spread else ordered[0], spread),
        spread=rounded(spread, spread),
        range=[rounded(part.mean() if spread else part[0], spread) for part in (ordered[:least], ordered[-least:])],
        groups=groups,
        placeholders=placeholders,
        shares=shares,
    )


def is_suspect(value: float, label: bool = False) -> bool:
    """Whether people write this number for "not known". A label may well be 0 or 9."""
    nines = bool(NINES.fullmatch(f"{value:.12g}"))
    return nines and not 0 < value < 100 if label else nines or value in (0, -1)


def _stands_apart(value: float, rest: Values) -> bool:
    spread, distinct = rest.std(), np.count_nonzero(np.diff(rest)) + 1
    gap = min(abs(value - rest[0]), abs(value - rest[-1]))
    return bool(distinct > (FEW if abs(value) < 9 else 1) and gap > spread and abs(value - rest.mean()) > 3.5 * spread)


def _date(days: Values, least: int) -> Summary:
    """In whole years, so that it gives no date away."""
    years = _number(dates.years(days), least, [])
    if not years.range:
        return years
    span = [float(math.floor(years.range[0])), float(math.floor(years.range[1]) + 1)]
    mean, spread = float(round(years.mean)), float(max(1, round(years.spread)))
    return Summary(kind="date", missing=years.missing, mean=mean, spread=spread, range=span)


def _spans(cells: Cells, columns: dict[str, Summary], least: int) -> Iterator[tuple[str, Summary]]:
    """The days from each date to the next, such as a stay's length or an age."""
    dated = {name: cells.days(cells.sheet.column(name)) for name, each in columns.items() if each.kind == "date"}
    for first, second in list(pairwise(sorted(dated, key=lambda name: np.nanmean(dated[name]))))[:MOST_SPANS]:
        name, summary = f"days from {first} to {second}", _number(dated[second] - dated[first], least, [], label=True)
        if summary.spread and len(name) <= MAX_TEXT and fold(name) not in cells.sheet.headers:
            yield name, summary.model_copy(update={"between": [first, second]})


class _Teller:
    """A column gives the label away if rows that are next to each other in its order nearly always share a label."""

    def __init__(self, cells: Cells, label: pl.Series, summary: Summary) -> None:
        self._classes = summary.kind == "category"
        self._order = np.random.default_rng(0).permutation(len(label))[:SAMPLE_ROWS]
        labels = (
            rows.codes(label, list(summary.shares)) if self._classes else cells.numbers(label, summary.placeholders)
        )
        self._labels = np.nan_to_num(labels[self._order], nan=summary.mean).astype(np.float64)
        self._by_chance = self._change(self._labels)

    def tells(self, values: Values) -> bool:
        change = self._change(self._labels[values[self._order].argsort(kind="stable")])
        return len(self._labels) >= kinds.ENOUGH and change < (1 - TELLING) * self._by_chance

    def _change(self, labels: Values) -> float:
        return float(np.count_nonzero(np.diff(labels)) if self._classes else np.square(np.diff(labels)).sum())
