"""Measuring, on synthetic rows and before any real one is used, that one row's influence on a step is bounded."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from phalanx.errors import PhalanxError
from phalanx.learning import batches, modes
from phalanx.learning.flat import real
from phalanx.learning.learner import Learner
from phalanx.learning.parts import label
from phalanx.learning.privacy import randomness, validation
from phalanx.learning.privacy.clipping import Clipper, Tally, accumulate, zeros
from phalanx.learning.privacy.per_row import Loss, PerRow, RowGradients, Way
from phalanx.learning.privacy.synthetic import SyntheticRows

log = logging.getLogger("phalanx")

SPREADS = (1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 3.0)
EXTREME = 1e4
VALUES_AT_ONCE = 1 << 22
"""A small model takes as many rows at once as give this many gradient values."""


def screen(learner: Learner, trained: Sequence[nn.Parameter], synthetic: SyntheticRows) -> Clipper:
    """The quickest clipper that keeps rows apart.

    Raises PhalanxError if even rows that are taken one by one would not be private, or not be learned from.
    """
    validation.validate(learner.flat, trained)
    per_row = PerRow(learner.objective, trained)
    with _disturbed(trained), modes.trial(learner.objective):
        trial = _Trial(per_row, synthetic, learner.x.device)
        trial.refuse_memory()
        trial.refuse_comparisons()
        together = next((way for way, batched in _ways(per_row) if trial.accepts(way, batched)), None)
    if not together:
        log.info("under [privacy] this model is trained one row at a time, which is slower")
    size = sum(each.numel() for each in learner.objective.parameters())
    at_once = max(2 * learner.training.batch_size, VALUES_AT_ONCE // size)
    return Clipper(per_row.alone, together, at_once, learner.x.device)


def _ways(per_row: PerRow) -> list[tuple[Way, bool]]:
    """The ways to try, best first, each with whether the model sees more than one row."""
    model, loss = per_row.objective.model, per_row.objective.loss
    mapped: list[Way] = [partial(per_row.mapped, None), per_row.copied]
    batched: list[Way] = []
    if not per_row.objective.step:
        losses: list[Loss] = [loss]
        if hasattr(model, "loss_function"):
            # A Hugging Face language model averages its own loss over the batch's tokens, so it is taken outside.
            losses.append(lambda logits, labels: cast(Any, model).loss_function(logits, labels, logits.shape[-1]))
        batched = [partial(per_row.batched, each, map_loss) for each in losses for map_loss in (True, False)]
        mapped.insert(0, partial(per_row.mapped, loss))
    # What `vmap` ensures need not be left to a measurement, so it comes first for any code but torch's own layers.
    stock = all(type(each).__module__.startswith("torch.nn.") for each in model.modules())
    return [(way, way in batched) for way in (batched + mapped if stock else mapped + batched)]


@contextlib.contextmanager
def _disturbed(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Parameters that start at zero, as half of LoRA's do, would hide the gradients of those before them."""
    starts = [each.detach().clone() for each in parameters]
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        if not parameter.any():
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    try:
        yield
    finally:
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.data.copy_(start)
            parameter.grad = None


