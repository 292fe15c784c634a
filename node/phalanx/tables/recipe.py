"""The settings that `init` and `assemble` write for a table."""

from typing import Any

from phalanx.run.task_section import Schema
from phalanx.tables import draft

NOTES = {
    "steps": "At each site. Phalanx chooses how often to exchange, from the links that it finds.",
    "training.outer_momentum": "Parts of this model settle within one round, and momentum would throw them off.",
    "task.model": '"auto" blends linear models, curves and a network. "linear" gives coefficients that can be read.',
}


def settings(schema: Schema, private: bool = False) -> dict[str, Any]:
    """The keys of a run file. Under privacy the batch follows from the budget."""
    rows = schema.rows
    steps = 600 if rows <= 1000 else 1000 if rows <= 10_000 else 1500 if rows <= 100_000 else 2000
    batch = None if private or rows <= 1000 else 128 if rows <= 100_000 else 256
    training = {} if private else {"outer_momentum": 0.0}
    return {"steps": steps, "training": training | ({"batch_size": batch} if batch else {})}


def task(schema: Schema, label: str, time: str | None, event: str | None) -> dict[str, Any]:
    """The keys of [task] that say what is learnt."""
    keys: dict[str, Any] = {"label": label, "model": "linear" if time else "auto"}
    if time:
        keys |= {"time": time, "event": (schema.label.categories or [])[draft.event(schema.label, event)]}
    return keys | {"schema": schema.model_dump(exclude_defaults=True)}
