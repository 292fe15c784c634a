"""Many local steps, few bits, outer momentum and shared second moments, over whole runs."""

from functools import cache

import pytest
import torch

from phalanx.run.config import Run
from phalanx_cluster.simulator.world import World
from tests import plain
from tests.support import TASKS, simulated
from tests.user_tasks import adaptive_digits

SORTED = {"name": "digits", "model": "mlp", "partition": "sorted"}


def document(nodes=5, codec="int2", topology="complete", attack="none", rounds=20, **training):
    return {
        "rounds": rounds,
        "task": SORTED,
        "network": {"nodes": nodes, "codec": codec, "topology": topology},
        "training": {"local_steps": 30} | training,
        "attack": {"kind": attack},
    }


@cache
def accuracy(**options):
    return simulated(**document(**options))["accuracy"]["mean"]


@pytest.mark.parametrize("codec", ["int2", "int1"])
def test_few_bits_with_momentum_beat_eight_without(codec):
    assert accuracy(codec=codec) > accuracy(codec="int8", outer_momentum=0.0) + 0.03


def test_momentum_helps_on_a_graph_whose_mixing_overshoots():
    options = {"nodes": 6, "topology": tuple((a, b) for a in range(3) for b in range(3, 6))}
    runs = [document(**options, **fixed) for fixed in ({"outer_momentum": 0.0}, {"outer_momentum": 0.8}, {})]
    for run in runs:
        run["network"]["topology"] = list(map(list, options["topology"]))
    without, *others = (simulated(**run)["accuracy"]["mean"] for run in runs)
    assert min(others) > without + 0.03


def test_momentum_falls_away_where_a_fixed_one_would_diverge():
    default, without, fixed = (accuracy(lr=1.0, rounds=40, outer_momentum=beta) for beta in (None, 0.0, 0.9))
    assert default > without - 0.02 and fixed < without - 0.1


@pytest.mark.parametrize("attack", ["ipm", "dissensus", "anchor"])
def test_one_liar_among_six_costs_little(attack):
    assert accuracy(nodes=6, attack=attack) > accuracy(codec="int2") - 0.02


@pytest.mark.parametrize("codec", ["int8", "int1"])
def test_two_closing_rounds_leave_one_model(codec):
    run = Run.model_validate(document(nodes=4, codec=codec, rounds=6))
    world = World(run, print)
    assert world.horizon.last_round == 7
    for _ in range(8):
        world.play()
    first, *others = (seat.trainer.learner.model for seat in world.seats.values())
    assert max(first.dist(other) for other in others) < 1e-5 * first.norm()


def test_a_site_that_is_restored_goes_on_with_its_momentum():
    run = Run.model_validate(document(nodes=3, codec="float32", local_steps=10))
    kept, restored = World(run, print), World(run, print)
    for _ in range(5):
        kept.play()
    for name, seat in kept.seats.items():
        assert seat.trainer.node.outer.carried.any()
        restored.seats[name].trainer.restore(*seat.trainer.state())
        restored.seats[name].mixed = seat.mixed
    for world in kept, restored:
        world.course.round = 5
        world.play()
    torch.testing.assert_close(*(world.seats["node-0"].trainer.learner.model for world in (kept, restored)))


def test_adamw_on_sorted_digits_matches_pooled_training_only_with_a_shared_moment():
    def reached(rounds, **training):
        task = {"name": f"{TASKS}:adaptive_digits"}
        return simulated(rounds=rounds, task=task, network={"nodes": 5}, training=training)["accuracy"]["min"]

    pooled = plain.pooled_accuracy(adaptive_digits, 600)
    assert min(reached(600), reached(60, local_steps=10)) > pooled - 0.02
    assert reached(60, local_steps=10, share_moments=False) < pooled - 0.05
