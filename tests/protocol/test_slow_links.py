"""Links on which a frame takes longer than any timeout, and links that lag."""

import pytest

from phalanx.protocol.work import Step
from tests.protocol.world import World

MILLION = 1_000_000


@pytest.mark.parametrize("wait", ["all", "adaptive"])
@pytest.mark.parametrize(("nodes", "megabits"), [(3, 1), (3, 10), (10, 1)])
def test_when_every_link_is_slow_nobody_is_suspected_or_late(nodes, megabits, wait):
    world = World(nodes, step=0.1, delay=0.025, size=MILLION // (nodes // 3), wait=wait)
    world.megabits = dict.fromkeys(world.run.members, megabits)
    world.run_for(160 / megabits)
    assert world.events == [] and world.in_lockstep() and len(world.actors["node-0"].closed) >= 2


def test_one_slow_uplink_is_waited_for():
    world = World(3, step=0.1, size=MILLION // 2)
    world.megabits["node-2"] = 2
    world.run_for(60)
    assert world.events == [] and world.in_lockstep() and len(world.actors["node-0"].closed) > 10


def test_the_deadline_follows_transfers_that_are_longer_than_the_step():
    world = World(3, step=0.5, size=MILLION, wait="adaptive")
    world.megabits = dict.fromkeys(world.run.members, 1.6)
    world.run_for(120)
    assert 38 < world.actors["node-0"].core.barrier.deadline.seconds < 48


def test_a_fast_link_soon_carries_whole_chunks():
    world = World(2, step=0.02, size=MILLION)
    world.run_for(1)
    pieces, carry = [], world.carry
    world.carry = lambda *way_and_data: (pieces.append(len(way_and_data[2])), carry(*way_and_data))
    world.run_for(1)
    assert all(length > MILLION or length < 100 for length in pieces) and max(pieces) > MILLION


def test_a_link_that_lags_skips_rounds_and_gets_no_full_frame():
    size = MILLION // 2
    world = World(3, step=0.1, size=size, wait="adaptive")
    world.megabits["node-2"] = 10
    world.run_for(20)
    before, node = world.carried["node-2", "node-0"], world.actors["node-0"]
    world.run_for(40)
    rounds = [each for each in node.closed if each.time > 20]
    frames = len({each.mixed["node-2"] for each in rounds})
    assert world.carried["node-2", "node-0"] - before < 1.05 * size * frames
    # A frame takes eight rounds. It waits behind a window of them, and is then used until the next has come.
    assert max(each.round - each.mixed["node-2"] for each in rounds) <= 8 * (world.sizes.window + 2)
    assert len(rounds) > 300


def test_a_frozen_member_is_sent_one_window_and_no_more():
    world = World(4, size=MILLION, step=0.05)
    world.run_for(1)
    world.freeze("node-3", 20)
    before = world.carried["node-0", "node-3"]
    world.run_for(19)
    assert world.carried["node-0", "node-3"] - before < (world.sizes.window + 0.1) * MILLION


def test_a_member_that_ignores_the_window_loses_its_link():
    world = World(2, step=10)
    world.run_for(1)
    node, other = world.actors.values()
    other.step = Step(0, True, 100)
    for sequence in range(1, world.sizes.window + 2):
        assert not world.events
        for message in other.pack("node-1", sequence, sequence - 1, sequence).messages:
            node.act(node.hear, ("node-1", message))
    assert "not yet used" in world.events[0][1].reason
