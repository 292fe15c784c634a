"""Ways to compute the gradient of each row's own loss. `screening` chooses among them."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_flatten, tree_unflatten

from phalanx.learning.batches import Batch
from phalanx.learning.objective import Objective, Outcome
from phalanx.learning.privacy.class_weights import KeepClassWeights

# Where `vmap` loops over an operation it asks for a report to PyTorch, which is nothing that a site need act on.
warnings.filterwarnings("ignore", "There is a performance drop", UserWarning)

Loss = Callable[[Any, Any], Tensor]


class Dense(NamedTuple):
    """One parameter's gradients, (rows, *shape)."""

    values: Tensor

    def norms(self) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(self.values.reshape(len(self.values), -1), dim=1)
        return norms

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.view(-1).addmv_(self.values.reshape(len(weights), -1).T, weights)


class Outer(NamedTuple):
    """A linear layer's gradients, each the outer product of two vectors, which is never worked out row by row."""

    backprops: Tensor
    inputs: Tensor

    def norms(self) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(self.backprops, dim=1) * torch.linalg.vector_norm(self.inputs, dim=1)
        return norms

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.addmm_((self.backprops * weights[:, None]).T, self.inputs)


class RowGradients(NamedTuple):
    losses: Tensor
    parts: Sequence[Dense | Outer | None]
    """In float32, one for each trainable parameter. None stands for zeros."""


Way = Callable[[Batch], RowGradients]


class PerRow:
    def __init__(self, objective: Objective, parameters: Sequence[nn.Parameter]) -> None:
        from opacus import GradSampleModule

        self.objective, self.parameters, self._samplers = objective, parameters, GradSampleModule.GRAD_SAMPLERS
        paths = {each: path for path, each in objective.named_parameters()}
        self.paths, trained = [paths[each] for each in parameters], set(parameters)
        known = [each for each in objective.modules() if isinstance(each, nn.Linear) or type(each) in self._samplers]
        self._layers = [each for each in known if trained.intersection(each.parameters(recurse=False))]
        self._tables = [each for each in known if isinstance(each, nn.Embedding)]
        self._loose = trained.difference(own for each in known for own in each.parameters(recurse=False))

    def alone(self, row: Batch) -> RowGradients:
        """An ordinary backward pass on a batch of one row. This is what the other ways must equal."""
        for parameter in self.parameters:
            parameter.grad = None
        loss = self._loss(row)
        loss.backward()
        parts = [None if each.grad is None else Dense(each.grad.to_dense().float()[None]) for each in self.parameters]
        return RowGradients(loss.detach().view(1), parts)

    def mapped(self, loss: Loss | None, batch: Batch) -> RowGradients:
        """Under `vmap` the model and the loss are shown one row, so they cannot mix rows whatever they do.

        If a `loss` is given, it is taken afterwards on the model's outputs, which is quicker.
        """

        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            row = rebuild(tensors)
            with self._watching(layers, tensors[0]) as calls:
                result = row.through(self.objective.model) if loss else self._loss(row)
            return result, *calls

        layers: list[nn.Module] = []
        rows, rebuild = self._rows(batch := self.objective.fit(batch))
        results, *calls = _vmap(forward, *rows)
        losses = _losses(loss, results.squeeze(1), batch.targets, True) if loss else results.view(len(rows[0]))
        return self._from_layers(losses, layers, calls, mapped=True)

    def copied(self, batch: Batch) -> RowGradients:
        """The same with a copy of the parameters for each row. It is slower, but suits any use of a parameter."""

        def loss_of(values: dict[str, Tensor], *row: Tensor) -> Tensor:
            outcome: Outcome = functional_call(self.objective, values, (rebuild(row), KeepClassWeights()))
            return outcome.loss

        rows, rebuild = self._rows(self.objective.fit(batch))
        pairs = zip(self.paths, self.parameters, strict=True)
        copies = {path: each.expand(len(rows[0]), *each.shape) for path, each in pairs}
        with ExitStack() as hooks:
            for table in self._tables:
                hooks.enter_context(table.register_forward_pre_hook(_check_indices))
            losses = _vmap(loss_of, copies, *rows).view(len(rows[0]))
        gradients = torch.autograd.grad(losses.sum(), list(copies.values()), allow_unused=True)
        parts = [None if each is None else Dense(each.float().contiguous()) for each in gradients]
        return RowGradients(losses.detach(), parts)

    def batched(self, loss: Loss, map_loss: bool, batch: Batch) -> RowGradients:
        """The model sees the whole batch, so that it keeps rows apart has to be measured. The loss sees one row."""
        batch = self.objective.fit(batch)
        _split((batch.inputs, batch.targets))  # It refuses what is not a tensor.
        layers: list[nn.Module] = []
        with self._watching(layers) as calls:
            outputs = batch.through(self.objective.model)
        losses = _losses(loss, outputs, batch.arguments()[0] if batch.targets is None else batch.targets, map_loss)
        return self._from_layers(losses, layers, calls, mapped=False)

    def _loss(self, row: Batch) -> Tensor:
        return self.objective.forward(row, KeepClassWeights()).loss

    @contextmanager
    def _watching(self, layers: list[nn.Module], mapped: Tensor | None = None) -> Iterator[list[Tensor]]:
        """Add each trained layer that is called to `layers`, and its input and its output to the list that is given.

        Under `vmap`, `mapped` is any tensor of the row.
        """
        if self._loose:
            raise TypeError("a parameter belongs to no layer whose gradients can be told from its input")
        calls: list[Tensor] = []

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if mapped is not None:
                # An output that is the same for all rows, as for positions, still has a gradient for each.
                output = output + mapped.new_zeros((), dtype=output.dtype)
            layers.append(layer)
            calls.extend((inputs[0], output))
            return output.clone()  # The next operation may be in place.

        hooks = [layer.register_forward_hook(note) for layer in self._layers]
        try:
            yield calls
        finally:
            for hook in hooks:
                hook.remove()

    def _from_layers(self, losses: Tensor, layers: list[nn.Module], calls: list[Tensor], mapped: bool) -> RowGradients:
        """A layer's gradients for each row follow from its input and the gradient of its output."""
        backprops = torch.autograd.grad(losses.sum(), calls[1::2], materialize_grads=True)
        uses = defaultdict(list)
        for layer, inputs, each in zip(layers, calls[::2], backprops, strict=True):
            if len(inputs) != len(losses):
                raise ValueError(f"the first dimension of a {type(layer).__name__}'s input is not the rows")
            uses[layer].append((inputs.detach().squeeze(1), each.squeeze(1)) if mapped else (inputs.detach(), each))
        parts: dict[Tensor, Dense | Outer] = {}
        for layer, pairs in uses.items():
            for parameter, part in self._parts(layer, pairs):
                tied = parts.get(parameter)
                parts[parameter] = part if tied is None else Dense(_values(tied) + _values(part))
        return RowGradients(losses.detach(), [parts.get(each) for each in self.parameters])

    def _rows(self, batch: Batch) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Batch]]:
        rows, rebuild = _split((batch.inputs, batch.targets, batch.original if self.objective.step else None))

        def as_batch(row: Sequence[Tensor]) -> Batch:
            inputs, targets, original = rebuild(row)
            return Batch(inputs, targets, batch.key, original)

        return rows, as_batch

    def _parts(self, layer: nn.Module, uses: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Dense | Outer]]:
        if not isinstance(layer, nn.Linear):
            samples = [self._samplers[type(layer)](layer, [inputs], backprops) for inputs, backprops in uses]
            return [(parameter, Dense(values.float())) for each in samples for parameter, values in each.items()]
        inputs, backprops = uses[0]
        if len(uses) == 1 and inputs.ndim == 2:
            weight, bias = Outer(backprops.float(), inputs.float()), Dense(backprops.float())
            return [(layer.weight, weight)] if layer.bias is None else [(layer.weight, weight), (layer.bias, bias)]
        inputs, backprops = (
            _joined([each.float().reshape(len(each), -1, each.shape[-1]) for each in side])
            for side in zip(*uses, strict=True)
        )
        parts: list[tuple[Tensor, Dense | Outer]] = []
        if layer.weight.requires_grad:
            parts.append((layer.weight, Dense(backprops.mT @ inputs)))
        return parts if layer.bias is None else [*parts, (layer.bias, Dense(backprops.sum(dim=1)))]


