"""What the worker tells the event loop about itself, with each frame."""

from typing import NamedTuple

from phalanx.learning.evaluation import Score


class Progress(NamedTuple):
    round: int
    done: int
    """In steps if the run file gives those, and otherwise in rounds."""
    seconds_left: float | None
    score: Score
    rounds_per_second: float | None
    seconds: dict[str, float]
    """Spent in each phase of the round."""
    say: dict[str, float]
    tally: dict[str, tuple[int, int, int]]
    """The rounds in which each neighbour was mixed whole, clipped and removed."""
    distrusted: frozenset[str]
    agents: frozenset[str]
