"""Short scripts of faults, and what the survivors must make of them."""

import pytest

from phalanx.protocol import pace, wire
from phalanx.protocol.messages import Goodbye
from tests.protocol.world import World

either_wait = pytest.mark.parametrize("wait", ["all", "adaptive"])


def others(world, *names):
    return [name for name in world.run.members if name not in names]


@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
@either_wait
def test_without_faults_every_round_mixes_that_rounds_frames_however_much_it_jitters(shape, wait):
    world = World(6, shape, wait=wait)
    world.step_seconds = lambda *_: 0.005 + world.rng.expovariate(200) + 0.3 * (world.rng.random() < 0.002)
    world.run_for(30)
    assert world.events == []
    assert world.in_lockstep() and all(len(actor.closed) > 500 for actor in world.actors.values())


def test_nodes_start_in_any_order_minutes_apart_and_none_trains_early():
    world = World(8, "ring", absent=["node-4"])
    world.run_for(300)
    assert not any(actor.core.started for actor in world.actors.values())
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
@either_wait
def test_a_frozen_node_costs_one_deadline_once_and_nobody_else_is_blamed(shape, seed, wait):
    world = World(10, shape, seed, wait=wait)
    world.at(1 + seed / 97, world.freeze, "node-3", 1000)
    world.run_for(10)
    assert {peer for _, peer in world.saw("suspected") + world.saw("late")} == {"node-3"}
    for name in others(world, "node-3"):
        [stall] = world.stalls(name)
        assert stall < pace.MIN_DEADLINE + 0.3


@either_wait
def test_a_node_that_wakes_from_sleep_suspects_nobody_and_catches_up(wait):
    world = World(5, wait=wait)
    world.at(1, world.freeze, "node-3", 10)
    world.run_for(12)
    assert {peer for _, peer in world.saw("suspected")} == {"node-3"}
    assert len(world.saw("on-time")) == 4 * (wait == "adaptive")
    assert set(world.saw("adopted")) == {("node-3", None)}
    assert world.actors["node-3"].round >= world.actors["node-0"].round - 1


def test_steps_longer_than_every_timeout_lose_nothing():
    world = World(4, step=100)
    world.run_for(1000)
    assert world.events == []
    assert all(len(each.mixed) == 3 for each in world.actors["node-0"].closed)


def test_the_deadline_follows_the_rounds_but_is_never_under_two_seconds():
    world = World(3, step=5)
    world.run_for(60)
    assert 16 < world.actors["node-0"].core.barrier.deadline.seconds < 25
    world.step_seconds = lambda *_: 0.01
    world.run_for(10)
    assert world.actors["node-0"].core.barrier.deadline.seconds == 2


def test_to_keep_the_pace_a_slow_node_is_not_waited_for_and_is_still_mixed():
    world = World(6, wait="adaptive")
    world.step_seconds = lambda name, _: 0.1 if name == "node-2" else 0.01
    world.run_for(10)
    assert world.saw("late") and {peer for _, peer in world.saw("late")} == {"node-2"}
    assert world.saw("suspected") == world.saw("on-time") == []
    assert world.pace("node-0", 10) > 80
    assert all("node-2" in each.mixed for each in world.actors["node-0"].closed)


def test_a_distant_site_is_not_late():
    world = World(3, step=0.001, wait="adaptive")
    world.latency = lambda *pair: 0.08 if "node-2" in pair else 0.001
    world.run_for(30)
    assert world.events == []


@pytest.mark.parametrize(("every", "seconds"), [(1, 1.9), (20, 1.9), (20, 5), (300, 1.9)])
def test_a_member_that_stalls_on_purpose_cannot_halve_an_adaptive_pace(every, seconds):
    world = World(5, wait="adaptive")
    steps = iter(range(1, 10**9))
    world.step_seconds = lambda name, _: seconds if name == "node-4" and next(steps) % every == 0 else 0.01
    world.run_for(120)
    assert world.pace("node-0", 100) > 45


