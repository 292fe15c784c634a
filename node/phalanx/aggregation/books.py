"""All that `rtc+` remembers from round to round."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from phalanx.aggregation.rule import TINY

RECENT = 0.97
"""What is left of a recent figure after one round."""


class Account(NamedTuple):
    """One neighbour's work beyond the mean, and what it has earned."""

    total: float = 0.0
    trust: float = 1.0
    recent: float = 0.0
    distance: float = 1.0
    """Its mean distance over all its `rounds`, in median distances."""
    rounds: float = 0.0


@dataclass
class Books:
    """The names are the keys in a checkpoint. One that a checkpoint lacks starts from its default."""

    step: float = 0.0
    """S: the recent length of the node's own step."""
    longest: float = 0.0
    own: float = 0.0
    """The node's own work, which is the fall in its loss times the learning rate."""
    progress: float = TINY
    """The most that `own` has been."""
    recent_progress: float = TINY
    path: float = 0.0
    """The recent work of a neighbour at the median distance, had it always pointed along the model's move."""
    settled: float = 1.0
    """The weight of the neighbours that have been present for a while."""
    work: dict[str, Account] = field(default_factory=dict)
    pull: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """A checkpoint that was written under another rule or pre-step has other keys, which are passed over."""
        books = cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})
        books.work, books.pull = {name: Account(*each) for name, each in books.work.items()}, dict(books.pull)
        return books
