"""Going on with a user's loop after it has ended, so that the model does not forget a site with few steps.

Phalanx sees such a loop only from outside. It watches the first steps, and repeats them only if it can account for
them: one of torch's losses for classes, and an optimiser that gets that loss's gradient and has the last word. Noise
that a loop adds for privacy fails this test, so a rehearsal never sends what the loop would have hidden.
"""

import logging
import math
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from phalanx.learning.algorithms.own_optimizer import held
from phalanx.learning.batches import Batch
from phalanx.learning.flat import real
from phalanx.learning.learner import Learner

log = logging.getLogger("phalanx")

WATCHED_STEPS = 64
MAX_BYTES = 256 << 20
LEAST_LOSS_FIT = 0.98
"""The cosine between the gradient of the outputs and that of a known loss. Mild label smoothing passes."""
LEAST_GRADIENT_FIT = 0.99999

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class _Lesson:
    """One of the loop's steps."""

    batch: Batch
    loss: Loss
    weight: float
    """What the loop multiplied that loss by, before the optimiser saw its gradient."""


class Rehearsal:
    """`told` has the loss and the sample that the user gave to `join`, if any. They take the place of watching."""

    def __init__(self, model: nn.Module, told: Learner | None) -> None:
        self._model, self._told = model, told
        self._probe = [each for each in model.parameters() if each.requires_grad][-1]
        self._lessons: list[_Lesson] = []
        self._unstepped: list[_Lesson] = []
        self._optimizer: Optimizer | None = None
        self._rates: dict[int, float] = {}
        """The mean learning rate of each parameter group."""
        self._gradient: Tensor | None = None
        self._stepped: Tensor | None = None
        self._objection: str | None = None
        self._steps = self._bytes = 0
        self._hooks = ExitStack()
        self._longest = 0.0
        """The length of the longest gradient that the optimiser was given, which is the limit if the loop clips."""
        self._clips = False
        self._replayed = 0
        self._stepping = self._overruled = False

    def optimizer(self) -> Optimizer | None:
        """The loop's optimiser, if it has the last word. Otherwise its state may hold what the loop means to hide."""
        return None if self._overruled else self._optimizer

    def watch(self, lessons: bool = True) -> None:
        """Without `lessons` it keeps none of the loop's batches, and only finds the optimiser."""
        _WATCHED[self._model] = self
        self._hooks.callback(_WATCHED.pop, self._model)
        self._hooks.enter_context(self._probe.register_post_accumulate_grad_hook(self._note_gradient))
        if lessons and not self._told and not isinstance(self._model, torch.jit.ScriptModule):
            self._hooks.enter_context(self._model.register_forward_hook(_after_forward, with_kwargs=True))

    def close(self) -> None:
        self._hooks.close()

    def note_exchange(self) -> None:
        if self._stepped is not None and not self._stepped.equal(self._probe):
            self._objection, self._overruled = "the loop changes the model after its optimiser's step", True
        self._stepped, self._steps = None, self._steps + 1
        for index, group in enumerate(self._optimizer.param_groups if self._optimizer else ()):
            mean = self._rates.get(index, float(group["lr"]))
            self._rates[index] = mean + (float(group["lr"]) - mean) / self._steps
        if self._steps == WATCHED_STEPS or self._objection:
            self.close()

    def obstacle(self) -> str | None:
        """Why the loop cannot be gone on with, if that is so."""
        if self._objection or self._optimizer is None:
            return self._objection or "no torch optimiser was seen to step the model"
        return None if self._told or self._lessons else "its loss is not known: give `join` a `loss` and a `sample`"

    def step(self, at_mean_rate: bool = True) -> None:
        """Move the model as one more step of the loop would, at the loop's mean learning rate or its present one."""
        if self._objection or not self._optimizer:
            return
        groups = self._optimizer.param_groups
        kept = [group["lr"] for group in groups]
        for index, rate in self._rates.items() if at_mean_rate else ():
            groups[index]["lr"] = rate
        self._stepping = True
        self._optimizer.zero_grad()
        try:
            self._descend(self._optimizer)
        except Exception as error:  # The user's code is being run where it was not written to be.
            self._objection = f"a step on its behalf failed ({type(error).__name__}: {error})".splitlines()[0]
            log.warning("no more steps are taken for the loop: %s", self._objection)
        self._optimizer.zero_grad()
        self._stepping = False
        for group, rate in zip(groups, kept, strict=True):
            group["lr"] = rate

    def _descend(self, optimizer: Optimizer) -> None:
        with torch.enable_grad():
            self._next_loss().backward()
        if math.isfinite(length := _length(optimizer)):
            for gradient in _gradients(optimizer) if self._clips and length > self._longest else ():
                gradient.mul_(self._longest / length)
            optimizer.step()

    def _next_loss(self) -> Tensor:
        if self._told:
            return self._told.objective.forward(self._told.next_batch()).loss
        self._replayed += 1
        lesson = random.Random(self._replayed).choice(self._lessons)
        batch = lesson.batch.to(self._probe.device)
        return median(each.weight for each in self._lessons) * lesson.loss(batch.through(self._model), batch.targets)

    # What the hooks see

    def note_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        outputs = getattr(outputs, "logits", outputs)
        if self._stepping:
            return
        if not isinstance(outputs, Tensor) or not outputs.requires_grad or (args and kwargs) or self._bytes > MAX_BYTES:
            return
        inputs = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), kwargs or list(args))
        self._bytes += sum(each.nbytes for each in tree_leaves(inputs) if isinstance(each, Tensor))
        values = outputs.detach().to(torch.float32, copy=True)

        def note_slope(slope: Tensor) -> None:
            if found := _recognise(values, slope.detach().float()):
                self._unstepped.append(_Lesson(Batch(inputs, found[1].cpu()), found[0], found[2]))

        outputs.register_hook(note_slope)

    def _note_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None and not self._stepping:
            self._gradient = _in_double(parameter.grad)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._is_stepped_by(optimizer):
            return
        self._optimizer, given, computed = optimizer, self._probe.grad, self._gradient
        if given is None or computed is None:
            self._objection = "its optimiser's gradient does not come from a plain backward()"
        elif computed.any() and computed.isfinite().all():
            fit, scale = _compare(_in_double(given), computed)
            if not fit >= LEAST_GRADIENT_FIT:
                self._objection = "the loop alters its gradients, perhaps for privacy"
            self._clips |= scale < LEAST_GRADIENT_FIT
            for lesson in self._unstepped:
                lesson.weight *= scale * len(self._unstepped)
            self._lessons += self._unstepped
            if math.isfinite(length := _length(optimizer)):
                self._longest = max(self._longest, length)
        self._unstepped, self._gradient = [], None

    def after_step(self, optimizer: Optimizer) -> None:
        if self._is_stepped_by(optimizer):
            self._stepped = self._probe.detach().clone()

    def _is_stepped_by(self, optimizer: Optimizer) -> bool:
        return not self._stepping and any(each is self._probe for each in held(optimizer))


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for each in held(optimizer) if each.grad is not None]


