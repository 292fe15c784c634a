"""Sites that start late, come back, or stop at different times."""

import pytest

from phalanx.protocol import horizon
from tests.protocol.world import World


@pytest.mark.parametrize("wait", ["all", "adaptive"])
@pytest.mark.parametrize("resume_at", [None, 20])
@pytest.mark.parametrize(("shape", "nodes"), [("complete", 2), ("complete", 4), ("ring", 5), ("star", 4)])
def test_a_site_that_is_far_behind_adopts_before_anyone_mixes_it(shape, nodes, resume_at, wait):
    world = World(nodes, shape, wait=wait, agents=True)
    world.run_for(2)
    world.crash("node-1")
    world.run_for(1)
    world.start("node-1", resume_at)
    world.run_for(1)
    first, *_, last = world.actors["node-1"].closed
    assert first.leaders == world.graph.neighbours["node-1"] and last.mixed["node-0"] == last.round > 100
    mixed = [each for each in world.actors["node-0"].closed if each.time > 3 and "node-1" not in each.virtual]
    assert min(each.mixed["node-1"] for each in mixed if "node-1" in each.mixed) > 100


def test_the_sides_of_a_partition_merge_and_neither_adopts():
    world = World(6)
    slow = world.run.members[:3]
    world.step_seconds = lambda name, _: 0.012 if name in slow else 0.01
    for one in slow:
        for other in world.run.members[3:]:
            world.at(1, world.cut, one, other, 3)
    world.run_for(6)
    last = world.actors["node-0"].closed[-1]
    assert not world.saw("adopted") and list(last.mixed.values()) == [last.round] * 5


def test_a_site_that_cannot_jump_replays_its_rounds_and_blocks_nobody_for_good():
    world = World(4, [[0, 1], [1, 2], [2, 3]], size=100_000)
    world.run_for(1)
    world.cut("node-1", "node-2", 2)
    world.step_seconds = lambda name, _: 0.005 if name < "node-2" else 0.02
    world.run_for(15)
    last = world.actors["node-1"].closed[-1]
    assert last.time > 15 and last.mixed["node-2"] == last.round


def with_lengths(lengths, shape="complete", key="rounds"):
    world = World(len(lengths), shape, absent=[f"node-{index}" for index in range(len(lengths))], agents=True)
    for name, length in zip(world.run.members, lengths, strict=True):
        world.start(name, **{key: length})
    return world


@pytest.mark.parametrize("key", ["rounds", "steps"])
@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
@pytest.mark.parametrize("lengths", [(40, 200, 200, 200, 200), (30, 30, 200, 30, 50), (50,) * 5], ids=str)
def test_sites_with_different_lengths_all_train_to_the_end_and_leave_together(lengths, shape, key):
    world = with_lengths(lengths, shape, key)
    world.run_for(10)
    assert {actor.ending.state for actor in world.ended.values()} == {"finished"} and not world.actors
    assert world.in_lockstep() and len({len(actor.closed) for actor in world.ended.values()}) == 1
    for name, length in zip(world.run.members, lengths, strict=True):
        trained = world.ended[name].trained
        assert trained[:length] == list(range(length))
        assert len(trained) == length if length == max(lengths) else abs(len(trained) - max(lengths)) <= 2
        assert ((name, None) in world.saw("overtime")) == (length < max(lengths))


def test_different_rounds_are_reported_at_the_handshake():
    world = with_lengths([100, 400, 400])
    world.run_for(0.5)
    reports = [event for node, event in world.events if node == "node-1"]
    assert [(event.round, event.peer, event.reason) for event in reports] == [
        (0, "node-0", "its run file has 100 rounds, and ours has 400")
    ]


def test_a_liar_can_lengthen_the_run_only_within_the_stated_bound():
    world = with_lengths([20, 20, 20, 10**9])
    world.run_for(10)
    assert len(world.ended["node-0"].trained) == 20 * horizon.STRETCH


def test_a_claim_to_train_for_ever_ends_with_the_member_that_made_it():
    world = with_lengths([100, 100, 100, 100])
    world.lies["node-3"] = lambda round, _: (round, 10**12)
    world.at(0.5, world.crash, "node-3")
    world.run_for(5)
    assert len(world.ended["node-0"].trained) == 100


def test_a_site_that_has_had_to_go_gets_an_agent():
    world = with_lengths([5, 400, 400])
    world.run_for(3)
    assert "node-0" in world.ended and any("node-0" in each.closed[-1].virtual for each in world.actors.values())


def test_a_site_that_returns_just_before_the_end_gets_some_of_its_rounds_back():
    world = with_lengths([200] * 4)
    world.at(1, world.crash, "node-3")
    while world.actors["node-0"].round < 180:
        world.run_for(0.01)
    world.start("node-3", rounds=200)
    world.run_for(3)
    assert len({actor.trained[-1] for actor in world.ended.values()}) == 1 and not world.actors
    assert len(world.ended["node-3"].trained) == 1 + 200 * horizon.MAKE_UP
