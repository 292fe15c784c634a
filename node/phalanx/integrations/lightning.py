"""A callback for Lightning's `Trainer`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from phalanx.integrations.guest import Guest
from phalanx.joining import Location


class PhalanxCallback(Callback):
    """Takes part in a run as `name`, with one exchange after each step. `options` go to `phalanx.join`."""

    def __init__(self, run_file: Location, name: str, **options: Any) -> None:
        self._guest = Guest(run_file, name, options)
        self._step = 0
        self._last_step = math.inf

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)

        def step(model: LightningModule, batch: Any) -> Tensor:
            for owner in filter(None, [data, model]):
                batch = owner.on_after_batch_transfer(owner.on_before_batch_transfer(batch, 0), 0)
            return _training_loss(model, batch)

        # A module that steps its optimisers by itself may take any number of steps for a batch.
        automatic, total = module.automatic_optimization, trainer.estimated_stepping_batches
        self._step, self._last_step = trainer.global_step, total if automatic and total > 0 else math.inf
        steps = None if math.isinf(self._last_step) else int(total) - self._step
        loader = trainer.train_dataloader
        self._guest.enter(module, trainer.world_size, loader, step=step if automatic else None, steps=steps)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step > self._step:  # While gradients accumulate there is nothing to exchange.
            self._step = trainer.global_step
            if not self._guest.exchange(last=self._step >= self._last_step):
                trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._guest.leave()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._guest.abort(error)


def _training_loss(model: LightningModule, batch: Any) -> Tensor:
    """These steps are not the trainer's, so they stay out of its logs."""
    index = [0] if len(inspect.signature(model.training_step).parameters) > 1 else []
    with patch.object(model, "log"):
        result: Any = model.training_step(batch, *index)
    loss: Tensor = result["loss"] if isinstance(result, Mapping) else result
    return loss
