"""Matching the parts of a batch to the arguments of a model's `forward`."""

import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, cast

from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.learning.batches import TARGET_KEYS, Batch

WAY_OUT = "give the Task a `step(model, batch)` that returns the loss"
IDENTIFIER = re.compile(r"(^|_)(id|idx|index)$", re.IGNORECASE)

Reading = Callable[[Batch], Batch]


class Signature:
    def __init__(self, model: nn.Module, many_targets: bool) -> None:
        """`many_targets` says whether the loss may take a tuple of targets."""
        self._many_targets = many_targets
        parameters = _parameters(model)
        named = [each for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self._names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is Parameter.empty]
        self._any_number = any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
        self._any_name = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)

    def readings(self, batch: Batch) -> list[Reading]:
        """The ways in which the model might take such a batch, the likeliest first."""
        if not isinstance(batch.inputs, Mapping):
            return [self._by_position]
        if self._any_name and not self._missing(batch):
            return [lambda batch: batch]
        if not self._missing(batch) and batch.targets is not None:
            return [self._by_name]
        return [self._by_name, self._dict_as_targets, _whole_for_its_loss, _whole]

    def _by_position(self, batch: Batch) -> Batch:
        count = len(self._names)
        if len(batch.inputs) > count > 0 and not self._any_number:
            rest = (*batch.arguments()[count:], batch.targets)
            return batch._replace(inputs=batch.arguments()[:count], targets=rest if self._many_targets else rest[0])
        if len(self.required) > 1 and len(batch.inputs) == 1:
            # A graph for a model that takes `x` and `edge_index`, not the graph.
            parts = {name: getattr(batch.arguments()[0], name, None) for name in self._names if name not in TARGET_KEYS}
            if all(parts.get(name) is not None for name in self.required):
                return batch._replace(inputs={name: part for name, part in parts.items() if part is not None})
        return batch

    def for_targets(self, batch: Batch) -> str | None:
        """The argument through which the model could be given the targets."""
        inputs = batch.inputs
        free = self._names[len(inputs) :] if not isinstance(inputs, Mapping) else self._names
        if not free or batch.targets is None:
            return None
        free = [name for name in free if not (isinstance(inputs, Mapping) and name in inputs)]
        return next((name for name in (*self.required, *TARGET_KEYS) if name in free), None)

    def _missing(self, batch: Batch) -> list[str]:
        """The inputs that the model needs, and that a dict has under no such name."""
        return [name for name in self.required if name not in batch.inputs and name not in TARGET_KEYS]

    def _dict_as_targets(self, batch: Batch) -> Batch:
        return self._by_name(batch)._replace(targets=batch.original)

    def _by_name(self, batch: Batch) -> Batch:
        entries, missing = cast(Mapping[str, Any], batch.inputs), self._missing(batch)
        inputs = {name: value for name, value in entries.items() if name in self._names}
        spare = [name for name, value in entries.items() if name not in inputs and isinstance(value, Tensor)]
        spare = [name for name in spare if not IDENTIFIER.search(str(name))]
        # A weight or a size has one number to a row, so it gives way to anything larger.
        larger = [name for name in spare if entries[name].ndim > 1]
        wanted = len(missing) + (batch.targets is None)
        if len(spare) > wanted and len(larger) >= len(missing):
            spare = larger
        if missing and not len(missing) <= len(spare) <= wanted:
            raise PhalanxError(f"cannot tell which of {', '.join(entries)} the model takes; {WAY_OUT}")
        # Of an input and a target, the input is the one that is real-valued, or else the first.
        if len(spare) > len(missing):
            spare.sort(key=lambda name: not entries[name].is_floating_point())
        inputs |= {argument: entries[name] for argument, name in zip(missing, spare, strict=False)}
        if batch.targets is None and len(spare) == wanted:
            return batch._replace(inputs=inputs, targets=entries[spare[-1]], key=spare[-1])
        return batch._replace(inputs=inputs)


def _whole(batch: Batch) -> Batch:
    """For a model that takes the dict itself."""
    return batch._replace(inputs=[batch.original if isinstance(batch.original, Mapping) else batch.inputs])


def _whole_for_its_loss(batch: Batch) -> Batch:
    return _whole(batch)._replace(targets=None)


def _parameters(model: Any) -> list[Parameter]:
    """Those of the innermost model, since torch.compile and peft wrap one in `forward(*args, **kwargs)`."""
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # A traced module has no signature.
        return list(inspect.signature(nn.Module.__call__).parameters.values())[1:]
