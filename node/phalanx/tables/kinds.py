"""Telling what a column is, as a person would: by its values first, and by its name where those leave it open."""

import re
from collections import Counter
from typing import Literal

import numpy as np
import polars as pl

from phalanx.tables import dates
from phalanx.tables.cells import Cells, Values, category

Kind = Literal["number", "category", "date", "unused"]

KEY = re.compile(
    r"(.* )?(id|ids|uid|uuid|guid|pid|mrn|ssn|iban|identifier|key|rownames?|row names?|e ?mail|phone|telephone)"
    r"|id .*|.*(patient|subject|customer|person|user|record|case|member|client|account|sample|encounter) ?(id|nbr|no)"
    r"|(patient|subject|customer|record|case|account|card|nhs|phone|ticket|serial|row) (number|num|nr)|unnamed \d+"
)
"""Names of identifiers, even where several rows share one."""
COUNTER = re.compile(r"(.* )?(index|row|no|nr|number|#)")
PERSON = re.compile(
    r"((first|last|full|given|family|patient|customer|client|user) ?)?name|surname|(street |home )?address"
    r"|patient|subject|participant|customer|client|person|user"
)
CODE = re.compile(
    r"(.* )?(zip|zipcode|postcode|postal|plz|fips|icd|cpt|drg|naics|sic|mcc|diag|dx|diagnosis|code)( ?\d+)?"
    r"|(zip|postal|icd) .*"
)
DATED = re.compile(r"\b(date|datum|fecha|dob)\b")
FEW = 10
"""A column with no more values than this is never an identifier."""
ENOUGH = 20
"""Fewer rows than this show no pattern."""


def words(name: str) -> str:
    """PatientID, patient_id and Patient.Id are all "patient id"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def tally(cells: Cells, column: pl.Series) -> Counter[str]:
    """How many rows hold each category, under its commonest spelling."""
    counts, spellings = Counter[str](), dict[str, str]()
    for cell, count in sorted(Counter(column.to_list()).items(), key=lambda pair: (-pair[1], pair[0])):
        if (folded := category(cell)) not in cells.missing:
            counts[spellings.setdefault(folded, " ".join(cell.split()))] += count
    return counts


def strays(cells: Cells, column: pl.Series) -> Counter[str]:
    """The cells that are neither numbers nor missing."""
    parsed = cells.parsed(column)
    odd = ~parsed.numeric & ~parsed.blank
    return tally(cells, column.filter(odd)) if odd.any() else Counter()


def judge(cells: Cells, column: pl.Series, least: int) -> tuple[Kind, str]:
    """The column's kind, and for one that is not plainly so, why. A category needs `least` rows."""
    parsed, name = cells.parsed(column), words(cells.sheet.headers[column.name])
    if parsed.blank.all() and len(tally(cells, column)) < 2:
        return "unused", "empty"
    if (share := cells.share(column)) < 1 and _mostly_dates(column.filter(~parsed.blank)):
        return "date", ""
    if share <= 0.5:
        return _text(cells, column, name, least, "")
    values = cells.likely(column)
    odd = strays(cells, column)
    coded = [cell for cell in odd if re.search(r"\d", cell)]
    # One or two such cells are slips of the finger, which the reader will point at.
    if sum(odd[cell] for cell in coded) > max(2, len(values) / 100):
        return _text(cells, column, name, least, "codes")
    distinct, whole = len(np.unique(values)), bool((values == values.round()).all())
    if whole and _compact_dates(values, name):
        return "date", ""
    if not odd and _day_numbers(values, name):
        return "date", "a spreadsheet's day numbers"
    if whole and (reason := _identifies(values, distinct, name)):
        return "unused", reason
    padded = whole and parsed.padded.any() and values.max() >= 1000
    if distinct > 2 and (padded or (CODE.fullmatch(name) and (whole or distinct < len(values) / 2))):
        return _text(cells, column, name, least, "codes")
    if whole and distinct > 2 and KEY.fullmatch(name):
        return _text(cells, column, name, least, "codes")
    # Such as 1, 2, 3 and "more".
    return "category" if distinct <= FEW and max(odd.values(), default=0) >= max(2, least) else "number", ""


