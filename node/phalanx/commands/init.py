"""`phalanx init`: a small project that runs as it is."""

import json
import os
from pathlib import Path

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Column, TaskSection
from phalanx.store import files

HEAD = """\
# Try it on this machine:  phalanx check run.toml && phalanx cluster run.toml
seed = 0
steps = 1000           # At each site. Phalanx chooses how often to exchange, from the links that it finds.

[network]
nodes = 3              # For real sites, delete this and list them as [[peers]]: `phalanx keygen` prints an entry.
topology = "complete"

[training]
lr = 0.1

"""

PYTHON_TASK = """\
[task]
name = "task.py:build"
options = { hidden = 32 }  # Keyword arguments for `build`.
"""

TASK_PY = '''\
"""Put your own model and data here. Phalanx seeds torch first, so every site builds the same model."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import phalanx


def points(seed: int) -> TensorDataset:
    inputs = torch.randn(500, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def build(node: phalanx.NodeInfo, hidden: int) -> phalanx.Task:
    """Called once at each site. `node.name` and `node.index` say which, so load that site's data alone."""
    return phalanx.Task(
        model=nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 2)),
        train=points(seed=node.index),
        test=points(seed=1000 + node.index),
        loss=nn.functional.cross_entropy,
    )
'''

CSV_TASK = """\
[task]
name = "csv"
data = {data}  # On this machine the nodes share it out. A real site names its own file with --data.
label = {label}
model = "mlp"  # Or "logistic".

# Every site must use this same schema. It was drafted from your file, and gives away your categories and
# your rounded means and spreads, so read it before you share it. Add the categories that other sites have.
# [privacy] does not cover it: for that, put in categories and round figures that you knew beforehand.
[task.schema]
label = {target}

[task.schema.columns]
{columns}
"""


def init(folder: Path, data: Path | None, label: str | None) -> list[Path]:
    """Write the project, and return its files."""
    if bool(data) != bool(label):
        raise PhalanxError("--csv and --label go together: the file, and the column to predict")
    texts = {"run.toml": HEAD + PYTHON_TASK, "task.py": TASK_PY}
    if data and label:
        texts = {"run.toml": HEAD + _csv_task(folder, data, label)}
    files.refuse_to_replace(*(folder / name for name in texts))
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in texts]


def _csv_task(folder: Path, data: Path, label: str) -> str:
    from phalanx.tables import schema as schemas
    from phalanx.tables import sheet as sheets
    from phalanx.tables.cells import Numbers

    schema = schemas.infer(Numbers(sheets.read(data, [label]), None), TaskSection(label=label))
    return CSV_TASK.format(
        data=_toml(os.path.relpath(data.resolve(), folder.resolve())),
        label=_toml(label),
        target=_column(schema.label),
        columns="\n".join(f"{_toml(name)} = {_column(column)}" for name, column in schema.columns.items()),
    )


def _column(column: Column) -> str:
    keys = {"categories"} if column.categories else {"mean", "scale", *(["missing"] if column.missing else [])}
    return f"{{ {', '.join(f'{key} = {_toml(value)}' for key, value in column.model_dump(include=keys).items())} }}"


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
