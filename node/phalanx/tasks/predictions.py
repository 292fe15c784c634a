"""`phalanx predict` and `phalanx evaluate`: scoring a sheet with a model of the csv task."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from phalanx.errors import PhalanxError, unknown
from phalanx.run.task_section import Reading, SiteReading
from phalanx.tables import asides, encoding, examples
from phalanx.tables import sheet as sheets
from phalanx.tables.cells import Cells
from phalanx.tasks import explanation
from phalanx.tasks.goals import Classes, Survival, TwoClasses
from phalanx.tasks.table_model import TableModel

log = logging.getLogger("phalanx")

NUMBER = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?%?", re.IGNORECASE)


def predict(model: TableModel, data: Path, reading: Reading, name: str | None = None) -> str:
    """The rows of `data` with the predictions added, as CSV text. A row that is not data gets none."""
    site = _site(model, reading, name)
    sheet = sheets.read(data, encoding.sources(model.schema, site), site)
    kept, remarks = asides.drop(sheet)
    encoder = encoding.Encoder(Cells(sheet.only(kept), site), model.schema, site)
    names, added = _cells(model, model.outputs(torch.from_numpy(encoder.features())), sheet.separator == ";")
    if taken := [each for each in names if sheets.fold(each) in sheet.headers]:
        raise PhalanxError(f"{data} already has a column {taken[0]!r}")
    for remark in remarks + encoder.remarks:
        log.warning("%s", remark)
    header, columns = list(sheet.headers.values()), sheet.cells.get_columns()
    if sheet.row_names is not None:
        header, columns = ["", *header], [sheet.row_names, *columns]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=(sheet.separator or "").strip(" ") or ",", lineterminator="\n")
    writer.writerow(map(as_text, [*header, *names]))
    for row, is_data in zip(zip(*(each.to_list() for each in columns), strict=True), kept, strict=True):
        writer.writerow(map(as_text, [*row, *(next(added) if is_data else [""] * len(names))]))
    return text.getvalue()


def evaluate(model: TableModel, data: Path, reading: Reading, name: str | None = None) -> dict[str, object]:
    """The model's figures on a labelled file, the leading ones first."""
    site, goal = _site(model, reading, name), model.goal
    sheet = sheets.read(data, examples.columns(model.task, model.schema, site), site)
    found = examples.read(Cells(sheet, site), model.schema, model.task, site, keeps_far=True)
    for remark in found.remarks:
        log.warning("%s", remark)
    inputs, targets = torch.from_numpy(found.inputs), torch.from_numpy(found.targets)
    decided = model.decide(outputs := model.outputs(inputs))
    figures: dict[str, object] = {"rows": len(targets)}
    figures |= {name: metric(decided, targets) for name, metric in goal.metrics().items()}
    if isinstance(goal, TwoClasses):
        figures |= {"auroc": goal.auroc(outputs, targets), **decision(model)}
    if isinstance(goal, Classes):
        right = (decided.argmax(dim=1) == targets).double()
        figures |= {"accuracy": float(right.mean()), "log loss": float(goal.loss(outputs, targets))}
        classes = enumerate(model.schema.label.categories or ())
        figures["recall by class"] = {name: float(right[targets == index].mean()) for index, name in classes}
    figures["importance"] = explanation.importance(model, inputs)
    if coefficients := explanation.coefficients(model):
        figures["coefficients"] = coefficients
    return figures


def decision(model: TableModel) -> dict[str, object]:
    """With two classes: the one that is looked for, and the probability above which it is predicted."""
    if not isinstance(model.goal, TwoClasses):
        return {}
    return {"class": (model.schema.label.categories or [])[model.goal.sought], "threshold": model.probability()}


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell) else cell


def _site(model: TableModel, reading: Reading, name: str | None) -> SiteReading:
    """How the file is read: as the options say, and otherwise as the site's file was in training."""
    if name and name not in model.members:
        raise unknown("site", name, model.members)
    if not name and (converting := [site for site, each in model.task.sites.items() if each.convert]):
        raise PhalanxError(
            f"the sites' units differ ({converting[0]}'s are converted), so say whose this file has with --as NAME"
        )
    usual, given = model.task.reading(name), reading.model_dump(exclude_defaults=True)
    return usual.model_copy(update=given | {"missing": [*usual.missing, *reading.missing]})


def _cells(model: TableModel, outputs: torch.Tensor, commas: bool) -> tuple[list[str], Iterator[list[str]]]:
    """The new columns' names, and each row's cells."""

    def written(value: float) -> str:
        # A file with semicolons belongs to a spreadsheet that would take 0.250 for 250.
        return f"{value:.8g}".replace(".", "," if commas else ".")

    label = model.schema.label
    if isinstance(model.goal, Survival):
        return ["prediction"], ([written(risk)] for risk in outputs[:, 0].tolist())
    if not (classes := label.categories):
        return ["prediction"], (
            [written(each)] for each in (outputs[:, 0].double() * label.scale + label.mean).tolist()
        )
    rows = zip(model.decide(outputs).argmax(dim=1).tolist(), outputs.double().softmax(dim=1).tolist(), strict=True)
    names = ["prediction", *(f"probability of {name}" for name in classes)]
    return names, ([classes[chosen], *map(written, shares)] for chosen, shares in rows)
