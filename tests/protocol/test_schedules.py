"""Seeded random schedules of bandwidth, delay, pauses, crashes and returns. SCHEDULES=10000 runs the full set."""

import os
from collections import Counter

import pytest

from phalanx.protocol.membership import State
from tests.protocol.world import World

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))
STORM, WINDOW = 8.0, 4.0


def unequal_sites(seed, wait):
    """A world with steps, pauses, delays and uplinks that differ from site to site."""
    shape = ["complete", "ring", "star", "erdos-renyi"][seed % 4]
    world = World(2 + seed // 4 % 5, shape, seed, size=[16, 20_000, 70_000][seed % 3], agents=seed % 5 < 3, wait=wait)
    rng, members = world.rng, world.run.members
    speeds = {name: rng.choice([0.2, 0.2, 0.2, 0.05, 1.0]) for name in members}
    pauses = {(rng.choice(members), rng.randint(0, 8)): rng.uniform(1, 8) for _ in range(rng.randint(0, 2))}
    world.step_seconds = lambda *turn: pauses.pop(turn, 0) + speeds[turn[0]] * rng.uniform(0.5, 1.5)
    world.latency = lambda one, other: rng.expovariate(50)
    world.megabits = {name: rng.choice([1, 10, 100]) for name in members}
    return world


def play(seed):
    world = unequal_sites(seed, "adaptive" if seed % 7 < 2 else "all")
    rng, members = world.rng, world.run.members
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
        if world.actors.keys() != set(members) and not actor.core.started:
            actor.core.lose_patience()  # Or a node that never met a dead member would wait ten minutes to start.
    return world


def recovered(world, since):
    """Since then, every live node has mixed all its live neighbours, and by default their frames of its very round."""
    for name, actor in world.actors.items():
        live = {peer for peer in world.graph.neighbours[name] if peer in world.actors}
        recent = [each for each in actor.closed if each.time > since]
        heard = [
            {peer for peer in live - each.virtual.keys() if each.mixed.get(peer, -1) == each.round}
            if world.run.network.wait == "all"
            else live & each.mixed.keys() - each.virtual.keys()
            for each in recent
        ]
        if any(actor.core.membership[peer].state is not State.ALIVE for peer in live):
            return False
        if set().union(*heard) != live or (world.run.network.wait == "all" and any(each != live for each in heard)):
            return False
    return True


@pytest.mark.parametrize("first", range(0, SCHEDULES, 100))
def test_no_schedule_deadlocks_or_leaves_a_live_node_out(first):
    seen = Counter()
    for seed in range(first, first + 100):
        world, calm_windows = play(seed), 0
        while calm_windows < 2:
            assert world.now < 180, f"seed {seed} never recovered"
            world.run_for(WINDOW)
            calm_windows = calm_windows + 1 if recovered(world, world.now - 2 * WINDOW) else 0
        assert not any(
            "broke the protocol" in event.reason or "held up the run" in event.reason for _, event in world.events
        ), seed
        seen.update(event.kind for _, event in world.events)
        seen["agent"] += any(each.virtual for actor in world.actors.values() for each in actor.closed)
    assert seen["suspected"] > 100 and seen["adopted"] and seen["agent"], "the faults did not fire"


@pytest.mark.parametrize("first", range(0, SCHEDULES, 100))
def test_slow_steps_pauses_and_links_alone_never_cost_a_frame(first):
    for seed in range(first, first + 100):
        world = unequal_sites(seed, "all")
        while min(len(actor.closed) for actor in world.actors.values()) < 10:
            assert world.now < 180, f"seed {seed} is stuck"
            world.run_for(1)
        assert world.events == [] and world.in_lockstep(), seed
