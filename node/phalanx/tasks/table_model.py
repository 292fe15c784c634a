"""A model of the csv task with all that gives its outputs a meaning, as it is trained and as it is stored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.run.task_section import Schema, TaskSection
from phalanx.tables import encoding
from phalanx.tasks import goals, models
from phalanx.tasks.blend import Blend
from phalanx.tasks.goals import Goal, TwoClasses

BLENDS = ("auto", "linear")
STORED = {"label", "time", "event", "threshold", "missing", "sites"}
"""The keys of [task] that a saved model needs, apart from its kind and its schema."""


@dataclass(frozen=True)
class TableModel:
    task: TaskSection
    schema: Schema
    goal: Goal
    module: nn.Module
    members: Sequence[str] = ()

    @classmethod
    def new(cls, task: TaskSection, schema: Schema) -> Self:
        goal = goals.of(schema.label, bool(task.time))
        if task.threshold and not isinstance(goal, TwoClasses):
            raise PhalanxError("a threshold is for a label with two classes")
        if task.model in BLENDS:
            return cls(task, schema, goal, Blend(schema, goal, task.model == "linear"))
        return cls(task, schema, goal, models.MODELS[task.model]((encoding.width(schema),), goal.outputs))

    @classmethod
    def load(cls, path: Path, about: Mapping[str, str], threshold: float | None = None) -> Self:
        """`about` is the file's header."""
        if about.get("task") != "csv":
            raise PhalanxError(f"{path} is not a model of the csv task; load it with safetensors.torch.load_file")
        if threshold is not None and not 0 < threshold < 1:
            raise PhalanxError("--threshold is a probability between 0 and 1")
        try:
            keys = json.loads(about.get("settings", "{}")) | ({"threshold": threshold} if threshold else {})
            task = TaskSection.model_validate({**keys, "model": about["model"]})
            model = cls.new(task, Schema.model_validate_json(about["schema"]))
            model.module.eval().load_state_dict(load_file(path))
        except (KeyError, ValueError, TypeError, RuntimeError):
            raise PhalanxError(f"{path} is damaged, or from a later release: its tensors and header differ") from None
        return replace(model, members=[*about.get("members", "").split(), *task.sites])

    def about(self) -> dict[str, str]:
        return {
            "schema": self.schema.model_dump_json(exclude_defaults=True),
            "model": self.task.model,
            "settings": self.task.model_dump_json(include=STORED, exclude_defaults=True),
            "meaning": encoding.canonical(self.schema, whole=self.task.model in BLENDS),
        }

    def threshold(self, module: nn.Module | None = None) -> float:
        """For two classes: the log odds from which the one that is looked for is predicted."""
        assert isinstance(self.goal, TwoClasses)
        module = module or self.module
        if self.task.threshold:
            return goals.logit(self.task.threshold)
        if isinstance(module, Blend):
            return module.threshold()
        return goals.logit(self.goal.share) if self.goal.rare else 0.0

    def decide(self, outputs: Tensor, module: nn.Module | None = None) -> Tensor:
        """The outputs, shifted so that the greatest is the class that is predicted."""
        if not isinstance(self.goal, TwoClasses):
            return outputs
        return outputs - self.goal.widen(outputs.new_full((1, 1), self.threshold(module)))

    def step(self, module: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        inputs, targets = batch
        if isinstance(module, Blend) and module.training:
            return *module.training_loss(inputs, targets), targets
        outputs = module(inputs)
        return self.goal.loss(outputs, targets), outputs if module.training else self.decide(outputs, module), targets

    @torch.no_grad()
    def outputs(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.module(part) for part in inputs.split(2048)])

    def probability(self) -> float:
        """The threshold as a probability."""
        return self.task.threshold or float(torch.tensor(self.threshold(), dtype=torch.float64).sigmoid())
