"""`phalanx predict` and `phalanx evaluate`: scoring a sheet with a saved model."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from phalanx.commands.models import locate, origin
from phalanx.errors import PhalanxError
from phalanx.run.task_section import Reading
from phalanx.run.writing import shown
from phalanx.tasks import explanation, predictions
from phalanx.tasks.table_model import TableModel

MOST_LINES = {"importance": 15}
MOST_TERMS = 200


def load(source: Path, threshold: float | None = None) -> TableModel:
    return TableModel.load(path := locate(source), origin(path), threshold)


def explain(source: Path) -> dict[str, Any] | None:
    """For the report: what a model of the csv task has learnt. None if `source` holds no such model."""
    try:
        model = load(source)
    except PhalanxError:
        return None
    importance = dict(islice(explanation.importance(model).items(), MOST_LINES["importance"]))
    coefficients = {
        title: dict(islice(terms.items(), MOST_TERMS)) for title, terms in explanation.coefficients(model).items()
    }
    return {"importance": importance, "coefficients": coefficients, **predictions.decision(model)}


def evaluate(
    model: TableModel, data: Path, reading: Reading, site: str | None, label: str | None, as_json: bool
) -> str:
    if not (label := label or model.task.label):
        raise PhalanxError("this model's file does not name its label; give the column with --label")
    model = replace(model, task=model.task.model_copy(update={"label": label}))
    figures = predictions.evaluate(model, data, reading, site)
    return json.dumps(_finite(figures), indent=2) if as_json else "\n".join(_lines(figures, ""))


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _lines(figures: Mapping[str, object], indent: str) -> Iterator[str]:
    width = max(map(len, figures), default=0)
    for name, value in figures.items():
        if isinstance(value, dict):
            most = MOST_LINES.get(name, MOST_TERMS)
            yield shown(f"{indent}{name}")
            yield from _lines(dict(islice(value.items(), most)), f"{indent}  ")
            yield from [f"{indent}  and {len(value) - most:,} more, which --json gives"] * (len(value) > most)
        else:
            text = f"{value:.4g}".replace("nan", "not defined on these rows") if isinstance(value, float) else value
            yield shown(f"{indent}{name:{width}}  {text}")
