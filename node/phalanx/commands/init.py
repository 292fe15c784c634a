"""`phalanx init`: a small project that runs as it is."""

import os
from pathlib import Path

from phalanx.commands import columns
from phalanx.commands.columns import Source
from phalanx.run import writing
from phalanx.store import files
from phalanx.tables import draft, recipe

RUN_TOML = """\
# Try it on this machine:  phalanx check run.toml && phalanx cluster run.toml
seed = 0
steps = 1000           # At each site. Phalanx chooses how often to exchange, from the links that it finds.

[network]
nodes = 3              # For real sites, delete this and list them as [[peers]]: `phalanx keygen` prints an entry.
topology = "complete"

[training]
lr = 0.1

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

NOTES = recipe.NOTES | {
    "": "Try it on this machine:  phalanx check run.toml && phalanx cluster run.toml",
    "network": "For real sites, start from `phalanx card` and `phalanx assemble`.",
    "task.data": "On this machine the nodes share it out. A real site names its own file with --data.",
    "task.schema": (
        "Every site must use this same schema. It was drafted from your file, and gives away your categories and\n"
        "rounded figures of your numbers, so read it before you share it.\n"
        "[privacy] does not cover it: for that, put in categories and round figures that you knew beforehand."
    ),
}


def init(folder: Path, source: Source | None) -> list[Path]:
    """Write the project, and return its files."""
    files.refuse_to_replace(*(folder / name for name in ("run.toml", "task.py")[: 1 if source else 2]))
    texts = {"run.toml": _csv_run(folder, source)} if source else {"run.toml": RUN_TOML, "task.py": TASK_PY}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in texts]


def _csv_run(folder: Path, source: Source) -> str:
    survey = source.survey("self")
    schema, table = draft.of_one(survey), survey.table
    task = {"name": "csv", "data": os.path.relpath(source.path.resolve(), folder.resolve())}
    task |= recipe.task(schema, table.label, table.time, table.event)
    print(*columns.decisions(survey, schema), sep="\n")
    whole = source.reading.model_dump(exclude_defaults=True)
    document = {"seed": 0, **recipe.settings(schema), "network": {"nodes": 3}, "task": task | whole}
    return writing.dumps(document, NOTES)
