"""Every algorithm, under every rule and pre-step, beside a liar at a distance of a million."""

import pytest

from phalanx import PhalanxError
from phalanx.aggregation import RULES
from phalanx.aggregation.pre_steps import PRE_STEPS
from phalanx.learning.algorithms import ALGORITHMS
from phalanx.run.config import Run
from phalanx_cluster.simulator.world import World


def longest_model(algorithm, rule, pre, nodes):
    document = {
        "rounds": 12,
        "task": {"name": "iris", "model": "logistic"},
        "network": {"nodes": nodes},
        "training": {"algorithm": algorithm, "local_steps": 1},
        "aggregation": {"rule": rule, "pre": pre},
        "attack": {"kind": "huge"},
    }
    world = World(Run.model_validate(document), lambda *_: None)
    while world.play():
        pass
    return max(float(world.seats[name].trainer.learner.x.norm()) for name in world.honest)


@pytest.mark.parametrize("pre", [None, *PRE_STEPS])
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "mean"])
@pytest.mark.parametrize("nodes", [3, 4, 6])
def test_one_liar_moves_no_model_far(nodes, rule, pre):
    if pre == "bucketing" and nodes < 6:
        with pytest.raises(PhalanxError, match="bucketing"):
            longest_model("dsgd", rule, pre, nodes)
    else:
        lengths = {algorithm: longest_model(algorithm, rule, pre, nodes) for algorithm in ALGORITHMS}
        assert max(lengths.values()) < 20, lengths


def test_plain_averaging_is_moved():
    assert longest_model("dsgd", "mean", None, 4) > 1e5
