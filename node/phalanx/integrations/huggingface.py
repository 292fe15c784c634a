"""A callback for Hugging Face's `Trainer`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from phalanx.integrations.guest import Guest
from phalanx.joining import Location


class PhalanxCallback(TrainerCallback):
    """Takes part in a run as `name`, with one exchange after each step. `options` go to `phalanx.join`."""

    def __init__(self, run_file: Location, name: str, **options: Any) -> None:
        self._guest = Guest(run_file, name, options)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        steps = state.max_steps - state.global_step
        self._guest.enter(parts["model"], args.world_size, parts["train_dataloader"], step=_own_loss, steps=steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._guest.exchange(last=state.global_step >= state.max_steps):
            control.should_training_stop = True

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._guest.leave()


def _own_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    result = model(**batch)
    loss: Tensor = result["loss"] if isinstance(result, Mapping) else result[0]
    return loss