def test_a_slow_node_is_waited_for_and_named_but_a_dead_one_is_not():
    world = World(4)
    world.step_seconds = lambda name, _: 10 if name == "node-2" else 0.01
    world.run_for(55)
    assert (world.actors["node-0"].round, world.events) == (5, [])
    assert set(world.actors["node-0"].overdue) == {"node-2"} and world.actors["node-0"].core.awaited == ["node-2"]
    world.crash("node-2")
    world.run_for(1)
    assert world.actors["node-0"].round > 50


@pytest.mark.parametrize(("shape", "nodes"), [("complete", 2), ("complete", 5), ("ring", 6)])
def test_one_liar_cannot_move_the_round_number(shape, nodes):
    world = World(nodes, shape)
    world.lies["node-1"] = lambda _, until: (10**12, until)
    world.run_for(3)
    rounds = [each.round for each in world.actors["node-0"].closed]
    assert rounds == list(range(len(rounds))) and len(rounds) > 100


def test_a_node_with_no_live_neighbour_says_so_and_pauses():
    world = World(2, patience=60.0)
    world.at(1, world.crash, "node-1")
    world.run_for(30)
    survivor = world.actors["node-0"]
    assert (world.saw("alone"), world.pace("node-0", 28), survivor.ending) == ([("node-0", None)], 0, None)
    world.run_for(32)
    assert "no neighbour" in survivor.ending.reason


def hang(world, name, round, seconds=1e9):
    """Its step of that round takes this long, once, while its heartbeats go on."""
    once = {(name, round): seconds}
    world.step_seconds = lambda *turn: once.pop(turn, 0.05)


@pytest.mark.parametrize("shape", ["complete", "ring"])
def test_a_staller_is_lost_after_patience_gets_an_agent_and_may_come_back(shape):
    world = World(5, shape, agents=True, patience=20.0)
    hang(world, "node-2", 20, seconds=30)
    world.run_for(20)
    assert world.events == [] and world.pace("node-0", 18) == 0
    world.run_for(8)
    assert {event.peer for _, event in world.events} == {"node-2"}
    assert {node for node, _ in world.saw("lost")} == set(world.graph.neighbours["node-2"])
    assert any("node-2" in world.actors[name].closed[-1].virtual for name in ("node-1", "node-3"))
    world.run_for(8)
    last = world.actors["node-1"].closed[-1]
    assert (last.mixed["node-2"], last.virtual) == (last.round, {}) and ("node-2", None) in world.saw("adopted")


@either_wait
def test_an_only_neighbour_that_sends_heartbeats_but_no_frames_ends_the_run_after_patience(wait):
    world = World(2, patience=20.0, wait=wait)
    hang(world, "node-1", 20)
    world.run_for(25)
    assert world.ended["node-0"].ending.state == "stranded"


def test_a_trickle_of_bytes_lengthens_the_wait_but_not_for_ever():
    world = World(3, size=100_000, patience=20.0)
    world.at(1, world.megabits.update, {"node-2": 0.0001})
    world.run_for(100)
    assert world.pace("node-0", 10) > 10


def test_a_member_that_leaves_and_returns_without_end_adds_few_events():
    world = World(3, step=1)
    world.run_for(1)
    node = world.actors["node-0"]
    for _ in range(5000):
        node.act(node.link, ("node-2", world.actors["node-2"].core.hello))
        node.act(node.hear, ("node-2", wire.pack(Goodbye.LEAVING)))
    assert len(world.events) < 300


def test_survivors_that_restart_together_do_not_wait_for_a_member_that_left():
    world = World(3)
    world.run_for(1)
    world.actors["node-2"].core.stop(Goodbye.LEAVING)
    world.run_for(1)
    survivors = dict(world.actors)
    for name in survivors:
        world.crash(name)
    for name, actor in survivors.items():
        world.start(name, actor.round, departed=actor.departed)
    world.run_for(1)
    assert survivors.keys() == {"node-0", "node-1"} and world.pace("node-0", 0.5) > 50
