"""`rtc+` over whole runs."""

import pytest

from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate
from tests.support import SORTED_DIGITS, TASKS, events, fault, simulated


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
        (3, {"task": {"name": f"{TASKS}:twins"}}),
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
        {"kind": "ascent", "strength": 0.7},
        {"kind": "ascent", "strength": 2},
        {"kind": "ascent", "strength": 3},
        {"kind": "centred-ascent", "noise": 0.5},
        {"kind": "adaptive"},
    ],
    ids=str,
)
def test_one_liar_among_four_is_found_out_by_its_work(partition, attack):
    score, distrusted = accuracy(4, task={"partition": partition}, attack=attack)
    assert score > 0.88
    assert distrusted == {"node-3"} or (partition == "iid" and not distrusted)  # There, clipping alone is enough.


@pytest.mark.parametrize(
    "attack",
    [
        {"kind": "centred-ascent", "strength": 2, "start": -15},
        {"kind": "one-site", "strength": 3, "start": -15},
        {"kind": "one-class", "strength": 2, "start": 45, "lasts": 5, "every": 50},
        {"kind": "stories", "strength": 2, "start": -60},
        {"kind": "planner"},
    ],
    ids=str,
)
def test_a_liar_among_six_gains_little_by_its_timing_or_its_aim(attack):
    task = {"partition": "sorted", "model": "logistic"}
    control, _ = accuracy(6, task=task, attack={"kind": "echo", "start": 10**6})
    score, distrusted = accuracy(6, task=task, attack=attack)
    assert score > control - 0.02 and distrusted <= {"node-5"}


def test_a_late_attack_does_harm_where_there_is_no_defence():
    attack = {"kind": "one-class", "strength": 1000}
    control, late = (accuracy(6, "mean", attack=attack | {"start": start})[0] for start in (10**6, -2))
    assert control > 0.9 and late < 0.3


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "partition", "nodes": ["node-0", "node-1", "node-2"], "round": 30, "rounds": 100},
        {"kind": "partition", "nodes": ["node-0"], "round": 30, "rounds": 100},
        {"kind": "slow", "node": "node-0", "round": 5},
    ],
    ids=["halves", "cut-off", "slow"],
)
def test_sites_that_were_apart_or_slow_are_not_taken_for_liars(fault):
    sections = {"rounds": 400, "faults": [fault], "fill_in": {"method": "drop"}}
    assert accuracy(6, **sections)[0] > accuracy(6, "mean", **sections)[0] - 0.02


def test_a_class_that_arrives_after_the_others_have_converged_is_learned():
    late = [{"kind": "freeze", "node": "node-2", "round": 0, "rounds": 700}]
    assert accuracy(4, rounds=900, task={"name": f"{TASKS}:corners"}, faults=late, fill_in={"method": "drop"})[0] > 0.95


def test_the_mixing_rounds_do_not_drift_to_a_stragglers_last_half_step():
    text = f"rounds = 300\nnetwork.nodes = 10\n{SORTED_DIGITS}"
    slow = fault("slow", 20, node="node-3", factor=13)
    before, after = (simulated(text + f"mixing_rounds = {rounds}\n" + slow)["accuracy"]["mean"] for rounds in (0, 10))
    assert after > before - 0.01


def test_a_budget_meant_for_liars_that_are_absent_is_not_spent_on_the_honest():
    text = f"rounds = 150\nnetwork.nodes = 30\naggregation.delta_max = 0.6\n{SORTED_DIGITS}"
    assert simulated(text, attack={"kind": "nan", "nodes": 10})["accuracy"]["mean"] > 0.8


@pytest.mark.parametrize("attack", [{"kind": "dissensus", "strength": 1.5}, {"kind": "ipm", "strength": 4}], ids=str)
def test_one_liar_cannot_keep_two_sites_apart(attack):
    assert accuracy(3, attack=attack)[0] > 0.88


@pytest.mark.parametrize(
    ("attack", "least"), [({"kind": "anchor"}, 0.7), ({"kind": "centred-ascent", "noise": 0.7}, 0.35)]
)
def test_liars_that_are_half_of_a_nodes_neighbours_do_not_ruin_it(attack, least):
    sections = {"attack": attack | {"nodes": 5}, "aggregation": {"delta_max": 0.46}, "rounds": 100}
    assert accuracy(11, **sections)[0] > least


@pytest.mark.parametrize("seed", [0, 1])
def test_a_site_with_a_far_larger_loss_is_heard_and_not_accused(seed):
    robust, plain = (
        simulated(seed=seed, task={"name": f"{TASKS}:hills"}, training={"lr": 0.05}, aggregation={"rule": rule})
        for rule in ("rtc+", "mean")
    )
    assert robust["nodes"]["node-0"]["loss"] < 1.1 * plain["nodes"]["node-0"]["loss"]
    assert not events(robust, "distrusted")
