"""All that a fill-in method has to go on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.learning.accuracy import Witness
from phalanx.learning.batches import Batch
from phalanx.learning.learner import Learner


class Unfit(Exception):
    """There will be no agent, for this reason."""


@dataclass(frozen=True)
class Trace:
    """The lost peer's mean gradient over some rounds, and the model at which it was taken. Both are (d,)."""

    model: Tensor
    gradient: Tensor
    rounds: int
    exact: bool
    """Whether it is from round 0, when every model was the same."""
    own_length: float | None
    """If `gradient` has an unknown scale: the length that the host's own gradient had on that scale."""


@dataclass(frozen=True)
class Evidence:
    learner: Learner
    """The agent's own, so that synthesis can run its module while the host trains."""
    traces: list[Trace]
    survivors: list[list[Tensor]]
    """For each of the host's neighbours that is still there, its gradient in each of its windows."""
    rows: Batch
    """A sample of the host's data."""
    twins: bool
    """Whether host and peer have the same closed neighbourhood, so that their models stay alike."""
    will: bytes | None
    generator: torch.Generator

    @property
    def inputs(self) -> Tensor:
        inputs = self.rows.features()
        if inputs is None:
            raise Unfit("inversion needs a model that takes one floating-point tensor")
        return inputs.float()

    @property
    def targets(self) -> Tensor:
        targets: object = self.rows.targets
        if not isinstance(targets, Tensor) or not (targets.is_floating_point() or targets.ndim == 1):
            raise Unfit("inversion needs targets that are one class, or numbers, per row")
        return targets

    @property
    def classes(self) -> int | None:
        """None for regression."""
        if self.targets.is_floating_point():
            return None
        # Where the loss has a head of its own, or a step gives no outputs, only the loss shows the classes.
        with torch.no_grad(), Witness() as witness:
            self.loss(self.learner.x, self.inputs[:2], self.targets[:2])
        with torch.no_grad():
            scores = witness.calls[0].scores if witness.calls else self.outputs(self.learner.x, self.inputs[:2])
        return max(2, scores[0].numel())

    def batch(self, inputs: Tensor, targets: Tensor) -> Batch:
        """A batch in the form that the model takes."""
        original = self.rows.features()
        assert original is not None
        return self.rows.with_features(inputs.to(original.dtype))._replace(targets=targets)

    def outputs(self, model: Tensor, inputs: Tensor) -> Tensor:
        targets = self.targets[torch.arange(len(inputs)) % len(self.targets)]
        outputs: object = self.learner.outcome_at(model, self.batch(inputs, targets)).outputs
        if not isinstance(outputs, Tensor):
            raise Unfit("inversion needs a model that gives one tensor")
        return outputs

    def loss(self, model: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.learner.outcome_at(model, self.batch(inputs, targets)).loss

    def gradient(self, model: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss's gradient at `model`, (d,), through which the inputs and targets can be differentiated."""
        model = model.detach().requires_grad_()
        loss = self.loss(model, inputs, targets)
        return torch.autograd.grad(loss, model, create_graph=inputs.requires_grad)[0]

    def draw(self, bound: int, count: int) -> Tensor:
        return torch.randint(bound, (count,), generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, generator=self.generator).to(self.inputs.device)

    def choose(self, shares: Tensor, count: int) -> Tensor:
        """`count` indices, as nearly in proportion to `shares` as can be."""
        marks = (torch.arange(count) + 0.5) / count
        return torch.searchsorted(shares.cumsum(0).cpu() / float(shares.sum()), marks).clamp_max(len(shares) - 1)

    def residuals(self) -> Tensor:
        return residuals(self.inputs, self.targets)

    def with_traces(self) -> "Evidence":
        traces = [trace for trace in self.traces if 0 < trace.gradient.norm() < torch.inf]
        if not traces:
            raise Unfit("nothing is remembered of its messages")
        return replace(self, traces=traces)


def residuals(inputs: Tensor, targets: Tensor) -> Tensor:
    """Rows minus the mean of their class, and then the same negated: how data varies, whatever it shows."""
    groups = torch.zeros(len(inputs)) if targets.is_floating_point() else targets.cpu()
    centred = inputs.clone()
    for group in groups.unique():
        centred[groups == group] -= inputs[groups == group].mean(dim=0)
    return torch.cat([centred, -centred])
