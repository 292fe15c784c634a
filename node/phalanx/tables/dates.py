"""Dates as people write them, and the numbers that a model can use of one."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from phalanx.tables.sheet import Mask, Sheet

Days = NDArray[np.float64]

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
NAME, YEAR = f"(?P<m>{'|'.join(MONTHS)})[a-z]*\\.?", r"(?P<y>\d{4}|\d{2})"
CLOCK = (
    r"(?:(?:t|,? +)(?P<h>\d{1,2}):(?P<n>\d\d)(?::(?P<s>\d\d)(?:[.,]\d+)?)? ?(?P<half>[ap]m)? ?(?:z|utc|[+-][\d:]+)?)?"
)
FORMS = [
    f"^(?:[a-z]+day,? )?{form}{CLOCK}$"
    for form in (
        r"(?P<y>\d{4})[-/.](?P<m>\d{1,2})[-/.](?P<d>\d{1,2})",
        r"(?P<y>19\d\d|20\d\d|2100)(?P<m>0\d|1[012])(?P<d>[0-3]\d)",
        r"(?P<y>(?:19|20)\d\d)-(?P<m>0\d|1[012])(?P<d>)",
        r"(?P<d>\d{1,2})\. ?(?P<m>\d{1,2})\. ?" + YEAR,
        r"(?P<d>\d{1,2})(?:st|nd|rd|th|\.)?[- /]?" + NAME + ",?[- /]?" + YEAR,
        NAME + r"[- ](?P<d>\d{1,2})(?:st|nd|rd|th)?,?[- ]" + YEAR,
        r"(?P<d>\d{1,2})[-/](?P<m>\d{1,2})[-/]" + YEAR,
    )
]
"""In the last form, the month may come first."""
SHAPES = [re.compile(form, re.IGNORECASE) for form in FORMS]
PARTS = [
    *("season, sine", "season, cosine", "weekday, sine", "weekday, cosine", "weekend"),
    *("hour, sine", "hour, cosine", "half day, sine"),
]
"""The inputs that `cycles` gives."""
DAY_NUMBER, DAY_OF_1970 = r"^[1-5][0-9]{4}(?:[.,][0-9]+)?$", 25_569
"""A spreadsheet counts days from 1900, and saves that number if a date's cell loses its format."""
YEAR_DAYS = 365.2425
SET_ORDER = 'set task.dates or --dates to "dmy" or "mdy"'


def is_date(cell: str) -> bool:
    return any(shape.match(cell) for shape in SHAPES)


def read(sheet: Sheet, column: pl.Series, present: Mask, order: str | None, private: bool) -> Days:
    """Days since 1970 by the clock on the wall, with NaN where a cell is not `present`."""
    text, days = column.str.to_lowercase(), np.full(len(column), np.nan)
    if (counted := present & text.str.contains(DAY_NUMBER).to_numpy()).any():
        days[counted] = text.filter(counted).str.replace(",", ".").cast(pl.Float64).to_numpy() - DAY_OF_1970
    for form in FORMS:
        if not (left := np.flatnonzero(present & np.isnan(days))).size:
            break
        parts = text.gather(left).str.extract_groups(form).struct.unnest()
        days[left] = _days(parts, "d", "m")
        if form is FORMS[-1]:
            swapped = days.copy()
            swapped[left] = _days(parts, "m", "d")
            dmy, mdy = int(np.isfinite(days).sum()), int(np.isfinite(swapped).sum())
            if not order and (private or dmy == mdy):
                sheet.refuse(column, np.abs(days - swapped) > 0, f"could have the day or the month first; {SET_ORDER}")
            if not order and private:
                days = np.fmax(days, swapped)
            elif order == "mdy" or (not order and mdy > dmy):
                days = swapped
    cause = "is not a date like the rest; mend it, or count it as missing with --missing TEXT (task.missing)"
    sheet.refuse(column, present & np.isnan(days), cause)
    return days


def _days(parts: pl.DataFrame, day: str, month: str) -> Days:
    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int32, strict=False)

    # As in Excel, a year of two digits lies between 1930 and 2029.
    year = number("y") + pl.when(number("y") < 30).then(2000).when(number("y") < 100).then(1900).otherwise(0)
    months = pl.col(month).replace(MONTHS, [str(index + 1) for index in range(12)])
    written = pl.concat_str(year, months, pl.col(day).replace("", "15"), separator="-")
    date = written.str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64)
    hour = (
        pl.when(pl.col("half").is_null()).then(number("h")).otherwise(number("h") % 12 + 12 * (pl.col("half") == "pm"))
    )
    seconds = 3600 * hour.fill_null(0) + 60 * number("n").fill_null(0) + number("s").fill_null(0)
    return parts.select(date + seconds / 86_400).to_series().to_numpy()


def years(days: Days) -> Days:
    return 1970 + days / YEAR_DAYS


def cycles(days: Days) -> Sequence[Days]:
    """The season, the weekday, whether it is the weekend, and the time of day. A bare date has no time of day."""
    weekday, clock = (np.floor(days) + 3) % 7, days % 1
    turns = [2 * np.pi * each for each in (days / YEAR_DAYS, weekday / 7, clock)]
    waves = [wave(turn) for turn in turns for wave in (np.sin, np.cos)]
    return [*waves[:4], (weekday >= 5) * 1.0, waves[4], waves[5] * (clock > 0), np.sin(2 * turns[2])]
