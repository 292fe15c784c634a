"""Sharing one labelled data set out among nodes."""

import numpy as np
from numpy.typing import NDArray

from phalanx.errors import PhalanxError
from phalanx.run.task_section import TaskSection

Rows = NDArray[np.int64]


def split(labels: Rows, count: int, task: TaskSection, seed: int) -> list[Rows]:
    """The row numbers of each of `count` nodes. Every row goes to one node, and no node goes empty."""
    if count > len(labels):
        raise PhalanxError(f"{task.name} has {len(labels)} training rows, too few for {count} nodes")
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_label = shuffled[labels[shuffled].argsort(kind="stable")]
    match task.partition:
        case "iid":
            return np.array_split(shuffled, count)
        case "sorted":
            return np.array_split(by_label, count)
        case "shards":
            shards = np.array_split(by_label, 2 * count)
            pairs = rng.permutation(2 * count).reshape(count, 2)
            return _none_empty([np.concatenate([shards[first], shards[second]]) for first, second in pairs])
        case "dirichlet":
            pieces = []
            for label in np.unique(labels):
                rows = shuffled[labels[shuffled] == label]
                cuts = rng.dirichlet(np.full(count, task.alpha)).cumsum()[:-1] * len(rows)
                pieces.append(np.split(rows, cuts.round().astype(int)))
            return _none_empty([np.concatenate(own) for own in zip(*pieces, strict=True)])


def _none_empty(shares: list[Rows]) -> list[Rows]:
    for index in range(len(shares)):
        if not len(shares[index]):
            largest = int(np.argmax([len(share) for share in shares]))
            shares[index], shares[largest] = shares[largest][:1], shares[largest][1:]
    return shares
