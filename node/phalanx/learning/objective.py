"""From a batch to its loss. Training, evaluation and fill-in all run a task's model through this module."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.learning import modes
from phalanx.learning.batches import Batch
from phalanx.learning.signature import WAY_OUT, Reading, Signature
from phalanx.learning.task import Task

UNWATCHED = nullcontext()


class Outcome(NamedTuple):
    loss: Tensor
    outputs: Any
    targets: Any


class Objective(nn.Module):
    """It is a module so that it holds all that is trained: the model, and a loss or step that has parameters."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss, self.step = task.model, task.loss, task.step
        self.others = nn.ParameterList()
        """Parameters that only the task's optimiser knows of."""
        self._signature = Signature(task.model, not getattr(task.loss, "__module__", "").startswith("torch."))
        self._default_loss = task.loss is nn.functional.cross_entropy
        self._reading: Reading | None = None
        self._hands_over: bool | None = None
        """Whether the model is given the targets. The first batch decides this, and how batches are read."""

    def fit(self, batch: Batch) -> Batch:
        if self.step or batch.fitted:
            return batch
        if self._reading is None:
            readings = self._signature.readings(batch)
            working = (each for each in readings if len(readings) > 1 and self._works(each, batch))
            self._reading = next(working, readings[0])
        return Batch(*self._reading(batch)[:-1], fitted=True)

    def _works(self, reading: Reading, batch: Batch) -> bool:
        # If no reading works, the first one's error comes back, with its traceback, in the step that follows.
        with suppress(Exception), modes.trial(self), modes.for_loss(self.model):
            return self.forward(reading(batch)._replace(fitted=True)).loss.numel() == 1
        self._hands_over = None
        return False

    def forward(self, batch: Batch, watch: AbstractContextManager[Any] = UNWATCHED) -> Outcome:
        """`watch` is entered around whatever computes the loss."""
        if self.step:
            with watch:
                return _stepped(self.step(self.model, batch.whole()), batch)
        batch = self.fit(batch)
        if (argument := self._signature.for_targets(batch)) and self._wants_targets(batch, argument):
            return self._with_targets(batch, argument, watch)
        return self._without_targets(batch, watch)

    def _without_targets(self, batch: Batch, watch: AbstractContextManager[Any]) -> Outcome:
        result, targets = batch.call(self.model), batch.targets
        outputs = getattr(result, "logits", result)
        if targets is None:
            if self._default_loss:
                if (loss := _own_loss(result)) is None:
                    raise PhalanxError(
                        f"the batches have no labels and the model gives no loss; set `loss`, or {WAY_OUT}"
                    )
                return Outcome(loss, outputs, None)
            targets = batch.arguments()[0]  # With no labels, a loss compares the outputs with the input.
        if self._default_loss and isinstance(outputs, Tensor) and outputs.shape[1:] == (1,):
            raise PhalanxError(
                "the gradient is exactly zero, because the default loss is cross-entropy and there is one output; "
                "set `loss` to binary_cross_entropy_with_logits or mse_loss"
            )
        with watch:
            return Outcome(self.loss(outputs, targets), outputs, targets)

    def _with_targets(self, batch: Batch, argument: str, watch: AbstractContextManager[Any]) -> Outcome:
        with watch:
            result = scored = batch.call(self.model, **{argument: batch.targets})
            if isinstance(result, list) and not self.model.training:
                # A detector gives its detections in evaluation, and its losses only in training.
                with modes.for_loss(self.model):
                    scored = batch.call(self.model, **{argument: batch.targets})
            loss = _own_loss(scored) if self._default_loss else None
            if loss is None:
                loss = self.loss(scored, batch.targets)
        if result is loss and not self.model.training and argument not in self._signature.required:
            result = batch.call(self.model)
        return Outcome(loss, getattr(result, "logits", result), batch.targets)

    def _wants_targets(self, batch: Batch, argument: str) -> bool:
        """A model gets the targets if it turns them into the loss that the task left out, or fails without them."""
        if self._hands_over is None:
            with modes.trial(self), modes.for_loss(self.model):
                self._hands_over = self._try_both_ways(batch, argument)
        return self._hands_over

    def _try_both_ways(self, batch: Batch, argument: str) -> bool:
        # An error that is the user's own comes back, with its traceback, in the step that follows.
        with suppress(Exception):
            if self._default_loss and _own_loss(batch.call(self.model, **{argument: batch.targets})) is not None:
                return True
        with suppress(Exception):
            return not isinstance(self._without_targets(batch, UNWATCHED).loss, Tensor)
        return True


def _stepped(result: Any, batch: Batch) -> Outcome:
    if isinstance(result, Tensor):
        return Outcome(result, None, batch.targets)
    if isinstance(result, tuple) and len(result) == 3 and isinstance(result[0], Tensor):
        return Outcome(*result)
    raise PhalanxError(f"Task.step must return a loss or (loss, outputs, targets), not {type(result).__name__}")


def _own_loss(result: Any) -> Tensor | None:
    """The loss in a model's result: its `loss`, the sum of a dict of scalars, or its one scalar."""
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if isinstance(named, Tensor):
        return named
    parts = list(result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result])
    scalars = [part for part in parts if isinstance(part, Tensor) and not part.ndim]
    if scalars and len(scalars) == (len(parts) if isinstance(result, Mapping) else 1):
        return sum(scalars[1:], scalars[0])
    return None
