"""DP-SGD through Opacus: Poisson batches, clipped per-row gradients and Gaussian noise."""

import secrets
import warnings
from collections.abc import Sequence, Sized

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from phalanx.errors import PhalanxError
from phalanx.learning import batches
from phalanx.learning.algorithms.dsgd import Dsgd
from phalanx.learning.batches import Batch
from phalanx.learning.task import Task
from phalanx.run.config import Privacy, Training


class PrivateDsgd(Dsgd):
    def __init__(self, task: Task, training: Training, seed: Sequence[int], privacy: Privacy) -> None:
        try:
            from opacus import GradSampleModule
            from opacus.optimizers import DPOptimizer
        except ImportError:
            raise PhalanxError("[privacy] needs Opacus: install Phalanx with its `privacy` extra") from None
        super().__init__(task, training, seed)
        if isinstance(task.train, DataLoader | IterableDataset) or not isinstance(task.train, Sized) or task.optimizer:
            raise PhalanxError("[privacy] needs Task.train to be an indexed Dataset, and no Task.optimizer")
        if self.flat.buffers:
            raise PhalanxError(f"[privacy] cannot protect the buffer {next(iter(self.flat.buffers))}; use GroupNorm")
        self.privacy, self._rows = privacy, len(task.train)
        self.rate = min(1.0, training.batch_size / self._rows)
        # Every member knows the run's seed, and could subtract noise that was drawn from it.
        self._secret = torch.Generator(self.x.device).manual_seed(secrets.randbits(63))
        self._per_row = GradSampleModule(task.model.train())
        self._per_row.disable_hooks()
        self._noiser = DPOptimizer(
            torch.optim.SGD(self.flat.parameters, lr=0.0),
            noise_multiplier=privacy.noise_multiplier,
            max_grad_norm=privacy.max_grad_norm,
            expected_batch_size=round(self.rate * self._rows),
            generator=self._secret,
        )

    def gradients(self) -> Sequence[Tensor]:
        self.position += 1
        self.flat.refresh()
        self._noiser.zero_grad(set_to_none=True)
        draws = torch.rand(self._rows, generator=self._secret, device=self.x.device)
        chosen = (draws < self.rate).nonzero().view(-1).cpu()
        # An empty batch still gets its noise: it is one row's gradient, times zero.
        batch = batches.gather(self.task.train, chosen if len(chosen) else chosen.new_zeros(1)).to(self.x.device)
        self._per_row.enable_hooks()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That inputs need no gradient.
            loss = self.task.loss(batch.through(self._per_row), batch.targets) * min(1, len(chosen))
            loss.backward()
        self._per_row.disable_hooks()
        self.loss = loss.item()
        self._noiser.pre_step()
        return [parameter.grad.float() for parameter in self.flat.parameters if parameter.grad is not None]

    def sample(self, rows: int) -> Batch:
        """Noise in the shape of the data. An agent built on real rows would spend privacy that nobody counts."""
        batch = super().sample(rows)
        features, (low, high) = batch.features(), self.task.input_range or (-2.0, 2.0)
        if features is None or not isinstance(batch.targets, Tensor):
            return Batch([], None)
        noise = (low + high) / 2 + (high - low) / 4 * torch.randn_like(features)
        if batch.targets.is_floating_point():
            return batch.with_features(noise)._replace(targets=torch.randn_like(batch.targets))
        with torch.no_grad():
            classes = max(2, batch.with_features(noise).through(self.task.model)[0].numel())
        return batch.with_features(noise)._replace(targets=torch.randint_like(batch.targets, classes))
