"""Encoding a sheet under a schema. Each cell is encoded by itself, so that no row changes another."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Column, Schema, SiteReading
from phalanx.tables import dates, rows
from phalanx.tables.cells import Cells, Values, category
from phalanx.tables.sheet import Mask, fold
from phalanx.tables.summary import FAR, LEAST

MAX_VALUES = 2 * 10**9
UNITS = "look for a placeholder or other units"


def inputs_of(spec: Column) -> int:
    if spec.categories:
        return len(spec.categories) + spec.other
    return 1 + spec.missing + len(dates.PARTS) * spec.date


def width(schema: Schema) -> int:
    return sum(map(inputs_of, schema.columns.values()))


def places(schema: Schema) -> dict[str, slice]:
    """Where each column's inputs are. Columns are in the order of their names."""
    found, start = {}, 0
    for name in sorted(schema.columns, key=fold):
        found[name] = slice(start, start := start + inputs_of(schema.columns[name]))
    return found


def means(schema: Schema) -> NDArray[np.float32]:
    """About the mean of each input."""
    found = np.zeros(width(schema), np.float32)
    for name, place in places(schema).items():
        shares = schema.columns[name].shares or []
        found[place.start : place.start + len(shares)] = shares
    return found


def bounded(schema: Schema) -> Schema:
    """The schema with a range for every number that has a scale."""

    def bound(spec: Column) -> Column:
        if spec.categories or spec.range or "scale" not in spec.model_fields_set:
            return spec
        return spec.model_copy(update={"range": [spec.mean - 3 * spec.scale, spec.mean + 3 * spec.scale]})

    columns = {name: bound(spec) for name, spec in schema.columns.items()}
    return schema.model_copy(update={"columns": columns, "label": bound(schema.label)})


def canonical(schema: Schema, whole: bool = False) -> str:
    """The schema with nothing that may differ between two sites that encode alike.

    With `whole`, it also has the figures that only the models that tune themselves use.
    """

    def plain(spec: Column) -> object:
        basis = list(map(category, spec.categories)) if spec.categories else (spec.mean, spec.scale, spec.missing)
        keys = {"other", "date", "between"} | ({"shares", "range", "knots"} if whole else set())
        more = spec.model_dump(include=keys, exclude_defaults=True)
        return (basis, more) if more else basis

    columns = sorted((fold(name), plain(spec)) for name, spec in schema.columns.items())
    return repr((columns, plain(schema.label), *[schema.rows] * whole))


def sources(schema: Schema, site: SiteReading) -> list[str]:
    """The names of the columns that are read from a site's file, apart from the label."""
    names = dict.fromkeys(each for name, spec in schema.columns.items() for each in spec.between or [name])
    return [site.names.get(name, name) for name in names if name not in site.lacks]