def _mostly_dates(column: pl.Series) -> bool:
    some = column.gather_every(1 + len(column) // ENOUGH).to_list()
    return sum(map(dates.is_date, some)) > 0.7 * len(some)


def _compact_dates(values: Values, name: str) -> bool:
    """Such as 20240321."""
    if not 19000101 <= values.min() <= values.max() <= 21001231:
        return False
    month, day = values // 100 % 100, values % 100
    return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all()) and (
        len(values) >= ENOUGH or bool(DATED.search(name))
    )


def _day_numbers(values: Values, name: str) -> bool:
    """Such as 45372. Unless the name says so, they must lie in the years 2009 to 2031, and not count the rows."""
    if DATED.search(name):
        return bool(10_000 <= values.min() <= values.max() < 60_000)
    whole = (values == values.round()).all() and len(np.unique(values)) >= ENOUGH
    if (
        not whole
        or any(each.fullmatch(name) for each in (CODE, KEY, COUNTER, PERSON))
        or (np.diff(values) >= 0).mean() > 0.98
    ):
        return False
    return bool(40_000 <= values.min() <= values.max() < 48_000)


def _identifies(values: Values, distinct: int, name: str) -> str | None:
    named = KEY.fullmatch(name) or PERSON.fullmatch(name)
    if (named or COUNTER.fullmatch(name)) and distinct == len(values):
        return "an identifier"
    if named and distinct > 3 * FEW:
        return "an identifier"
    if len(values) < ENOUGH:
        return None
    gaps = np.diff(np.sort(values))
    steps = np.diff(values)
    if distinct < 0.9 * len(values):
        # The rows of one person lie together, and people are numbered in order.
        counted = distinct > 5 * FEW and values[0] in (0, 1) and ((steps == 0) | (steps == 1)).all()
        return "a running number" if counted else None
    # Measurements that lie as close together as whole numbers can would often be equal too.
    ties, adjacent = np.count_nonzero(gaps == 0), np.count_nonzero(gaps == gaps[gaps > 0].min())
    if adjacent >= FEW + 5 and ties <= adjacent / 10:
        return "an identifier"
    even = np.abs(np.cumsum(gaps) / gaps.sum() - np.linspace(0, 1, len(gaps))).max() < 0.1
    if even and max((steps > 0).mean(), (steps < 0).mean()) > 0.98:
        return "a running number"
    long = values.min() >= (1e5 if even and values.max() / values.min() > 8 else 1e6)
    return "an identifier" if long and ties <= 1 and len(f"{values.min():.0f}") == len(f"{values.max():.0f}") else None


def _text(cells: Cells, column: pl.Series, name: str, least: int, why: str) -> tuple[Kind, str]:
    counts = tally(cells, column)
    rows, common = counts.total(), sum(count for count in counts.values() if count >= least)
    if len(counts) > FEW and (PERSON.fullmatch(name) or (KEY.fullmatch(name) and len(counts) > 3 * FEW)):
        return "unused", "an identifier"
    if (len(counts) > FEW and len(counts) > rows / 2 and common < rows / 4) or (len(counts) > 1 and common < rows / 10):
        return "unused", "an identifier or free text"
    if KEY.fullmatch(name) and len(counts) == rows:
        return "unused", "an identifier"
    if len(counts) > 3 * FEW and not CODE.fullmatch(name) and rows / len(counts) < ENOUGH:
        # Each person's rows lie together, or all have one prefix and a number.
        together = (column != column.shift()).sum() < 1.1 * len(counts)
        if together or len({re.sub(r"\d+", "0", each) for each in counts}) == 1 or all("@" in each for each in counts):
            return "unused", "an identifier"
    return "category", why
