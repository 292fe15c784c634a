"""Seeded random schedules of delay, loss, crash and return. SCHEDULES=10000 runs the full set."""

import os

import pytest

from phalanx.protocol.membership import State
from tests.protocol.world import World

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))
STORM, CALM = 8.0, 14.0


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
    world.run_for(CALM)
    return world


@pytest.mark.parametrize("first", range(0, SCHEDULES, 100))
def test_no_schedule_deadlocks_or_loses_a_live_node_for_good(first):
    suspicions = 0
    for seed in range(first, first + 100):
        world = play(seed)
        suspicions += len(world.saw("suspected"))
        for name, actor in world.actors.items():
            live = [peer for peer in world.graph.neighbours[name] if peer in world.actors]
            assert all(actor.rounds.membership[peer].state is State.ALIVE for peer in live), (seed, name)
            recent = [mixed for time, _, mixed in actor.closed if time > world.now - 7]
            assert set().union(*recent) == set(live), (seed, name)
    assert suspicions > 100, "the faults did not fire"
