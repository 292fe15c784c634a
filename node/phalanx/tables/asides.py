"""The rows of a sheet that are not data: units, totals, notes and repeated headers."""

import re

import numpy as np
import polars as pl

from phalanx.tables import dates
from phalanx.tables.cells import parse
from phalanx.tables.sheet import Mask, Sheet, fold

SUMS = r"(?:grand |sub-? ?)?totals?|sum|summe|gesamt|insgesamt|totaal|totale|somme"
FIGURES = rf"{SUMS}|average|avg|mean|median|min|max|count|sd|std|stdev|mittelwert|moyenne"
CLOSING = re.compile(rf"(?:{FIGURES})\b.{{0,20}}|.{{1,40}} total", re.IGNORECASE)
SUBTOTAL = r"(?i)^(?:.{1,40} total|sub-? ?total.{0,40}|total .{1,40}):?$"
FOOT = 10
"""Totals and notes are looked for in this many last rows."""
LOOK = 200


def find(sheet: Sheet) -> dict[int, str]:
    """From the place of each such row to what it is."""
    cells, found = sheet.cells, {}
    if cells.width < 2:
        return {}
    first = cells[:, 0] if sheet.row_names is None else sheet.row_names
    for place in (cells[:, -1].str.to_lowercase() == cells.columns[-1]).arg_true().head(LOOK).to_list():
        if list(map(fold, cells.row(place))) == cells.columns:
            found[place] = "the header again"
    if _is_units(cells):
        found[0] = "units"
    end = len(cells)
    while end > max(1, len(cells) - FOOT) and (kind := _closing(sheet, end - 1)):
        found[end := end - 1] = kind
    # A subtotal leaves empty a column that every real row fills.
    suspects = first.str.contains(SUBTOTAL) | first.str.contains(f"(?i)^(?:{SUMS}):?$")
    if suspects.any() and not suspects.all():
        real = cells.head(end).filter(~suspects.head(end))
        full = [each.name for each in real if (each != "").all() and not parse(each.head(LOOK)).numeric.any()]
        gaps = cells.select(pl.any_horizontal(False, *(cells[name] == "" for name in full))).to_series()
        found |= dict.fromkeys((suspects & gaps).arg_true().to_list(), "a total")
    return dict(sorted(found.items()))


def drop(sheet: Sheet) -> tuple[Mask, list[str]]:
    """Which rows are data, and a remark on each kind that is not."""
    found, kept = find(sheet), np.ones(len(sheet.rows), np.bool_)
    kept[list(found)] = False
    remarks = []
    for kind in dict.fromkeys(found.values()):
        rows = [str(sheet.rows[place]) for place, each in found.items() if each == kind]
        remarks.append(f"{sheet.path.name}: row {', '.join(rows[:5])}{', ...' * (len(rows) > 5)} is {kind}, not data")
    return kept, remarks


def _is_units(cells: pl.DataFrame) -> bool:
    """The first row has words where the others have numbers, no number, and nothing that another row has."""
    row = pl.Series(cells.row(0))
    parsed = parse(row)
    if parsed.numeric.any() or len(cells) < 3 or any(map(dates.is_date, row[:LOOK])):
        return False
    below = [(row[int(place)], cells[1:LOOK, int(place)]) for place in np.flatnonzero(~parsed.blank)[:LOOK]]
    return all(cell not in column for cell, column in below) and any(
        (each := parse(column)).numeric.any() and (each.numeric | each.blank).all() for _, column in below
    )


def _closing(sheet: Sheet, place: int) -> str | None:
    columns = [*([] if sheet.row_names is None else [sheet.row_names]), *sheet.cells]
    row = [each[place] for each in columns]
    lead = next((index for index, cell in enumerate(row) if cell), 0)
    if (columns[lead] == row[lead]).sum() > 1:
        return None  # A category may be called "total" or "average".
    rest = parse(pl.Series(row[lead + 1 :], dtype=pl.String))
    if CLOSING.fullmatch(row[lead]) and (rest.numeric | rest.blank).all():
        return "a total"
    alone = lead == 0 and not any(row[1:]) and re.search(r"[^\W\d]{2}.* ", row[0])
    return "a note" if alone else None
