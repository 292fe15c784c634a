"""`phalanx predict`: scoring a CSV file with a model of the csv task."""

import csv
import io
import re
from pathlib import Path

import torch

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Schema
from phalanx.tables import schema as schemas
from phalanx.tables import sheet as sheets
from phalanx.tables.cells import Numbers

NUMBER = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?%?", re.IGNORECASE)


def predict(model: torch.nn.Module, schema: Schema, data: Path, decimal: str | None) -> str:
    """The rows of `data` with the predictions added, as CSV text."""
    sheet = sheets.read(data, list(schema.columns))
    with torch.no_grad():
        outputs = torch.cat([model(rows) for rows in schemas.features(Numbers(sheet, decimal), schema).split(4096)])
    if classes := schema.label.categories:
        names = ["prediction", *(f"probability of {name}" for name in classes)]
        shares = outputs.softmax(dim=1).tolist()
        added = [[classes[row.index(max(row))], *(f"{share:.4f}" for share in row)] for row in shares]
    else:
        values = (outputs[:, 0].double() * schema.label.scale + schema.label.mean).tolist()
        names, added = ["prediction"], [[f"{value:.8g}"] for value in values]
    if taken := [name for name in names if sheets.fold(name) in sheet.headers]:
        raise PhalanxError(f"{data} already has a column {taken[0]!r}")
    if sheet.separator == ";":
        # Such a file belongs to a spreadsheet that would take 0.250 for 250.
        added = [[*row[: bool(classes)], *(each.replace(".", ",") for each in row[bool(classes) :])] for row in added]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sheet.separator, lineterminator="\n")
    writer.writerow(map(as_text, [*sheet.headers.values(), *names]))
    writer.writerows(map(as_text, [*row, *more]) for row, more in zip(sheet.cells.iter_rows(), added, strict=True))
    return text.getvalue()


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell) else cell
