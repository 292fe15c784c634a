"""What a model of the csv task has learnt: which columns matter, and a linear one's coefficients."""

import torch
from torch import Tensor

from phalanx.run.task_section import Schema
from phalanx.tables import dates, encoding
from phalanx.tasks.goals import Classes, Number, TwoClasses
from phalanx.tasks.table_model import TableModel

ROWS = 512
MOST_TRIED = 100
"""Of more columns than this, only those with the steepest slopes are tried."""


def importance(model: TableModel, inputs: Tensor | None = None) -> dict[str, float]:
    """Each column's share of how far the outputs move when one column is shuffled, from the greatest down.

    With no `inputs`, rows are drawn from the schema, so that the answer says nothing more of any site's rows.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = _draw(model.schema, generator) if inputs is None else inputs
    inputs = inputs[torch.randperm(len(inputs), generator=generator)[:ROWS]]
    places, before, moves = encoding.places(model.schema), _scores(model, model.outputs(inputs)), {}
    if len(places) > MOST_TRIED:
        tracked = inputs.clone().requires_grad_()
        [slopes] = torch.autograd.grad(_scores(model, model.module(tracked)).abs().sum(), tracked)
        steepness = slopes.abs().mean(dim=0) * inputs.std(dim=0, correction=0)
        places = dict(sorted(places.items(), key=lambda pair: -float(steepness[pair[1]].sum()))[:MOST_TRIED])
    for name, place in places.items():
        shuffled = inputs.clone()
        shuffled[:, place] = inputs[:, place].roll(1, dims=0)
        moves[name] = float((_scores(model, model.outputs(shuffled)) - before).square().mean().sqrt())
    total = sum(moves.values()) or 1.0
    return {name: moves[name] / total for name in sorted(moves, key=lambda name: -moves[name])}


def coefficients(model: TableModel) -> dict[str, dict[str, float]]:
    """For a linear model: by what is predicted, its change for one unit of each column. Otherwise nothing.

    A category is compared with its column's commonest.
    """
    if model.task.model not in ("linear", "logistic"):
        return {}
    schema, zero = model.schema, torch.zeros(encoding.width(model.schema))
    base = _scores(model, model.outputs(zero[None]))[0].double()
    slopes = torch.autograd.functional.jacobian(lambda row: _scores(model, model.module(row[None]))[0], zero).double()
    terms = {}
    for name, place in encoding.places(schema).items():
        spec, own = schema.columns[name], slopes[:, place].T
        if spec.categories:
            usual = spec.shares.index(max(spec.shares)) if spec.shares else 0
            base = base + own[usual]
            for index, each in enumerate([*spec.categories, *["(other)"] * spec.other]):
                if index != usual:
                    terms[f"{name}: {each}, against {spec.categories[usual]}"] = own[index] - own[usual]
            continue
        base = base - own[0] * spec.mean / spec.scale
        terms[f"{name}: year" if spec.date else name] = own[0] / spec.scale
        more = [*["missing, against the mean"] * spec.missing, *dates.PARTS * spec.date]
        terms |= {f"{name}: {part}": slope for part, slope in zip(more, own[1:], strict=True)}
    scale, mean = (schema.label.scale, schema.label.mean) if isinstance(model.goal, Number) else (1.0, 0.0)
    return {
        title: ({} if model.task.time else {"(intercept)": float(base[index]) * scale + mean})
        | {name: float(slope[index]) * scale for name, slope in terms.items()}
        for index, title in enumerate(_titles(model))
    }


def _scores(model: TableModel, outputs: Tensor) -> Tensor:
    """Adding the same to every class's output changes nothing, so that part is taken out."""
    if isinstance(model.goal, TwoClasses):
        return model.goal.margin(outputs)[:, None]
    return outputs - outputs.mean(dim=1, keepdim=True) if isinstance(model.goal, Classes) else outputs


def _titles(model: TableModel) -> list[str]:
    classes = model.schema.label.categories or []
    if isinstance(model.goal, TwoClasses):
        return [f"log odds of {classes[model.goal.sought]}"]
    if isinstance(model.goal, Classes):
        return [f"score of {name}" for name in classes]
    return ["log hazard" if model.task.time else model.task.label or "the label"]


def _draw(schema: Schema, generator: torch.Generator) -> Tensor:
    inputs = torch.zeros(ROWS, encoding.width(schema))
    for name, place in encoding.places(schema).items():
        spec, part = schema.columns[name], inputs[:, place]
        if spec.categories:
            shares = torch.tensor(spec.shares or [1.0] * len(spec.categories)) + 1e-9
            part[torch.arange(ROWS), torch.multinomial(shares, ROWS, replacement=True, generator=generator)] = 1
            continue
        low, high = ((end - spec.mean) / spec.scale for end in spec.range or (-torch.inf, torch.inf))
        part[:, 0] = torch.randn(ROWS, generator=generator).clamp(low, high)
        if spec.date:
            part[:, 1 + spec.missing :] = 2 * torch.rand(ROWS, len(dates.PARTS), generator=generator) - 1
    return inputs
