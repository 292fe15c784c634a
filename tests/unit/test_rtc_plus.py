import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phalanx
from phalanx.config import Run
from phalanx_cluster.simulator.runner import simulate

floats = st.floats(width=32)


@given(st.lists(st.lists(floats, min_size=3, max_size=3), min_size=1, max_size=6), st.sampled_from([0, 0.2, 0.9]))
def test_whatever_neighbours_send_the_model_moves_a_few_steps_at_most(rows, delta):
    own, before = torch.zeros(3), torch.tensor([0.1, 0.0, 0.0])
    weights = torch.full((len(rows),), 1 / (len(rows) + 1))
    result = phalanx.aggregate(own, torch.tensor(rows), weights, "rtc+", delta, before=before)
    assert result.norm() <= 0.1 * max(5, 1.5 * len(rows)) * 1.001


@given(st.integers(0, 1000))
def test_moving_every_model_moves_the_result_alike(seed):
    points = torch.randn(8, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    results = [
        phalanx.aggregate(each[0], each[2:], torch.full((6,), 1 / 7), before=each[1])
        for each in (points, 3 * points + 7)
    ]
    assert torch.allclose(3 * results[0] + 7, results[1])


def test_an_honest_outlier_is_heard_where_the_published_rule_shuts_it_out():
    steps = torch.eye(6) * torch.tensor([1, 1, 1, 1, 1, 1.5])
    arguments = steps[0], steps[1:], torch.full((5,), 1 / 6)
    assert phalanx.aggregate(*arguments, "rtc", 1 / 6)[5] == 0
    assert phalanx.aggregate(*arguments, "rtc+", 1 / 6, before=torch.zeros(6))[5] > 0.1


def test_two_huge_liars_against_a_budget_of_one_do_not_set_the_radius():
    steps = torch.eye(6) * torch.tensor([1, 1, 1, 1, 1e6, 1e6])
    arguments = steps[0], steps[1:], torch.full((5,), 1 / 6)
    assert phalanx.aggregate(*arguments, "rtc", 1 / 6).norm() > 1e4
    assert phalanx.aggregate(*arguments, "rtc+", 1 / 6, before=torch.zeros(6)).norm() < 5


def accuracy(nodes, rule="rtc+", rounds=200, task=None, **sections):
    document = {
        "rounds": rounds,
        "task": task or {"partition": "sorted"},
        "network": {"nodes": nodes} | sections.pop("network", {}),
        "training": {"lr": 0.3, "mixing_rounds": 0, "evaluate_every": rounds},
        "aggregation": {"rule": rule},
    }
    summary = simulate(Run.model_validate(document | sections)).summary()
    return summary["accuracy"]["mean"], {event["peer"] for event in summary["events"] if event["kind"] == "distrusted"}


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        (3, {}),
        (3, {"task": {"name": "iris", "partition": "sorted"}}),
        (4, {"task": {"partition": "dirichlet", "alpha": 0.1}}),
        (8, {"network": {"topology": "regular"}}),
        (6, {"network": {"topology": "star"}}),
    ],
)
def test_with_no_liar_it_costs_little_and_distrusts_nobody(nodes, options):
    robust, distrusted = accuracy(nodes, **options)
    assert robust > accuracy(nodes, "mean", **options)[0] - 0.02
    assert not distrusted


@pytest.mark.parametrize("partition", ["iid", "sorted"])
@pytest.mark.parametrize(
    "attack",
    [
        {"kind": "anchor"},
        {"kind": "ascent", "strength": 3},
        {"kind": "centred-ascent", "noise": 0.5},
        {"kind": "adaptive"},
    ],
    ids=lambda attack: attack["kind"],
)
def test_one_liar_among_four_is_found_out_by_its_work(partition, attack):
    score, distrusted = accuracy(4, task={"partition": partition}, attack=attack)
    assert score > 0.88
    assert distrusted == {"node-3"}
