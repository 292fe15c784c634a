"""Seeded random schedules of delay, loss, crash and return. SCHEDULES=10000 runs the full set."""

import os

import pytest

from phalanx.protocol.membership import State
from tests.protocol.world import World

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))
STORM, WINDOW = 8.0, 4.0


def play(seed):
    shape = ["complete", "ring", "star", "erdos-renyi"][seed % 4]
    world = World(2 + seed // 4 % 5, shape, seed, wait="all" if seed % 7 == 0 else "adaptive")
    rng, members = world.rng, world.run.members
    speeds = {name: rng.choice([0.2, 0.2, 0.2, 0.05, 1.0]) for name in members}
    world.step_seconds = lambda name, round: speeds[name] * rng.uniform(0.5, 1.5)
    world.latency = lambda one, other: rng.expovariate(50)
    for _ in range(rng.randint(1, 8)):
        name, time, seconds = rng.choice(members), rng.uniform(0, STORM / 2), rng.uniform(0.01, STORM / 2)
        peer = rng.choice(world.graph.neighbours[name])
        match rng.choice(["stall", "cut", "freeze", "crash", "restart", "restart"]):
            case "stall":
                world.at(time, world.stall, name, peer, seconds)
            case "cut":
                world.at(time, world.cut, name, peer, seconds)
            case "freeze":
                world.at(time, world.freeze, name, seconds)
            case "crash":
                world.at(time + 1, world.crash, name)
            case "restart":
                world.at(time, world.crash, name)
                world.at(time + seconds, world.start, name, rng.choice([None, 0, rng.randint(0, 20)]))
    world.run_for(STORM)
    for actor in world.actors.values():
        if world.actors.keys() != set(members):
            actor.rounds.lose_patience()  # Or a node that never met a dead member would wait ten minutes to start.
    return world


def recovered(world):
    """In the last window, every live node has mixed all its live neighbours, and sees them as alive."""
    for name, actor in world.actors.items():
        live = {peer for peer in world.graph.neighbours[name] if peer in world.actors}
        recent = [mixed for time, _, mixed in actor.closed if time > world.now - WINDOW]
        if set().union(*recent) != live or any(actor.rounds.membership[peer].state is not State.ALIVE for peer in live):
            return False
    return True


@pytest.mark.parametrize("first", range(0, SCHEDULES, 100))
def test_no_schedule_deadlocks_or_loses_a_live_node_for_good(first):
    suspicions = 0
    for seed in range(first, first + 100):
        world, calm_windows = play(seed), 0
        while calm_windows < 2:
            assert world.now < 180, f"seed {seed} never recovered"
            world.run_for(WINDOW)
            calm_windows = calm_windows + 1 if recovered(world) else 0
        suspicions += len(world.saw("suspected"))
    assert suspicions > 100, "the faults did not fire"
