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
from phalanx.tasks.bends import Bends
from phalanx.tasks.goals import Goal, Number, TwoClasses

FOLDS = 4
RECALL = 0.6
"""The share of a rare class's rows that the threshold is set to find."""
CUT_GAIN = 3.0
"""The threshold may have to move by several units of log odds, which Adam's small steps would not reach."""
MOST_WEIGHTS = 100_000
"""Where one linear model has more weights than this, there are fewer candidates."""
NARROW = 100
"""With more inputs than this, rates fall in proportion."""
HANDICAP = 3.0
"""In log odds. A candidate that is not linear must earn its weight, which on few rows it may do by chance."""
LASSO = 1
"""The place of the lasso among the linear candidates."""
RATE, NETWORK_RATE = 0.03, 0.006
DECAY = 750.0
"""The network's weight decay, times the number of rows."""
DROPOUT = 0.25


class Candidates(nn.Module):
    """Linear models of the same inputs. Each has a ridge and a lasso penalty, given for the sum over all rows.

    Among many inputs, ridge gives all of them small weights, and lasso gives a few of them large ones. A candidate
    with a strong ridge therefore moves at a slower pace, which also keeps it steady where the inputs are correlated.
    """

    penalties: Tensor
    paces: Tensor

    def __init__(self, inputs: int, outputs: int, penalties: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.shape = len(penalties), FOLDS, outputs
        self.weight = nn.Parameter(torch.zeros(math.prod(self.shape), inputs))
        self.bias = nn.Parameter(torch.zeros(math.prod(self.shape), 1))
        each = torch.tensor(penalties).repeat_interleave(FOLDS * outputs, 0)
        self.register_buffer("penalties", each, persistent=False)
        paces = (NARROW / inputs) ** (each[:, :1] / 20).clamp(max=1)
        self.register_buffer("paces", paces.clamp(max=1), persistent=False)

    def slopes(self) -> Tensor:
        return self.weight * self.paces

    def forward(self, inputs: Tensor) -> Tensor:
        """From (inputs, rows) to (candidates, folds, outputs, rows)."""
        return torch.addcmul(self.bias, self.paces, self.weight @ inputs).view(*self.shape, -1)

    def penalty(self, noise: float) -> Tensor:
        """A stand-in that has the penalty's gradient, and costs less to work out."""
        slopes, (ridge, lasso) = self.slopes(), self.penalties.T[..., None]
        fixed = slopes.detach()
        penalty: Tensor = (slopes * (noise * ridge * fixed + math.sqrt(noise) * lasso * fixed.sign())).sum()
        return penalty

    def rate(self) -> float:
        return RATE * min(1.0, 5 / math.sqrt(self.weight.shape[1]))


class Networks(nn.Module):
    """One multilayer perceptron for each fold. Fewer rows get a narrower one, with dropout."""

    def __init__(self, inputs: int, outputs: int, rows: int) -> None:
        super().__init__()
        hidden = min(128 if rows > 10_000 else 64 if rows > 300 else 32, max(16, MOST_WEIGHTS // inputs))
        self._dropout = DROPOUT if rows <= 5000 else 0.0
        sizes = inputs, hidden, hidden, outputs
        self.weights = nn.ParameterList(
            (2 * torch.rand(FOLDS, after, before) - 1) / math.sqrt(before) for before, after in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(FOLDS, size, 1) for size in sizes[1:])

    def forward(self, inputs: Tensor, seen: Tensor | None) -> Tensor:
        """From (inputs, rows) to (1, folds, outputs, rows). Only the rows that a fold has `seen` get dropout."""
        hidden = inputs.expand(FOLDS, -1, -1)
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if index == 1 and self._dropout and seen is not None:
                rate = self._dropout * seen[:, None]
                hidden = hidden * ((torch.rand_like(hidden[0]) >= rate) / (1 - rate))
            hidden = torch.baddbmm(bias, weight, hidden.relu() if index else hidden)
        return hidden[None]

    def rate(self) -> float:
        return NETWORK_RATE * min(1.0, 3 * NARROW / self.weights[0].shape[2])


class Blend(nn.Module):
    """It reads the first `width` inputs of a row. In training, the last input is the row's fold."""

    centre: Tensor
    start: Tensor
    handicaps: Tensor

    def __init__(self, schema: Schema, goal: Goal, linear: bool) -> None:
        super().__init__()
        self.goal, self.width, self.rows = goal, encoding.width(schema), schema.rows
        self.register_buffer("centre", torch.from_numpy(encoding.means(schema)), persistent=False)
        self.register_buffer("start", goal.start(), persistent=False)
        lasso, many = math.sqrt(self.rows * math.log(1 + self.width)) / 5, self.width * goal.free > MOST_WEIGHTS
        penalties = [(10.0, 0.0), (0.1, lasso), (0.2, 0.0), (max(200.0, self.width), 0.0)][: 2 if many else None]
        self.linear = Candidates(self.width, goal.free, penalties)
        self.bends = None if linear else Bends(schema)
        self.additive = self.networks = None
        if self.bends is not None:
            if self.bends.width > self.width and not many:
                penalties = [(3.0, lasso / 8), (40.0, 0.0)][: 1 if goal.free > 4 else None]
                self.additive = Candidates(self.bends.width, goal.free, penalties)
            self.networks = Networks(self.bends.width, goal.free, self.rows)
        count = sum(each.shape[0] for each in (self.linear, self.additive) if each) + (not linear)
        self.votes = nn.Parameter(torch.zeros(count, 1, 1))
        bent = torch.arange(count).view_as(self.votes) >= self.linear.shape[0]
        self.register_buffer("handicaps", HANDICAP * bent, persistent=False)
        self.gain = nn.Parameter(torch.zeros(()))
        self.cut = nn.Parameter(torch.zeros(())) if isinstance(goal, TwoClasses) and goal.rare else None
        self.bias = nn.Parameter(torch.zeros(goal.outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._blend(self._candidates(inputs, None).mean(dim=1))

    def threshold(self) -> float:
        """The log odds from which the class that is looked for is predicted."""
        return 0.0 if self.cut is None else min(0.0, (self.start[0] + CUT_GAIN * self.cut).item())

    def training_loss(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and outputs for unseen rows. The loss also carries the gradients of all that is trained besides."""
        seen = (inputs[:, -1].detach().long() % FOLDS != torch.arange(FOLDS, device=inputs.device)[:, None]).float()
        scores = self._candidates(inputs, seen)
        outputs = self._blend((scores.detach() * (1 - seen[:, None])).sum(dim=1))
        loss = self.goal.loss(outputs, targets)
        # The closer the fit, the less a number's model needs holding back.
        noise = min(2.0, 3 * loss.item()) if isinstance(self.goal, Number) else 1.0
        penalty = noise * (self.votes.square().sum() / 20 + 10 * self.gain.square())
        penalty = penalty + sum(each.penalty(noise) for each in (self.linear, self.additive) if each)
        besides = self.goal.losses(scores + self.start[:, None], targets, seen) + penalty / self.rows
        if self.cut is not None and isinstance(self.goal, TwoClasses):
            # The probabilities say how many of the class lie above the cut, with less noise than the few labels do.
            margins, cut = self.goal.margin(outputs.detach()), self.start[0] + CUT_GAIN * self.cut
            besides = besides + cut * (margins.sigmoid() * (RECALL - (margins > cut).float())).mean()
        return loss + (besides - besides.detach()), outputs

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Adam moves every weight by about its rate, and correlated inputs add up. So wider layers get lower rates.

        `parameters` are this model's, or those of an agent's copy of it.
        """
        parts = {"linear": self.linear, "additive": self.additive, "networks": self.networks}
        groups: dict[str, dict[str, Any]] = {name: {"lr": each.rate()} for name, each in parts.items() if each}
        groups |= {"votes": {"lr": RATE}, "others": {"lr": RATE / 4}}
        if self.networks:
            groups["networks"]["weight_decay"] = DECAY / max(200, self.rows)
        for (path, _), parameter in zip(self.named_parameters(), parameters, strict=True):
            groups.get(path.partition(".")[0], groups["others"]).setdefault("params", []).append(parameter)
        return torch.optim.AdamW(list(groups.values()), betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def _candidates(self, inputs: Tensor, seen: Tensor | None) -> Tensor:
        """(candidates, folds, free, rows)"""
        plain = (inputs[:, : self.width] - self.centre).T.contiguous()
        scores = [self.linear(plain)]
        if self.bends is not None and self.networks:
            bent = self.bends(plain)
            # Like trees, these candidates level off beyond the usual values, where slopes that add up would overshoot.
            # A column that explains most of the label by itself is followed all the way.
            slopes = self.linear.slopes().detach().unflatten(0, self.linear.shape)[LASSO]
            tails = (slopes * (4 * slopes.square().square()).clamp(max=1)) @ (plain - bent[: self.width])
            scores += [self.additive(bent) + tails] if self.additive else []
            scores.append(self.networks(bent, seen) + tails)
        return torch.cat(scores)

    def _blend(self, scores: Tensor) -> Tensor:
        """From (candidates, free, rows) to (rows, outputs)."""
        mixed = (scores * (self.votes - self.handicaps).softmax(dim=0)).sum(dim=0).T
        return self.goal.widen(self.start + mixed * self.gain.exp()) + self.bias
