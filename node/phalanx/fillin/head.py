"""Fill-in at the input of the output layer, for a model that takes tokens or that is mostly pretrained and frozen.

Whatever the model takes, that layer takes one vector of floats a row. Each row of its weights has grown along the mean
vector of its class, so the shared model itself shows where a lost class lies. The agent trains that layer alone.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from phalanx.fillin.evidence import Evidence, Unfit, residuals
from phalanx.fillin.labels import LEAST_NEWS, NOTHING_NEW
from phalanx.fillin.prototype import ROWS
from phalanx.learning import modes
from phalanx.learning.learner import Learner

REACH = 0.8
"""How far a lost class is put from the host's mean, as a multiple of how far the host's own classes are."""


def _is_called_for(evidence: Evidence) -> bool:
    """Whether the model's own inputs cannot be made up, or only through a large frozen part."""
    flat, targets = evidence.learner.flat, evidence.rows.targets
    classifies = isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()
    pretrained = sum(map(Tensor.numel, flat.parts.frozen.values())) > flat.size
    return classifies and (evidence.rows.features() is None or pretrained)


def make_agent(evidence: Evidence) -> Learner | None:
    """None if the model does not call for this method, or does not end in a trained linear layer."""
    if not (_is_called_for(evidence) and (found := _output_layer(evidence))):
        return None
    evidence, learner, (layer, features) = evidence.with_traces(), evidence.learner, found
    labels, mean = evidence.targets, features.mean(dim=0)
    places: dict[Tensor, int] = {each: index for index, each in enumerate(learner.flat.parameters)}

    def weights(vector: Tensor) -> Tensor:
        return learner.flat.split(vector)[places[layer.weight]]

    def lowering(gradient: Tensor) -> Tensor:
        return learner.flat.split(gradient)[places[layer.bias]] if layer.bias in places else weights(gradient) @ mean

    def held(gradients: list[Tensor]) -> Tensor:
        """The classes whose output some step has raised. That shows under any optimiser."""
        return torch.stack([lowering(each) < 0 for each in gradients]).any(dim=0)

    known = torch.bincount(labels, minlength=layer.out_features) > 0
    for gradients in evidence.survivors:
        known |= held(gradients)
    theirs = held([trace.gradient for trace in evidence.traces])
    classes = (theirs & ~known).nonzero().view(-1)
    if len(classes) < max(1, LEAST_NEWS * int(theirs.sum())):
        raise Unfit(NOTHING_NEW)

    grown = (weights(learner.x) - weights(evidence.traces[0].model))[classes]
    along = functional.normalize(mean, dim=0)  # All the other classes' rows have pushed these weights this way.
    directions = functional.normalize(grown - torch.outer(grown @ along, along))
    spread = residuals(features, labels)
    between = (features - spread[: len(features)] - mean).square().sum(dim=1).mean().sqrt()
    distance = REACH * torch.maximum(between, spread.square().sum(dim=1).mean().sqrt())
    chosen = torch.arange(ROWS) % len(classes)
    rows = mean + distance * directions[chosen] + spread[evidence.draw(len(spread), ROWS)]

    loss = learner.task.loss
    learner.objective.step = lambda _, batch: loss(layer(batch[0].to(layer.weight.dtype)), batch[1])
    learner.task = replace(learner.task, train=TensorDataset(rows, classes[chosen]))
    learner.seek(0)
    return learner


@torch.no_grad()
def _output_layer(evidence: Evidence) -> tuple[nn.Linear, Tensor] | None:
    """The trained linear layer that gives the model's outputs, and its input for each of the host's rows."""
    learner, calls = evidence.learner, list[tuple[nn.Linear, Tensor, Tensor]]()

    def keep(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[:] = [(layer, inputs[0], output)]

    hooks = [
        each.register_forward_hook(keep)
        for each in learner.task.model.modules()
        if isinstance(each, nn.Linear) and each.weight.requires_grad
    ]
    try:
        with modes.evaluating(learner.task.model):
            outputs = learner.objective.forward(evidence.rows).outputs
    finally:
        for hook in hooks:
            hook.remove()
    if not (calls and isinstance(outputs, Tensor) and outputs.ndim == 2 and calls[0][2].equal(outputs)):
        return None
    return calls[0][0], calls[0][1].float()
