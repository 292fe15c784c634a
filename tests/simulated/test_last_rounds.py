"""A death near the end, where each site alone holds its classes."""

import pytest

from tests.support import SORTED_DIGITS, fault, simulated


@pytest.mark.parametrize(
    ("length", "more", "rounds"), [("rounds = 200", "", [188, 170]), ("steps = 600", "local_steps = 25\n", [30, 26])]
)
def test_it_costs_no_more_than_the_steps_that_were_left(length, more, rounds):
    text = f"{length}\nnetwork.nodes = 3\n{SORTED_DIGITS}{more}"
    control = simulated(text)["accuracy"]["mean"]
    for round in rounds:
        assert simulated(text + fault("kill", round, node="node-1"))["accuracy"]["mean"] > control - 0.03
