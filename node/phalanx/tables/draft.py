"""Drafting one schema from the summaries of one site's columns, or of several sites'."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Column, Schema, TaskSection
from phalanx.tables import summary as summaries
from phalanx.tables.cells import Cells, category
from phalanx.tables.kinds import Kind
from phalanx.tables.summary import GROUPS, MAX_CATEGORIES, MAX_CLASSES, Summary, Survey, Wishes, rounded

Part = tuple[int, Summary]
"""A site's rows, and its summary of a column."""

MOST_BENT = 300
"""With more numbers than this, each has one slope. There would be too few rows to learn more."""
EVENTS = {"1", "yes", "y", "true", "t", "dead", "died", "deceased", "death", "event", "failed", "failure", "relapse"}


def infer(cells: Cells, task: TaskSection) -> tuple[Schema, Survey]:
    """For a run file that has no schema."""
    assert task.label
    kinds: dict[str, Kind] = dict.fromkeys(task.ignore, "unused")
    if task.target:
        kinds[task.label] = "number" if task.target == "number" else "category"
    survey = summaries.survey(cells, Wishes(task.label, task.time, task.event, kinds), "self")
    return of_one(survey), survey


def of_one(survey: Survey) -> Schema:
    columns = {name: [(survey.rows, each)] for name, each in survey.table.columns.items()}
    return schema(columns, survey.table.label, survey.rows)


def schema(columns: Mapping[str, Sequence[Part]], label: str, rows: int) -> Schema:
    """The parts of a column must be of one kind. Those that say nothing, or always the same, are left out."""
    target = pool(columns[label], MAX_CLASSES)
    if target is None or len(target.categories or "..") < 2:
        raise PhalanxError(f"the label {label!r} has one value throughout, so there is nothing to learn")
    pooled = {name: spec for name, parts in columns.items() if name != label and (spec := pool(parts, MAX_CATEGORIES))}
    if not pooled:
        raise PhalanxError(
            f"there is no column to learn from besides {label!r}; to use one, give it to --number or --category"
        )
    if sum(bool(spec.knots) for spec in pooled.values()) > MOST_BENT:
        pooled = {name: spec.model_copy(update={"knots": []}) for name, spec in pooled.items()}
    target = target.model_copy(update={"missing": False, "other": False, "knots": []})
    return Schema(label=target, columns=pooled, rows=int(rounded(rows, rows)))


def pool(parts: Sequence[Part], most: int) -> Column | None:
    used = [(rows, each) for rows, each in parts if each.kind != "unused"]
    if not used:
        return None
    gaps = len(used) < len(parts) or any(each.missing for _, each in used)
    if used[0][1].kind != "category":
        spec, held = _number(used, gaps), [value for _, each in parts for value in each.placeholders]
        return spec and spec.model_copy(update={"placeholders": list(dict.fromkeys(held))})
    counts, spellings, total = Counter[str](), dict[str, str](), sum(rows for rows, _ in parts)
    for rows, each in used:
        for name, share in each.shares.items():
            counts[spellings.setdefault(category(name), name)] += math.ceil(rows * share)
    names = sorted((name for name, _ in counts.most_common(most)), key=category)
    other = len(names) < len(counts) or any(each.other for _, each in used)
    if not names or (len(names) == 1 and not other and not gaps):
        return None
    shares = [min(1.0, rounded(counts[name] / total, counts[name] / total)) for name in names]
    return Column(categories=names, shares=shares, other=other)


def _number(parts: Sequence[Part], gaps: bool) -> Column | None:
    weights = [rows * max(1e-6, 1 - each.missing) for rows, each in parts]
    mean = sum(weight * each.mean for weight, (_, each) in zip(weights, parts, strict=True)) / sum(weights)
    squares = [each.spread**2 + (each.mean - mean) ** 2 for _, each in parts]
    first = parts[0][1]
    if not any(each.spread or each.mean != first.mean for _, each in parts):
        return Column(mean=first.mean, missing=True) if gaps else None
    spread = max(1e-30, math.sqrt(sum(np.multiply(weights, squares)) / sum(weights)))
    ends = [end for _, each in parts for end in each.range or ()]
    low, high = min(*ends, rounded(mean - spread / 2, spread)), max(*ends, rounded(mean + spread / 2, spread))
    span = [low, high] if -1e30 <= low < high <= 1e30 else None
    if first.kind == "date":
        return Column(date=True, mean=float(round(mean)), scale=float(round(spread) or 1), missing=gaps, range=span)
    return Column(
        mean=rounded(mean, spread),
        scale=rounded(spread, spread),
        missing=gaps,
        range=span,
        knots=_knots(parts, weights, low, high),
        between=first.between,
    )


def _knots(parts: Sequence[Part], weights: Sequence[float], low: float, high: float) -> list[float]:
    """The values of a number that takes few, or else its ends and about its tenths."""
    mass: dict[float, float] = {}
    for weight, (_, each) in zip(weights, parts, strict=True):
        for value in (values := each.groups or list(map(float, each.shares))):
            mass[value] = mass.get(value, 0.0) + weight / len(values)
    knots = sorted(value for value in mass if low <= value <= high)
    if len(knots) > GROUPS:
        below = np.cumsum([mass[value] for value in knots])
        knots = [knots[place] for place in below.searchsorted(below[-1] * (np.arange(GROUPS) + 0.5) / GROUPS)]
    if any(each.groups for _, each in parts):
        knots += [low, high]
    return sorted(set(knots)) if len(set(knots)) > 2 else []


def event(label: Column, stated: str | None) -> int:
    """Which of a survival label's classes is the event. With 1 and 2 it is 2, as in R."""
    names = list(map(category, label.categories or ()))
    if stated is not None:
        wanted = category(label.spellings.get(stated, stated))
        if wanted not in names:
            raise PhalanxError(f"the event {stated!r} is not among the label's values, {label.categories}")
        return names.index(wanted)
    if sorted(names) == ["1", "2"]:
        return names.index("2")
    if len(names) != 2 or len(found := EVENTS.intersection(names)) != 1:
        raise PhalanxError(f"say which of {label.categories} means that the event happened, with --event or task.event")
    return names.index(found.pop())
