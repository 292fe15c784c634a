"""Reading a site's file for `init` and `card`, and telling the user what each column was taken for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from phalanx.run.task_section import Reading, Schema
from phalanx.run.writing import shown
from phalanx.tables import draft, summary
from phalanx.tables import sheet as sheets
from phalanx.tables.cells import Cells
from phalanx.tables.summary import Summary, Survey, Wishes

MOST_LINES = 120
"""Beyond this many columns, plain numbers are only counted."""


@dataclass(frozen=True)
class Source:
    path: Path
    wishes: Wishes
    reading: Reading = field(default_factory=Reading)

    def survey(self, audience: Literal["others", "self"]) -> Survey:
        expected = [self.wishes.label, *filter(None, [self.wishes.time]), *self.wishes.kinds]
        sheet = sheets.read(self.path, expected, self.reading)
        return summary.survey(Cells(sheet, self.reading), self.wishes, audience)


def decisions(survey: Survey, schema: Schema | None = None) -> Iterator[str]:
    table, lines, plain = survey.table, {}, 0
    for name, each in table.columns.items():
        reason = survey.reasons.get(name, "")
        if name == table.label:
            lines[name] = f"the label: {_describe(each)}"
        elif each.kind == "unused" or (schema and name not in schema.columns):
            lines[name] = f"left out: {reason if each.kind == 'unused' else 'the same in nearly every row'}"
        elif len(table.columns) > MOST_LINES and each.kind == "number" and not each.placeholders and not reason:
            plain += 1
        else:
            lines[name] = _describe(each) + f" ({reason})" * bool(reason)
    if table.time:
        lines[table.time] = "the time to the event, or to the end of follow-up"
        if schema and schema.label.categories:
            lines[table.label] += f"; the event is {schema.label.categories[draft.event(schema.label, table.event)]!r}"
    width = min(32, max(map(len, lines)))
    yield f"{survey.rows:,} rows. To overrule a line, use --ignore, --number, --category or --date COLUMN."
    yield from (shown(f"  {name:{width}}  {line}") for name, line in lines.items())
    yield from [f"  and {plain:,} columns of numbers"] * bool(plain)
    yield from map(shown, survey.remarks)
    yield from (f"warning: {shown(warning)}" for warning in survey.warnings)


def _describe(each: Summary) -> str:
    if each.kind == "category":
        names = ", ".join(name[:24] for name in list(each.shares)[:5]) + ", ..." * (len(each.shares) > 5)
        count = f"{len(each.shares)} categor{'y' if len(each.shares) == 1 else 'ies'}"
        words = f"{count}: {names}{', and rare ones together' * each.other}"
    elif each.kind == "date":
        words = "a date"
    else:
        words = f"a number, {each.mean:g} ± {each.spread:g}" if each.spread else f"always {each.mean:g}"
    if each.missing:
        words += f"; {max(0.01, each.missing):.0%} missing"
    if each.placeholders:
        held = (repr(value) if isinstance(value, str) else f"{value:g}" for value in each.placeholders)
        words += f", counting the placeholder {' and '.join(held)}"
    return words
