"""`phalanx predict` and `phalanx evaluate`: scoring a sheet with a saved model."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from phalanx.commands.models import locate, origin
from phalanx.errors import PhalanxError
from phalanx.run.task_section import Reading
from phalanx.run.writing import shown
from phalanx.tasks import predictions
from phalanx.tasks.table_model import TableModel

MOST_LINES = {"importance": 15}
MOST_TERMS = 200


def load(source: Path, threshold: float | None = None) -> TableModel:
    return TableModel.load(path := locate(source), origin(path), threshold)


def predict(source: Path, data: Path, reading: Reading, threshold: float | None = None) -> str:
    return predictions.predict(load(source, threshold), data, reading)


def evaluate(
    source: Path, data: Path, reading: Reading, label: str | None, threshold: float | None, as_json: bool
) -> str:
    model = load(source, threshold)
    if not (label := label or model.task.label):
        raise PhalanxError("this model's file does not name its label; give the column with --label")
    figures = predictions.evaluate(replace(model, task=model.task.model_copy(update={"label": label})), data, reading)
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
