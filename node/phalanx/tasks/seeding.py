"""Making every site's `build` start from the same model."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


@contextmanager
def one_start(value: int, reseed: bool) -> Iterator[None]:
    """Seed the generators, and with `reseed` seed torch again where the model begins, if it has drawn by then.

    Sites draw different amounts when they split or shuffle their own rows. The model begins with the modules that
    are made up to the first parameter. A seed that the user has only just set is respected.
    """
    seed(value)
    begun, reseeded, create = not reseed, 0, nn.Module.__init__

    def create_seeded(module: nn.Module, *arguments: Any, **named: Any) -> None:
        nonlocal reseeded
        if not begun and _has_drawn():
            reseeded += 1
            torch.manual_seed(reseeded << 20 ^ value)  # A new stream, so that later data does not repeat the earlier.
        create(module, *arguments, **named)

    def note_parameter(*_: object) -> None:
        nonlocal begun
        begun = True

    # Torch has a hook for a module's parameters, but by then their values may have been drawn.
    with (
        patch.object(nn.Module, "__init__", create_seeded),
        register_module_parameter_registration_hook(note_parameter),
    ):
        yield


def _has_drawn() -> bool:
    return not torch.get_rng_state().equal(torch.Generator().manual_seed(torch.initial_seed()).get_state())
