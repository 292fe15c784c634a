"""Choosing local steps and bits, where the run file gives `steps`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx.protocol import wire
from phalanx.protocol.cadence import LEAST_EXCHANGES
from phalanx.protocol.messages import Proposal
from tests.protocol.world import World

STEPS, SIZE = 1400, 200_000


def played(nodes=4, shape="complete", megabits=None, before=lambda world: None, **options):
    world = World(nodes, shape, steps=STEPS, **{"size": SIZE} | options)
    world.megabits = megabits or {}
    before(world)
    while world.actors:
        assert world.now < 600, "the run never ended"
        world.run_for(5)
    return world


def choices(world, name="node-0"):
    return [(step.choice.local_steps, step.choice.codec) for step in world.ended[name].taken if step.choice]


def counted(actor):
    return round(sum(step.local_steps * step.stretch for step in actor.taken))


def everyone(nodes, megabits):
    return {f"node-{index}": megabits for index in range(nodes)}


def test_the_slower_the_link_the_more_local_steps_and_the_fewer_bits():
    fast, middling, slow = (played(megabits=everyone(4, rate)) for rate in (10_000, 20, 1))
    assert choices(fast)[-1] in ((1, "int8"), (2, "int8")) and choices(slow)[-1] == (STEPS // LEAST_EXCHANGES, "int1")
    assert 8 <= choices(middling)[-1][0] <= 45 and choices(middling)[-1][1] == "int2"
    for world in (fast, middling, slow):
        assert world.in_lockstep() and {counted(actor) for actor in world.ended.values()} == {STEPS}


def test_a_small_model_on_a_distant_link_takes_local_steps_and_keeps_its_bits():
    assert choices(played(size=1000, delay=0.05))[-1] in ((16, "int8"), (23, "int8"))


@pytest.mark.parametrize(("shape", "nodes"), [("complete", 2), ("complete", 5), ("ring", 7), ("regular", 10)])
def test_all_sites_come_to_the_choice_that_one_slow_uplink_calls_for(shape, nodes):
    world = played(nodes, shape, {"node-1": 2})
    [(local_steps, _)] = {choices(world, name)[-1] for name in world.ended}
    assert local_steps >= 32 and world.in_lockstep()
    assert all(STEPS <= counted(actor) <= STEPS + local_steps for actor in world.ended.values())


def test_a_slower_site_takes_fewer_steps_that_count_as_many():
    def slow_down(world):
        world.step_seconds = lambda name, _: 0.02 if name == "node-2" else 0.01

    world = played(megabits=everyone(4, 5), before=slow_down)
    taken = {name: sum(step.local_steps for step in actor.taken) for name, actor in world.ended.items()}
    assert taken["node-0"] == STEPS == counted(world.ended["node-2"]) and taken["node-2"] < 0.55 * STEPS


def test_a_wiped_site_learns_the_choice_and_the_position_from_its_neighbours():
    def wipe(world):
        world.at(8, world.crash, "node-3")
        world.at(10, world.start, "node-3")

    world = played(megabits=everyone(4, 10), before=wipe)
    assert choices(world, "node-3")[-1] == choices(world)[-1] and world.saw("adopted")
    assert counted(world.ended["node-3"]) < 0.9 * STEPS and counted(world.ended["node-0"]) < 1.25 * STEPS


LARGE = st.integers(0, 2**32 - 1)


@given(st.builds(Proposal, st.integers(0, 12), LARGE, LARGE, LARGE, st.integers(0, 9), st.floats()))
def test_one_liars_proposal_leaves_the_choice_where_the_honest_put_it(lie):
    world = World(4, steps=STEPS, size=1000, delay=0.05, step=0.02)
    world.run_for(0.3)
    carry = world.carry
    world.carry = lambda sender, receiver, data: carry(
        sender, receiver, wire.pack(lie) if sender == "node-3" and wire._parse(data).HasField("proposal") else data
    )
    world.run_for(3)
    for name in ("node-0", "node-1", "node-2"):
        last = world.actors[name].taken[-1]
        assert 7 <= last.local_steps <= 16 and (last.codec, last.stretch) == ("int8", 1.0) and last.position < 200
