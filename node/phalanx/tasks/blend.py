"""A model for tables that tunes itself as it trains.

No penalty or size suits every table, and sites cannot try several runs over slow links. So several candidates train
side by side: linear ones, additive ones and a network. Each has a copy for each fold of the rows, which never trains
on that fold. Their predictions for the rows that they have not seen train the weights of the blend. That is stacking,
with the cross-validation inside the one run. All of it is parameters, so all sites end with the same choice.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.run.task_section import Schema
from phalanx.tables import encoding
from phalanx.tasks.goals import Goal, TwoClasses

FOLDS = 4
RECALL = 0.6
"""The share of a rare class's rows that the threshold is set to find."""
THRESHOLD_GAIN = 3.0
MOST_WEIGHTS = 100_000
"""Where one linear candidate has more weights than this, there are fewer of them."""
P = dict(lr=0.01, wd=0.1, hidden=0, gate=0.03, lin=0.03, prior=2.0, res=1, ramps=1, drop=0.0, first=1.0, l1=0.0)


class Candidates(nn.Module):
    """Linear models of the same inputs. Each has a ridge and a lasso penalty, given for the sum over all rows."""

    def __init__(self, inputs: int, outputs: int, penalties: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self._shape = len(penalties), FOLDS, outputs
        self.weight = nn.Parameter(torch.zeros(math.prod(self._shape), inputs))
        self.bias = nn.Parameter(torch.zeros(math.prod(self._shape), 1))
        self.penalties = nn.Buffer(torch.tensor(penalties).repeat_interleave(FOLDS * outputs, 0), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """From (inputs, rows) to (candidates, folds, outputs, rows)."""
        return torch.addmm(self.bias, self.weight, inputs).view(*self._shape, -1)

    def penalty(self) -> Tensor:
        """A stand-in that has the penalty's gradient, and costs less to work out."""
        fixed = self.weight.detach()
        return (self.weight * (self.penalties[:, :1] * fixed + self.penalties[:, 1:] * fixed.sign())).sum()


class Networks(nn.Module):
    """One multilayer perceptron for each fold."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            (2 * torch.rand(FOLDS, after, before) - 1) / math.sqrt(before) for before, after in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(FOLDS, size, 1) for size in sizes[1:])

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.expand(FOLDS, -1, -1)
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = torch.baddbmm(bias, weight, hidden.relu() if index else hidden)
            if P["drop"] and self.training and index == 0:
                hidden = nn.functional.dropout(hidden, P["drop"])
        return hidden[None]


class Blend(nn.Module):
    """It reads the first `width` inputs of a row. In training the one after them is the row's fold."""

    def __init__(self, schema: Schema, goal: Goal, linear: bool) -> None:
        super().__init__()
        self.goal, self.width, self.rows = goal, encoding.width(schema), schema.rows
        centre, ramps = _layout(schema)
        self.centre, self.start = nn.Buffer(centre, persistent=False), nn.Buffer(goal.start(), persistent=False)
        self.ramps = nn.Buffer(torch.tensor(ramps).view(-1, 4), persistent=False)
        self.bent = nn.Buffer(self.ramps[:, 0].long(), persistent=False)
        lasso = math.sqrt(self.rows * math.log(1 + self.width)) / 4
        penalties = [(10.0, 0.0), (0.1, lasso), (0.1, 0.0), (max(200.0, self.width), 0.0)]
        many = self.width * goal.free > MOST_WEIGHTS
        self.linear = Candidates(self.width, goal.free, penalties[: 2 if many else None])
        self.additive = self.networks = None
        count = 2 if many else len(penalties)
        if ramps and not linear and not many:
            penalties = [(3.0, lasso / 8), (40.0, 0.0)][: 1 if goal.free > 4 else None]
            self.additive, count = Candidates(self.width + len(ramps), goal.free, penalties), count + len(penalties)
        if not linear:
            hidden = int(P["hidden"]) or (128 if self.rows > 10_000 else 64 if self.rows > 1000 else 32)
            hidden = min(hidden, max(16, MOST_WEIGHTS // self.width))
            self.networks = Networks([self.width + len(ramps) * int(P["ramps"]), hidden, hidden, goal.free])
            count += 1
        self.votes = nn.Parameter(torch.zeros(count, 1, 1))
        self.gain = nn.Parameter(torch.zeros(()))
        self.cut = nn.Parameter(torch.zeros(())) if isinstance(goal, TwoClasses) and goal.rare else None
        self.bias = nn.Parameter(torch.zeros(goal.outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._blend(self._candidates(inputs).mean(dim=1))

    def threshold(self) -> Tensor:
        """The log odds from which the class that is looked for is predicted."""
        return self.start[0] * 0 if self.cut is None else (self.start[0] + THRESHOLD_GAIN * self.cut).clamp(max=0)

    def training_loss(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and outputs for unseen rows. The loss also carries the gradients of all that is trained besides."""
        scores = self._candidates(inputs)
        unseen = (inputs[:, -1].detach().long() % FOLDS == torch.arange(FOLDS, device=inputs.device)[:, None]).float()
        outputs = self._blend((scores.detach() * unseen[:, None]).sum(dim=1))
        loss = self.goal.loss(outputs, targets)
        penalty = sum(each.penalty() for each in (self.linear, self.additive) if each)
        penalty = penalty + P["prior"] * (self.votes.square().sum() / 20 + 5 * self.gain.square())
        besides = self.goal.losses(scores, targets, 1 - unseen) + penalty / self.rows
        if self.cut is not None and isinstance(self.goal, TwoClasses):
            # The probabilities say how many of the class lie above the cut, with less noise than the few labels do.
            margins, cut = self.goal.margin(outputs.detach()), self.start[0] + THRESHOLD_GAIN * self.cut
            besides = besides + cut * (margins.sigmoid() * (RECALL - (margins > cut).float())).mean()
        return loss + (besides - besides.detach()), outputs

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Adam moves every weight by about its rate, and correlated inputs add up. So wider layers get lower rates.

        `parameters` are this model's, or those of an agent's copy of it.
        """
        groups: dict[str, dict[str, Any]] = {"": {"lr": P["gate"] / 4}, "votes": {"lr": P["gate"]}}
        for name, each in ("linear", self.linear), ("additive", self.additive):
            if each:
                groups[name] = {"lr": P["lin"] * min(1.0, 5 / math.sqrt(each.weight.shape[1]))}
        if self.networks:
            lr = P["lr"] * min(1.0, 16 / math.sqrt(self.networks.weights[0].shape[2]))
            groups["networks"] = {"lr": lr, "weight_decay": P["wd"] * 5000 / max(200, self.rows)}
        for (path, _), parameter in zip(self.named_parameters(), parameters, strict=True):
            groups.get(path.partition(".")[0], groups[""]).setdefault("params", []).append(parameter)
        return torch.optim.AdamW(list(groups.values()), betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def _candidates(self, inputs: Tensor) -> Tensor:
        """(candidates, folds, free, rows)"""
        plain = (inputs[:, : self.width] - self.centre).T.contiguous()
        scores = [self.linear(plain)]
        if self.networks:
            _, low, slope, centre = self.ramps.T[..., None]
            ramps = ((plain[self.bent] - low) * slope).clamp(0, 1) - centre
            both = torch.cat([plain, ramps])
            scores += [self.additive(both)] if self.additive else []
            deep = self.networks((both if P["ramps"] else plain).clamp(-4, 4))
            scores.append(deep + scores[0][:1].detach() if P["res"] else deep)
        return torch.cat(scores) + self.start[:, None]

    def _blend(self, scores: Tensor) -> Tensor:
        """From (candidates, free, rows) to (rows, outputs)."""
        mixed = (scores * self.votes.softmax(dim=0)).sum(dim=0).T
        return self.goal.widen(self.start + (mixed - self.start) * self.gain.exp()) + self.bias


def _layout(schema: Schema) -> tuple[Tensor, list[tuple[float, float, float, float]]]:
    """Each input's mean. And for each stretch between two knots: its input, its start, 1 / its length, its mean."""
    centre, ramps = torch.zeros(encoding.width(schema)), []
    for name, place in encoding.places(schema).items():
        spec = schema.columns[name]
        if spec.shares:
            centre[place.start : place.start + len(spec.shares)] = torch.tensor(spec.shares)
        knots = [(knot - spec.mean) / spec.scale for knot in spec.knots]
        for index, (low, high) in enumerate(pairwise(knots)):
            ramps.append((float(place.start), low, 1 / max(1e-6, high - low), 1 - (index + 0.5) / (len(knots) - 1)))
    return centre, ramps
