"""Placing each row by a lot that is drawn from the row itself, so that no row moves when another is added."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from phalanx.run.config import Run
from phalanx.tasks.partitions import Rows


def draw(rows: Iterable[tuple[str, ...]], seed: int) -> NDArray[np.float64]:
    """(rows, 2) numbers that are uniform in [0, 1).

    Copies of a row are numbered, or a table of a few categories would lose whole combinations to the test side.
    Removing any one copy then takes away the last copy's lot and no other.
    """
    copies: Counter[bytes] = Counter()
    digests = bytearray()
    for row in rows:
        content = hashlib.sha256(repr((seed, row)).encode()).digest()
        copies[content] += 1
        digests += hashlib.sha256(content + copies[content].to_bytes(8)).digest()[:8]
    return np.frombuffer(digests, "<u4").reshape(-1, 2).astype(np.float64) / 2**32


def nodes(labels: Rows, classes: int, lots: NDArray[np.float64], count: int, run: Run) -> Rows:
    """Which of `count` nodes each row goes to, under `task.partition` as if all classes were equally common."""
    rng, places = np.random.default_rng(run.seed), (labels + lots) / classes
    match run.task.partition:
        case "iid":
            return (lots * count).astype(np.int64)
        case "sorted":
            return (places * count).astype(np.int64)
        case "shards":
            return rng.permutation(2 * count)[(places * 2 * count).astype(np.int64)] // 2
        case "dirichlet":
            cuts = rng.dirichlet(np.full(count, run.task.alpha), classes).cumsum(axis=1)[:, :-1]
            chosen: Rows = (lots[:, None] >= cuts[labels]).sum(axis=1)
            return chosen
