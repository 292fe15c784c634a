from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phalanx
from phalanx.aggregation.rtc_plus import RemoveThenClipPlus
from phalanx.aggregation.rule import Neighbour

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


@given(st.integers(0, 1000), st.integers(1, 3), st.floats(0.3, 3))
def test_the_short_cut_for_close_sites_gives_what_the_five_steps_give(seed, count, spread):
    points = torch.randn(count + 2, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    arguments = points[0], spread * points[2:], torch.full((count,), 1 / (count + 1)), "rtc+", 1 / (count + 1)
    short = phalanx.aggregate(*arguments, before=points[1])
    with patch.object(RemoveThenClipPlus, "_at_ease", return_value=False):
        assert torch.allclose(short, phalanx.aggregate(*arguments, before=points[1]))


def test_a_weak_pull_costs_weight_but_is_in_no_verdict():
    rule, axes, out = RemoveThenClipPlus(0.25), torch.eye(4), torch.empty(4)
    halves = [axes[1], axes[2], axes[0] + axes[3]]
    for _ in range(40):
        rule.books.work.clear()
        kept = rule.mix(axes[0], [Neighbour(str(i), each, 0.25) for i, each in enumerate(halves)], torch.zeros(4), out)
    assert out[3] == pytest.approx(0.25 * kept["2"] * 0.25)
    assert kept["2"] > 0.5


def test_with_the_default_budget_of_a_larger_group_nobody_is_discounted():
    rule, axes, out = RemoveThenClipPlus(1 / 6), torch.eye(6), torch.empty(6)
    neighbours = [Neighbour(str(i), each, 1 / 6) for i, each in enumerate([*axes[1:5], axes[0] + axes[5]])]
    for _ in range(20):
        rule.books.work.clear()
        kept = rule.mix(axes[0], neighbours, torch.zeros(6), out)
    assert out[5] >= 0.999 * kept["4"] / 6 > 0.1


@pytest.mark.parametrize(("distance", "left"), [(1000.0, 0.99), (1.0, 0.37)])
def test_a_deficit_fades_only_once_its_owner_is_near_again(distance, left):
    rule, own, axes = RemoveThenClipPlus(0.2), torch.zeros(5), torch.eye(5)
    halves = {"a": axes[0], "b": axes[1], "c": axes[2], "stuck": distance * axes[3]}
    rule.memory = {"work": {"stuck": (-1e9, 0.0)}}
    for _ in range(1000):
        rule.mix(own, [Neighbour(name, half, 0.2) for name, half in halves.items()], axes[4], torch.empty(5))
    assert rule.memory["work"]["stuck"][0] / -1e9 == pytest.approx(left, abs=0.01)


def test_it_takes_over_the_memory_of_another_rule():
    rule = RemoveThenClipPlus(0.2)
    rule.memory = {"draws": 7, "step": 0.5}
    assert rule.memory == RemoveThenClipPlus(0.2).memory | {"step": 0.5}