def _length(optimizer: Optimizer) -> float:
    return math.hypot(*(float(real(each).float().norm()) for each in _gradients(optimizer)))


def _in_double(gradient: Tensor) -> Tensor:
    return real(gradient.detach().to_dense()).cpu().to(torch.float64, copy=True)


def _recognise(outputs: Tensor, slope: Tensor) -> tuple[Loss, Tensor, float] | None:
    """The loss that has this slope at these outputs, its targets, and the factor on it."""
    candidates: list[tuple[Loss, Tensor]] = [(functional.binary_cross_entropy_with_logits, (slope < 0).float())]
    if outputs.min() >= 0 and outputs.max() <= 1:
        candidates.append((functional.binary_cross_entropy, (slope < 0).float()))
    if outputs.ndim > 1 and outputs.shape[1] > 1:
        labels = slope.argmin(dim=1).masked_fill(~slope.any(dim=1), -100)
        candidates += [(functional.cross_entropy, labels), (functional.nll_loss, labels)]
    best, least = None, LEAST_LOSS_FIT
    for loss, targets in candidates:
        with torch.enable_grad():
            [expected] = torch.autograd.grad(loss(outputs.requires_grad_(), targets), outputs)
        fit, scale = _compare(slope, expected)
        if fit > least:
            best, least = (loss, targets, scale), fit
    return best


def _compare(seen: Tensor, expected: Tensor) -> tuple[float, float]:
    """Their cosine, and the factor that takes `expected` nearest to `seen`."""
    product = (seen * expected).sum()
    return float(product / (seen.norm() * expected.norm())), float(product / expected.square().sum())


# The hooks are plain functions, so that a model that is being watched can still be copied and saved.
_WATCHED: dict[nn.Module, Rehearsal] = {}


def _after_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
    if not torch.compiler.is_compiling() and (rehearsal := _WATCHED.get(model)):
        rehearsal.note_forward(args, kwargs, outputs)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    def look() -> None:
        for rehearsal in list(_WATCHED.values()):
            rehearsal.before_step(optimizer)

    closure = kwargs.get("closure")
    if not _WATCHED or not closure or isinstance(optimizer, torch.optim.LBFGS):
        look()
        return None

    # Lightning computes the gradient only inside the step.
    def watched_closure() -> Any:
        loss = closure()
        look()
        return loss

    return args, kwargs | {"closure": watched_closure}


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for rehearsal in list(_WATCHED.values()):
        rehearsal.after_step(optimizer)


# These stay for good, because torch cannot remove one while another thread's optimiser is stepping.
register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
