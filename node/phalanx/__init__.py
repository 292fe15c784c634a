"""Serverless PyTorch training for sites that cannot pool data, where some lie and some vanish."""

from importlib import import_module
from typing import TYPE_CHECKING

from phalanx.errors import PhalanxError

if TYPE_CHECKING:
    from phalanx.aggregation import aggregate
    from phalanx.aggregation.rule import Rule, Weighing
    from phalanx.joining import Peer, join
    from phalanx.learning.task import NodeInfo, Task
    from phalanx.store.model_file import load_state

__all__ = ["NodeInfo", "Peer", "PhalanxError", "Rule", "Task", "Weighing", "aggregate", "join", "load_state"]

# These load on first use, so that `phalanx --help` does not wait for torch.
_HOMES = {
    "Peer": "phalanx.joining",
    "join": "phalanx.joining",
    "Rule": "phalanx.aggregation.rule",
    "Weighing": "phalanx.aggregation.rule",
    "NodeInfo": "phalanx.learning.task",
    "Task": "phalanx.learning.task",
    "aggregate": "phalanx.aggregation",
    "load_state": "phalanx.store.model_file",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