class _Trial:
    def __init__(self, per_row: PerRow, synthetic: SyntheticRows, device: torch.device) -> None:
        self._per_row, self._objective, self._device = per_row, per_row.objective, device
        halved = any(each.is_floating_point() and each.element_size() < 4 for each in self._objective.parameters())
        self._tolerance = 0.1 if halved else 1e-3
        rows = [synthetic.row(seed, spread) for seed, spread in enumerate(SPREADS)]
        faults = [self._fault(rows[0])]
        self._memory = self._checksums()
        """Taken after one pass, which may have filled a cache."""
        faults += map(self._fault, rows[1:])
        self._rows = [row for row, fault in zip(rows, faults, strict=True) if not fault]
        if len(self._rows) < 2:
            if isinstance(fault := next(filter(None, faults)), PhalanxError):
                raise fault
            raise PhalanxError(
                "[privacy] takes each row's loss by itself, and that failed on a batch of one made-up row "
                f"({fault!r}); the model and the loss must accept a single row, "
                "so write squeeze(-1) for squeeze(), and compare no row with another"
            )
        self._extreme = synthetic.row(len(SPREADS), EXTREME)

    def refuse_memory(self) -> None:
        """What a forward pass keeps of a row would reach later steps, or the model's file, with no noise."""
        before = self._one_by_one(self._rows[:1])
        for row in *self._rows[1:], self._extreme:
            self._fault(row)
        changed = [label(path) for path, total in self._checksums().items() if total != self._memory.get(path)]
        if changed or not self._close(before, self._one_by_one(self._rows[:1]), before.norm()):
            raise PhalanxError(
                "[privacy] cannot protect what a forward pass remembers of a row, and "
                f"{changed[0] if changed else 'an attribute'} changes in one; "
                "remove the running statistic or counter, or fix it beforehand from public data"
            )

    def refuse_comparisons(self) -> None:
        """A loss that ranks or contrasts rows is private when they are taken alone, but teaches nothing."""
        try:
            # Dropped layers or experts would differ between the two.
            with modes.evaluating(self._objective):
                separate, parts = self._one_by_one(self._rows), self._run(self._per_row.alone, self._rows).parts
        except Exception:
            return  # A model that takes one row at a time compares none.
        least = self._tolerance * max(float(part.norms()) for part in parts if part is not None)
        for path, own, part in zip(
            self._per_row.paths, separate.split([each.numel() for each in self._per_row.parameters]), parts, strict=True
        ):
            if part is not None and float(part.norms()) > least and float(own.norm()) < 1e-4 * least:
                raise PhalanxError(
                    f"[privacy] takes each row by itself, and {label(path)} then learns nothing, because the model "
                    "or the loss compares rows with each other; normalise with nn.LayerNorm, and use a loss that is "
                    "a mean over rows (for survival, a discrete-time one in place of Cox's)"
                )

    def accepts(self, way: Way, batched: bool) -> bool:
        # A way that the model's code does not allow raises whatever that code or torch sees fit.
        with contextlib.suppress(Exception):
            with modes.evaluating(self._objective):
                # Row by row, a model that draws random numbers draws the same ones both ways.
                groups = [self._rows] if batched else [[row] for row in self._rows[:3]]
                exact = all(self._is_exact(way, rows) for rows in groups)
            return exact and self._keeps_rows_apart(way)
        return False

    def _is_exact(self, way: Way, rows: list[Any]) -> bool:
        """Whether the clipped sum is that of the rows taken alone, so that each moves it by at most the norm."""
        norm = torch.stack([self._one_by_one([row]).norm() for row in rows]).median()
        total, totals = zeros(self._per_row.parameters)
        accumulate(self._run(way, rows), float(norm), totals, Tally())
        return self._close(total, self._one_by_one(rows, float(norm)), norm)

    def _keeps_rows_apart(self, way: Way) -> bool:
        """Whether, with dropout and its kin at work, an extreme row leaves the others' gradients as they were."""

        def others(first: Any) -> Tensor:
            parts = self._run(way, [first, *self._rows[1:]]).parts
            return torch.stack([part.norms()[1:] for part in parts if part is not None])

        before, after = others(self._rows[0]), others(self._rows[-1] if self._fault(self._extreme) else self._extreme)
        return self._close(before, after, before.norm(dim=0).median())

    def _one_by_one(self, rows: list[Any], norm: float = torch.inf) -> Tensor:
        total, totals = zeros(self._per_row.parameters)
        for row in rows:
            accumulate(self._run(self._per_row.alone, [row]), norm, totals, Tally())
        return total

    def _fault(self, row: Any) -> Exception | None:
        clipper = Clipper(self._per_row.alone, None, 1, self._device)
        return clipper.add([row], torch.arange(1), 1.0, zeros(self._per_row.parameters)[1]).fault

    def _run(self, way: Way, rows: list[Any]) -> RowGradients:
        randomness.seed_model(self._device, 0)
        return way(batches.gather(rows, torch.arange(len(rows))).to(self._device))

    def _close(self, first: Tensor, second: Tensor, scale: Tensor) -> bool:
        return bool(first.dist(second) <= self._tolerance * scale)

    def _checksums(self) -> dict[str, str]:
        tensors = [*self._objective.named_parameters(), *self._objective.named_buffers()]
        return {path: repr(float(real(each.detach()).sum(dtype=torch.float64))) for path, each in tensors}
