"""Several optimisers as one, such as SparseAdam for an embedding and Adam for the rest."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Several:
    """Parameters are numbered through all the optimisers in turn, as one optimiser numbers them through its groups."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def add_param_group(self, group: dict[str, Any]) -> None:
        self._optimizers[-1].add_param_group(group)

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        pairs = ((optimizer.state_dict()["state"], numbers) for optimizer, numbers in self._numbered())
        return {"state": {numbers[index]: slots for state, numbers in pairs for index, slots in state.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for optimizer, numbers in self._numbered():
            state = {numbers.index(number): slots for number, slots in saved["state"].items() if number in numbers}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _numbered(self) -> list[tuple[Optimizer, range]]:
        numbered, start = [], 0
        for optimizer in self._optimizers:
            count = sum(len(group["params"]) for group in optimizer.param_groups)
            numbered.append((optimizer, range(start, start := start + count)))
        return numbered