class Encoder:
    """`remarks` gathers what the site should know of its file."""

    def __init__(self, cells: Cells, schema: Schema, site: SiteReading) -> None:
        self.cells, self.schema, self.site = cells, schema, site
        self.remarks: list[str] = []

    def column(self, name: str) -> pl.Series:
        return self.cells.sheet.column(self.site.names.get(name, name))

    def features(self) -> NDArray[np.float32]:
        """(rows, width). A missing number is the mean, with any flag that it has. A missing category is none."""
        sheet, schema = self.cells.sheet, self.schema
        if len(sheet.rows) * width(schema) > MAX_VALUES:
            raise PhalanxError(f"{sheet.path} would be over {MAX_VALUES:,} values; leave its widest columns out")
        matrix = np.zeros((len(sheet.rows), width(schema)), np.float32)
        for name, place in places(schema).items():
            spec, part = schema.columns[name], matrix[:, place]
            if any(each in self.site.lacks for each in spec.between or [name]):
                part[:, 1:2] = spec.missing and not spec.categories
            elif spec.categories:
                self._one_hot(self.column(name), spec, part)
            else:
                self._standardise(name, spec, part)
        return matrix

    def labels(self, name: str, keeps_far: bool = False) -> Values:
        """Class numbers or standardised values, with NaN for a row that is to be skipped."""
        sheet, spec, column = self.cells.sheet, self.schema.label, self.column(name)
        if not spec.categories:
            values = self._quantities(name, spec)
            if (far := _far(values, spec)).any():
                words = f"lies far outside the schema's range of {_span(spec)}"
                if far.mean() > 0.5:
                    sheet.refuse(column, far, f"{words}, as most of these labels do; {UNITS}")
                self.remarks.append(sheet.point_at(column, far, words + ", so its row is skipped" * (not keeps_far)))
            return (np.where(far & (not keeps_far), np.nan, values) - spec.mean) / spec.scale
        codes = rows.codes(column, spec.categories, spec.spellings, self.cells.missing)
        if (unlisted := codes == rows.UNLISTED).any():
            listed = ", ".join(map(repr, spec.categories[:8])) + ", ..." * (len(spec.categories) > 8)
            words = f"is not in the schema, which lists {listed}"
            # A card could not name a class of so few rows.
            if column.filter(unlisted).unique_counts().to_numpy().max() >= LEAST or unlisted.mean() > 0.2:
                sheet.refuse(column, unlisted, f"{words}; add it to the label's `categories` or `spellings`")
            self.remarks.append(sheet.point_at(column, unlisted, f"{words}, so its row is skipped"))
        return np.where(codes < 0, np.nan, codes)

    def _one_hot(self, column: pl.Series, spec: Column, part: NDArray[np.float32]) -> None:
        assert spec.categories
        codes = rows.codes(column, spec.categories, spec.spellings, self.cells.missing)
        unlisted = codes == rows.UNLISTED
        expected = 1 - sum(spec.shares or [0.5]) if spec.other else 0.0
        if unlisted.mean() > expected + 0.2 * spec.other:
            fate = "shares the input for rare categories" if spec.other else "counts as missing"
            self.remarks.append(self.cells.sheet.point_at(column, unlisted, f"is not in the schema, so it {fate}"))
        if spec.other:
            codes[unlisted] = len(spec.categories)
        part[codes >= 0, codes[codes >= 0]] = 1

    def _standardise(self, name: str, spec: Column, part: NDArray[np.float32]) -> None:
        if spec.date:
            days = self.cells.days(self.column(name))
            part[:, -len(dates.PARTS) :] = np.nan_to_num(np.stack(dates.cycles(days), axis=1))
            values = dates.years(days)
        else:
            values = self._quantities(name, spec)
            if (far := _far(values, spec)).any():
                what = f"makes {name!r} lie" if spec.between else "lies"
                words = f"{what} far outside the schema's range of {_span(spec)}, so it counts as missing; {UNITS}"
                self.remarks.append(self.cells.sheet.point_at(self.column((spec.between or [name])[-1]), far, words))
                values = np.where(far, np.nan, values)
        if spec.range:
            low, high = spec.range
            values = values.clip(low - (high - low), high + (high - low))
        absent = np.isnan(values)
        part[:, 0] = np.where(absent, 0, (values - spec.mean) / spec.scale)
        if spec.missing:
            part[:, 1] = absent

    def _quantities(self, name: str, spec: Column) -> Values:
        if spec.between:
            first, second = (self.cells.days(self.column(each)) for each in spec.between)
            return second - first
        values = self.cells.numbers(self.column(name), spec.placeholders)
        factor, offset = self.site.convert.get(name, (1.0, 0.0))
        return values * factor + offset


def _far(values: Values, spec: Column) -> Mask:
    low, high = spec.range or (-np.inf, np.inf)
    return (values < low - FAR * (high - low)) | (values > high + FAR * (high - low))


def _span(spec: Column) -> str:
    return " to ".join(f"{each:g}" for each in spec.range or ())
