"""DP-SGD: Poisson batches, clipped gradients of single rows, and Gaussian noise.

Only `Private.backward` reads the rows. Whatever an optimiser then does with its result costs no more privacy.
"""

import logging
import math
from collections.abc import Sequence, Sized
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from phalanx.errors import PhalanxError
from phalanx.learning import batches
from phalanx.learning.algorithms.dsgd import Dsgd
from phalanx.learning.algorithms.own_optimizer import OwnOptimizer
from phalanx.learning.batches import Batch
from phalanx.learning.learner import Learner
from phalanx.learning.privacy import accounting, clipping, plan, randomness, screening
from phalanx.learning.privacy.mechanism import Mechanism
from phalanx.learning.privacy.synthetic import SyntheticRows
from phalanx.learning.task import Task
from phalanx.run.config import Privacy, Training

log = logging.getLogger("phalanx")

ROWS_TO_TRY = 100


class Private(Learner):
    def __init__(self, task: Task, training: Training, seed: Sequence[int], privacy: Privacy) -> None:
        if not find_spec("opacus"):
            raise PhalanxError("[privacy] needs Opacus: install Phalanx with its `privacy` extra")
        if isinstance(task.train, DataLoader | IterableDataset) or not isinstance(task.train, Sized):
            raise PhalanxError(
                "[privacy] draws its own batches, so Task.train must be an indexed Dataset, such as `loader.dataset`"
            )
        if not len(task.train):
            raise PhalanxError(batches.EMPTY)
        self.privacy, self.rows, self._data = privacy, len(task.train), task.train
        # Whatever else asks the task for rows, as lazy modules and fill-in do, gets made-up ones.
        self._synthetic = SyntheticRows(task.train[0], self.rows)
        super().__init__(replace(task, train=self._synthetic), training, seed)
        self._parameters, self._layers = [*self.flat.parameters, *self.local.parameters], [*self.objective.modules()]
        self._screen()
        self._require_a_usable_row()
        self.plan = plan.make(privacy, training, self.rows, privacy.rounds * self.steps)
        self.mechanism = Mechanism(privacy, self.plan, self.rows, sum(map(torch.numel, self._trained)), training.lr)
        self.steps_left = math.inf
        """What the budget allows, which the ledger works out."""
        self._stand_in = self.ready(batches.gather(self._synthetic, torch.arange(1)))
        self._paid = self._warned = False

    @property
    def exhausted(self) -> bool:
        """Whether another round's steps would overspend."""
        return self.steps_left < self.steps

    def statement(self) -> list[str]:
        """What the whole run spends, and what that does not cover."""
        plan, privacy = self.plan, self.privacy
        spent = accounting.epsilon((plan,), privacy.delta)
        norm = (
            f"a clipping norm of {privacy.max_grad_norm:g}" if privacy.max_grad_norm else "a clipping norm that adapts"
        )
        schema = ", the schema" if "schema" in self.task.about else ""
        return [
            f"privacy: ε = {spent:.3g} at δ = {privacy.delta:g} for each row over {plan.steps:,} steps, "
            f"with about {self.mechanism.batch:.0f} rows a step, noise {plan.noise_multiplier:.3g} and {norm}",
            f"privacy: ε does not cover the number of training rows ({self.rows:,}){schema}, anything else that "
            "the task works out from its data, how long steps take, or this site's own scores and logs",
        ]

    def step(self, round: int = 0) -> bool:
        if self.exhausted:
            self.rest()
            return True
        return super().step(round)

    def next_batch(self) -> Batch:
        """Pay for one gradient. Its rows are drawn in `backward`, so that no rule can score a model on them."""
        self.position, self.steps_left, self._paid = self.position + 1, self.steps_left - 1, True
        return self._stand_in

    def backward(self, batch: Batch) -> Tensor:
        if not self._paid:
            raise PhalanxError(
                "[privacy] pays for one gradient a step, but Task.optimizer asks for more; use AdamW or SGD"
            )
        self._paid = False
        if self._switches() != self._screened:
            self._screen()
        randomness.seed_model(self.x.device)
        (total, totals), start = clipping.zeros(self._trained), self.x.clone()
        chosen = randomness.poisson_sample(self.rows, self.plan.rate)
        tally = self.clipper.add(self._data, chosen, self.mechanism.norm, totals)
        self.mechanism.release(total, len(chosen), tally.clipped)
        # How many forward passes there were depends on the sample, so none of them may leave a mark.
        self.x.copy_(start)
        self.flat.refresh()
        if self._switches() != self._screened:
            raise PhalanxError("under [privacy], freeze layers and switch their modes in Task.schedule, not in a step")
        for parameter in self._parameters:
            parameter.grad = None
        for parameter, gradient in zip(self._trained, totals, strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        self.flat.collect_parameters()
        if tally.fault and not self._warned:
            self._warned = True
            log.warning("a training row is left out whenever it is drawn, as is any like it: %s", tally.fault)
        return torch.tensor(tally.loss / max(1, tally.used), dtype=torch.float64)

    def sample(self, rows: int) -> Batch:
        """Noise in the shape of the data. An agent built on real rows would spend privacy that nobody counts."""
        batch = super().sample(rows)
        features, (low, high) = batch.features(), self.task.input_range or (-2.0, 2.0)
        if features is None or not isinstance(batch.targets, Tensor):
            return Batch([], None)
        batch = batch.with_features((low + high) / 2 + (high - low) / 4 * torch.randn_like(features))
        if batch.targets.is_floating_point():
            return batch
        with torch.no_grad():
            outputs = self.outcome_at(self.x, batch).outputs
        classes = max(2, outputs.shape[1]) if isinstance(outputs, Tensor) and outputs.ndim == 2 else 2
        return batch._replace(targets=torch.randint_like(batch.targets, classes))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, values = super().state()
        return tensors, values | {"clipping norm": self.mechanism.norm}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        super().restore(tensors, values)
        if self.mechanism.adapts:
            self.mechanism.norm = values.get("clipping norm", self.mechanism.norm)

    def _screen(self) -> None:
        """Check the bound on one row's influence, for the parameters and the modes as they are set now."""
        self._trained = [each for each in self._parameters if each.requires_grad]
        self.clipper = screening.screen(self, self._trained, self._synthetic)
        self._screened = self._switches()

    def _require_a_usable_row(self) -> None:
        """Steps pass over bad rows, so data that is bad throughout would be trained on as pure noise."""
        fault, totals = None, clipping.zeros(self._trained)[1]
        for row in torch.randperm(self.rows, generator=torch.Generator().manual_seed(0))[:ROWS_TO_TRY].split(1):
            if not (fault := self.clipper.add(self._data, row, 1.0, totals).fault):
                return
        raise PhalanxError(f"none of the training rows that were tried can be used: {fault}")

    def _switches(self) -> list[bool]:
        return [each.requires_grad for each in self._parameters] + [each.training for each in self._layers]


class PrivateDsgd(Private, Dsgd):
    pass


class PrivateOwnOptimizer(Private, OwnOptimizer):
    def settle(self) -> None:
        super().settle()
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            raise PhalanxError("[privacy] adds noise to every value, so no gradient is sparse; use Adam for SparseAdam")


def create(task: Task, training: Training, seed: Sequence[int], privacy: Privacy) -> Private:
    return (PrivateOwnOptimizer if task.optimizer else PrivateDsgd)(task, training, seed, privacy)
