"""Short scripts of faults, and what the survivors must make of them."""

import pytest

from phalanx.protocol import pace
from tests.protocol.world import World


def others(world, *names):
    return [name for name in world.run.members if name not in names]


@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
def test_without_faults_every_round_mixes_that_rounds_frames_however_much_it_jitters(shape):
    world = World(6, shape)
    world.step_seconds = lambda *_: 0.005 + world.rng.expovariate(200) + 0.3 * (world.rng.random() < 0.002)
    world.run_for(30)
    assert world.events == []
    for name, actor in world.actors.items():
        assert len(actor.closed) > 500
        for index, (_, round, mixed) in enumerate(actor.closed):
            assert (round, mixed) == (index, dict.fromkeys(world.graph.neighbours[name], index))


def test_nodes_start_in_any_order_minutes_apart_and_none_trains_early():
    world = World(8, "ring", absent=["node-4"])
    world.run_for(300)
    assert not any(actor.rounds.started for actor in world.actors.values())
    world.start("node-4")
    world.run_for(2)
    assert world.events == []
    assert all(len(actor.closed[0][2]) == 2 for actor in world.actors.values())


def test_the_run_begins_without_a_member_that_outlasts_patience_and_it_can_still_join():
    world = World(4, absent=["node-3"], patience=20.0)
    world.run_for(25)
    assert len(world.saw("lost")) == 3
    world.start("node-3")
    world.run_for(1)
    assert len(world.saw("returned")) == 3
    assert world.actors["node-3"].round >= world.actors["node-0"].round - 1 > 400


def test_a_known_death_ends_the_wait_at_once_and_each_change_is_recorded_once_with_its_reason():
    world = World(4)
    world.at(1, world.crash, "node-3")
    world.run_for(5)
    assert world.stalls("node-0", over=0.02) == []
    transcript = [(event.kind, event.peer, event.reason) for node, event in world.events if node == "node-0"]
    assert transcript[0] == ("suspected", "node-3", "the link closed")
    assert [line[:2] for line in transcript[1:]] == [("lost", "node-3")]


def test_with_long_rounds_a_peer_is_lost_by_the_clock():
    world = World(3, step=180)
    world.at(400, world.crash, "node-2")
    world.run_for(431)
    assert len(world.saw("lost")) == 2


@pytest.mark.parametrize("shape", ["complete", "ring", "regular"])
@pytest.mark.parametrize("seed", range(5))
def test_a_frozen_node_costs_one_deadline_once_and_nobody_else_is_blamed(shape, seed):
    world = World(10, shape, seed)
    world.at(1 + seed / 97, world.freeze, "node-3", 1000)
    world.run_for(10)
    assert {peer for _, peer in world.saw("suspected") + world.saw("late")} == {"node-3"}
    for name in others(world, "node-3"):
        [stall] = world.stalls(name)
        assert stall < pace.MIN_DEADLINE + 0.3


def test_a_node_that_wakes_from_sleep_suspects_nobody_and_catches_up():
    world = World(5)
    world.at(1, world.freeze, "node-3", 10)
    world.run_for(12)
    assert {peer for _, peer in world.saw("suspected")} == {"node-3"}
    assert len(world.saw("on-time")) == 4
    assert world.actors["node-3"].round >= world.actors["node-0"].round - 1


def test_steps_longer_than_every_timeout_lose_nothing():
    world = World(4, step=100)
    world.run_for(1000)
    assert world.events == []
    assert all(len(mixed) == 3 for *_, mixed in world.actors["node-0"].closed)


def test_the_deadline_follows_the_rounds_but_is_never_under_two_seconds():
    world = World(3, step=5)
    world.run_for(60)
    assert 16 < world.actors["node-0"].rounds.deadline.seconds < 25
    world.step_seconds = lambda *_: 0.01
    world.run_for(10)
    assert world.actors["node-0"].rounds.deadline.seconds == 2


def test_a_slow_node_stops_setting_the_pace_and_is_still_mixed():
    world = World(6)
    world.step_seconds = lambda name, _: 0.1 if name == "node-2" else 0.01
    world.run_for(10)
    assert world.saw("late") and {peer for _, peer in world.saw("late")} == {"node-2"}
    assert world.saw("suspected") == world.saw("on-time") == []
    assert world.pace("node-0", 10) > 80
    assert all("node-2" in mixed for *_, mixed in world.actors["node-0"].closed)


def test_a_distant_site_is_not_late():
    world = World(3, step=0.001)
    world.latency = lambda *pair: 0.08 if "node-2" in pair else 0.001
    world.run_for(30)
    assert world.events == []


@pytest.mark.parametrize(("every", "seconds"), [(1, 1.9), (20, 1.9), (20, 5), (300, 1.9)])
def test_a_member_that_stalls_on_purpose_cannot_halve_the_pace(every, seconds):
    world = World(5)
    steps = iter(range(1, 10**9))
    world.step_seconds = lambda name, _: seconds if name == "node-4" and next(steps) % every == 0 else 0.01
    world.run_for(120)
    assert world.pace("node-0", 100) > 45


def test_strict_lockstep_waits_for_a_slow_node_but_not_for_a_dead_one():
    world = World(4, wait="all")
    world.step_seconds = lambda name, _: 10 if name == "node-2" else 0.01
    world.run_for(55)
    assert (world.actors["node-0"].round, world.events) == (5, [])
    world.crash("node-2")
    world.run_for(1)
    assert world.actors["node-0"].round > 50


@pytest.mark.parametrize(("shape", "nodes"), [("complete", 2), ("complete", 5), ("ring", 6)])
def test_one_liar_cannot_move_the_round_number(shape, nodes):
    world = World(nodes, shape)
    world.labels["node-1"] = 10**12
    world.run_for(3)
    rounds = [round for _, round, _ in world.actors["node-0"].closed]
    assert rounds == list(range(len(rounds))) and len(rounds) > 100


def test_a_node_with_no_live_neighbour_says_so_and_pauses():
    world = World(2, patience=60.0)
    world.at(1, world.crash, "node-1")
    world.run_for(30)
    survivor = world.actors["node-0"]
    assert (world.saw("alone"), world.pace("node-0", 28), survivor.rounds.stranded()) == ([("node-0", None)], 0, None)
    world.run_for(32)
    assert "no neighbour" in survivor.rounds.stranded()
