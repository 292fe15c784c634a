"""Steps that average the models in small groups before a rule sees them, so that honest ones differ less."""

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregation.rtc import nearness
from phalanx.aggregation.rule import Geometry, Models, Neighbour, Rule, squared_distances
from phalanx.aggregation.vectors import Array


class PreStep(Rule):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.delta_max)
        self._rule = rule

    def groups(self, around: Geometry) -> tuple[Array, Array]:
        """Which of the k + 1 points each of m groups holds, (m, k + 1), and the groups' weights.

        The last group stands for the node.
        """
        raise NotImplementedError

    def apply(self, around: Geometry, models: Models, out: Tensor) -> Array:
        members, weights = self.groups(around)
        means = models.own.new_tensor(members / members.sum(axis=1, keepdims=True))
        *others, own = means @ torch.stack([*models.halves, models.own])
        neighbours = [Neighbour(str(index), row, float(weights[index])) for index, row in enumerate(others)]
        # A liar spoils its whole group.
        self._rule.delta_max = self.delta_max * weights[:-1].max(initial=0.0) / around.weights.max()
        self._rule.mix(own, neighbours, None, out, models.loss)
        return nearness(around, self.delta_max)


class NearestNeighbourMixing(PreStep):
    """Allouah and others: each point becomes the mean of its nearest, leaving out as many as can lie."""

    def groups(self, around: Geometry) -> tuple[Array, Array]:
        gram, weights = around.with_node()
        ranks = squared_distances(gram).argsort(kind="stable").argsort()
        return (ranks < len(gram) - self.liars(around)).astype(np.float64), weights


class Bucketing(PreStep):
    """Karimireddy, He and Jaggi: neighbours are averaged in random pairs.

    The node stays by itself, because most rules trust its own model, and a liar could be paired with it.
    """

    def groups(self, around: Geometry) -> tuple[Array, Array]:
        _, weights = around.with_node()
        self.memory["draws"] = self.memory.get("draws", 0) + 1
        count = len(weights) - 1
        buckets = np.append(np.random.default_rng(self.memory["draws"]).permutation(count) // 2, (count + 1) // 2)
        members = (buckets == np.unique(buckets)[:, None]).astype(np.float64)
        return members, members @ weights


PRE_STEPS: dict[str, type[PreStep]] = {"nnm": NearestNeighbourMixing, "bucketing": Bucketing}