def _check_indices(table: nn.Embedding, inputs: tuple[Tensor, ...]) -> None:
    """`vmap` joins the rows' copies of a table, so an index beyond one row's would reach into the next row's."""
    nn.functional.embedding(inputs[0], torch.zeros(table.num_embeddings, 1, device=inputs[0].device))


def _vmap(function: Callable[..., Any], *stacks: Any) -> Any:
    return vmap(function, randomness="different")(*stacks)


def _split(value: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """The tensors in `value` as stacks of batches of one row, and a function that gives a row the form of `value`."""
    leaves, form = tree_flatten(value)
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError("only tensors can be taken apart into rows, or varied to measure whether rows stay apart")

    def rebuild(row: Sequence[Tensor]) -> Any:
        parts = iter(row)
        return tree_unflatten([None if leaf is None else next(parts) for leaf in leaves], form)

    return [leaf.unsqueeze(1) for leaf in leaves if leaf is not None], rebuild


def _losses(loss: Loss, outputs: Any, targets: Any, mapped: bool) -> Tensor:
    if loss is nn.functional.cross_entropy and outputs.ndim == 2:
        return nn.functional.cross_entropy(outputs, targets, reduction="none")
    rows, rebuild = _split((outputs, targets))

    def loss_of(*row: Tensor) -> Tensor:
        with KeepClassWeights():
            return loss(*rebuild(row))

    losses: Tensor = _vmap(loss_of, *rows) if mapped else torch.stack([*map(loss_of, *rows)])
    return losses.view(len(rows[0]))


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)


def _values(part: Dense | Outer) -> Tensor:
    return part.values if isinstance(part, Dense) else part.backprops[:, :, None] * part.inputs[:, None]
