"""Remove-then-Clip against the paper, and the traps that it hides."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phalanx
from phalanx.aggregation import RULES, vectors

OWN = torch.zeros(2)
NEIGHBOURS = torch.tensor([[1.0, 0.0], [0.0, 4.0], [100.0, 0.0]])
WEIGHTS = torch.tensor([0.3, 0.1, 0.2])
CORE_RULES = ["rtc", "rtc+", "mean"]


def rtc(own, neighbours, weights, delta):
    return phalanx.aggregate(own, torch.as_tensor(neighbours), torch.as_tensor(weights), "rtc", delta)


def algorithm_1(own, neighbours, weights, delta):
    """The paper's loop, with exact weights."""
    left, removed = list(range(len(neighbours))), 0
    while left:
        farthest = max(left, key=lambda j: sum((a - b) ** 2 for a, b in zip(neighbours[j], own, strict=True)))
        if removed + weights[farthest] > delta:
            break
        removed += weights[farthest]
        left.remove(farthest)
    distance = {j: math.dist(neighbours[j], own) for j in left}
    tau = math.sqrt(sum(weights[j] * distance[j] ** 2 for j in left) / delta) if delta else math.inf
    factor = {j: min(1, tau / distance[j]) if distance[j] else 1 for j in left}
    return [x + sum(weights[j] * factor[j] * (neighbours[j][i] - x) for j in left) for i, x in enumerate(own)]


def test_the_worked_example():
    assert rtc(OWN, NEIGHBOURS, WEIGHTS, 0.25).tolist() == pytest.approx([0.3, 0.275681], abs=1e-6)


@given(st.data(), st.integers(1, 5), st.integers(1, 8), st.integers(0, 50))
def test_it_matches_a_plain_restatement_of_algorithm_1(data, size, count, percent):
    point = st.lists(st.integers(-20, 20), min_size=size, max_size=size)
    own, neighbours = data.draw(point), [data.draw(point) for _ in range(count)]
    weights = [Fraction(data.draw(st.integers(1, 12)), 100) for _ in range(count)]
    result = rtc(torch.tensor(own).float(), torch.tensor(neighbours).float(), list(map(float, weights)), percent / 100)
    assert result.tolist() == pytest.approx(algorithm_1(own, neighbours, weights, Fraction(percent, 100)), abs=1e-4)


def test_no_budget_is_plain_gossip():
    assert rtc(OWN, NEIGHBOURS, WEIGHTS, 0.0).tolist() == pytest.approx([20.3, 0.4])


def test_three_weights_of_a_tenth_fit_a_budget_of_three_tenths():
    result = rtc(torch.zeros(1), [[7.0], [8.0], [9.0], [1.0]], [0.1, 0.1, 0.1, 0.4], 0.3)
    assert result.item() == pytest.approx(0.4)


def test_the_neighbour_that_would_cross_the_budget_stays_and_shields_nearer_ones():
    assert rtc(torch.zeros(1), [[2.0], [1.0]], [0.3, 0.1], 0.2).item() == pytest.approx(0.7)


def test_ties_go_by_position():
    assert rtc(torch.zeros(1), [[1.0], [-1.0]], [0.25, 0.25], 0.25).item() == pytest.approx(-0.25)


@pytest.mark.parametrize("rule", CORE_RULES)
@pytest.mark.parametrize("with_step", [False, True])
def test_equal_models_stay_as_they_are(rule, with_step):
    own = torch.tensor([1.0, -2.0])
    result = phalanx.aggregate(own, own.repeat(3, 1), WEIGHTS, rule, before=own if with_step else None)
    assert torch.allclose(result, own)


@pytest.mark.parametrize("rule", CORE_RULES)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_model_is_dropped_before_it_can_use_the_budget(rule, poison):
    neighbours = torch.cat([torch.tensor([[poison, 0.0]]), NEIGHBOURS])
    result = phalanx.aggregate(OWN, neighbours, torch.tensor([0.2, 0.3, 0.1, 0.2]), rule, 0.25)
    assert torch.allclose(result, phalanx.aggregate(OWN, NEIGHBOURS, WEIGHTS, rule, 0.25))


@pytest.mark.parametrize("far", [1e19, 1e30, 3e38])
def test_a_model_whose_square_overflows_is_simply_the_farthest(far):
    result = rtc(OWN, [[1.0, 0.0], [0.0, 4.0], [far, far]], WEIGHTS, 0.25)
    assert result.tolist() == pytest.approx([0.3, 0.275681], abs=1e-6)


@pytest.mark.parametrize("size", [1000, 300_001])
def test_distances_are_accurate_near_consensus(size):
    generator = torch.Generator().manual_seed(0)
    own = 100 + torch.randn(size, generator=generator)
    rows = [own + 1e-3 * scale * torch.randn(size, generator=generator) for scale in (1, 2, 3)]
    offsets = torch.stack(rows).double() - own.double()
    exact = offsets @ offsets.T
    assert torch.allclose(torch.from_numpy(vectors.Offsets(own, rows).gram()), exact, atol=1e-4 * exact.max())


@pytest.mark.parametrize("rule", RULES)
def test_inputs_are_untouched(rule):
    inputs = [OWN.clone(), NEIGHBOURS.clone(), WEIGHTS.clone()]
    phalanx.aggregate(*inputs, rule=rule)
    assert all(map(torch.equal, inputs, [OWN, NEIGHBOURS, WEIGHTS]))


@pytest.mark.parametrize("rule", RULES)
def test_no_neighbours_leave_the_model_alone(rule):
    assert phalanx.aggregate(torch.ones(2), torch.empty(0, 2), torch.empty(0), rule).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((OWN, NEIGHBOURS.T, WEIGHTS), "shapes"),
        ((OWN, NEIGHBOURS, WEIGHTS * 2), "sum to at most 1"),
        ((OWN, NEIGHBOURS, -WEIGHTS), "negative"),
        ((OWN, NEIGHBOURS, WEIGHTS, "rtcc"), "did you mean 'rtc'"),
        ((OWN, NEIGHBOURS, WEIGHTS, "rtc", -1), "delta_max"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(phalanx.PhalanxError, match=cause):
        phalanx.aggregate(*arguments)
