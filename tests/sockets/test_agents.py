"""A virtual agent's life on real nodes."""

import asyncio
import math
import time

import pytest
from safetensors import safe_open

from phalanx.daemon import site
from phalanx.learning.evaluation import evaluate
from phalanx.protocol import hosts
from phalanx.protocol.messages import Goodbye
from phalanx.run import topology
from tests.sockets.test_hostile import Mallory, full
from tests.support import TASKS, phalanx, until

NAMES = ["a", "b", "c", "d"]
RUN = f'rounds = 1000000\ntask.name = "{TASKS}:corners"\n'
"""Node c alone holds class 2."""
SIZE = 163


class Scene:
    def __init__(self, run, *overrides):
        self.run, self.overrides, self.nodes, self.tasks = run, overrides, {}, {}
        self.hosts = hosts.order(topology.build(site.load(run.path, "a", overrides).run), "c")

    def start(self, *names, **options):
        for name in names:
            self.nodes[name] = self.run.node(name, *self.overrides, **options)
        self.tasks |= {name: self.run.start(self.nodes[name]) for name in names}

    async def stop(self, *names, goodbye=Goodbye.STOPPING):
        for name in names:
            self.nodes[name].stop(goodbye)
        await asyncio.gather(*map(self.tasks.pop, names))

    async def rounds(self, name, count):
        target = self.nodes[name].round + count
        await until(lambda: self.nodes[name].round >= target)

    async def saw(self, name, kind, peer="c", times=1):
        await until(lambda: sum(event.peer == peer for event in self.run.watchers[name].saw(kind)) >= times)

    def speaker(self, name):
        return self.nodes[name].communicator.core.barrier.sources["c"].member

    def remembered(self, name):
        [path] = (self.run.out(name) / "memory").glob("*.safetensors")
        with safe_open(path, "pt") as file:
            return {key.rpartition("/")[2] for key in file.keys() if not key.startswith("model/")}  # noqa: SIM118

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop(*self.tasks)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["network.topology=ring"],
        ["fill_in.method=will"],
        ["training.algorithm=adpsgd"],
        ["training.algorithm=djam", "fill_in.method=ibe"],
    ],
    ids=str,
)
async def test_an_agent_takes_the_lost_peers_edges_and_retires_when_it_returns(sites, overrides):
    async with Scene(sites(NAMES, RUN), *overrides) as scene:
        scene.start(*NAMES)
        await scene.rounds("c", 10)
        await scene.stop("c")
        host, other = scene.hosts[:2]
        await scene.saw(host, "agent-started")
        await scene.rounds(other, 100)
        assert scene.speaker(other) == host and scene.nodes[other].communicator.core.barrier.sources["c"].age < 20
        scene.start("c")
        await scene.saw(host, "agent-retired")
        await until(lambda: scene.speaker(other) == "c")
    assert evaluate(scene.nodes[other].trainer.learner).accuracy > 0.9  # Without class 2 it would be 0.667.


async def test_an_algorithm_that_waits_for_nobody_still_remembers_a_slow_starters_first_round(sites):
    def dawdle(round, phase):
        time.sleep(0.2 * ((round, phase) == (0, "step")))

    async with Scene(sites(NAMES, RUN), "training.algorithm=adpsgd") as scene:
        scene.start("a", "b", "d")
        scene.start("c", on_phase=dawdle)
        await scene.rounds("c", 20)
    for name, node in scene.nodes.items():
        first = node.trainer.factory.memory.windows[0]
        assert (first.first_round, first.gradients.keys()) == (0, set(NAMES) - {name})


async def test_the_agent_moves_when_its_host_dies_and_returns_with_its_restart(sites):
    async with Scene(sites(NAMES, RUN)) as scene:
        scene.start(*NAMES)
        await scene.rounds("c", 10)
        await scene.stop("c")
        first, second, third = scene.hosts
        await scene.saw(first, "agent-started")
        await scene.stop(first)
        await scene.saw(second, "agent-started")
        scene.start(first)
        await scene.saw(first, "agent-started")
        await scene.saw(second, "agent-retired")
        await scene.rounds(third, 200)
        assert scene.speaker(third) == first
    assert evaluate(scene.nodes[third].trainer.learner).recall[2] > 0.9


async def test_a_member_can_speak_neither_for_a_live_peer_nor_for_one_that_another_should_host(sites):
    run = sites([*NAMES, "mallory"], RUN + "network.round_timeout = 0.5\n", dial_only=["mallory"])
    async with Scene(run) as scene:
        assert scene.hosts[0] != "mallory"
        scene.start(*NAMES)
        await until(lambda: all(node.communicator.core.clock for node in scene.nodes.values()))
        mallory = Mallory(run, scene.nodes["a"].communicator.core.hello)
        attacks = [asyncio.create_task(mallory.attack(scene.nodes[name], full(10**7, size=SIZE))) for name in NAMES[1:]]
        async with mallory.link("a") as call:
            await call.write(full(10**7, size=SIZE)[0])

            async def lie(rounds):
                target = scene.nodes["a"].round + rounds
                while scene.nodes["a"].round < target:
                    await call.write(full(scene.nodes["a"].round, math.nan, sender="c", size=SIZE)[0])
                    await asyncio.sleep(0.002)

            await lie(30)
            await scene.stop("c")
            await lie(100)
            assert scene.speaker("a") in (scene.hosts[0], "c") and run.watchers["a"].saw("lost")
        for attack in attacks:
            attack.cancel()
    assert not run.watchers["a"].saw("non-finite")


async def test_a_site_that_refuses_is_never_remembered_or_replaced(sites):
    run = sites(NAMES, RUN)
    (own := run.folder / "own.toml").write_text(
        run.path.read_text().replace('name = "c"', 'name = "c"\nfill_in = false')
    )
    async with Scene(run) as scene:
        scene.start("a", "b", "d")
        scene.start("c", path=own)
        await scene.rounds("c", 20)
        await scene.stop("c")
        await scene.saw(scene.hosts[0], "lost")
        await scene.rounds("a", 30)
        assert not any(node.communicator.core.speakers.duties for node in scene.nodes.values())
    assert scene.remembered("a") == {"b", "d"}


@pytest.mark.parametrize("running", [True, False])
async def test_a_site_that_leaves_is_erased_and_has_no_agent(sites, running):
    run = sites(NAMES, RUN)
    async with Scene(run) as scene:
        scene.start("a", "b", "d")
        process = run.spawn("c")
        await scene.rounds("a", 20)
        if not running:
            process.kill()
            await scene.saw(scene.hosts[0], "agent-started")
        done = await asyncio.to_thread(phalanx, "leave", run.path, "--as", "c")
        assert done.returncode == 0, done.stderr
        assert not running or (process.wait(10) == 0 and not run.watchers["a"].saw("lost"))
        await scene.saw("a", "left")
        await scene.rounds("a", 30)
        assert not any(node.trainer.agents.running for node in scene.nodes.values())
    assert scene.remembered("a") == {"b", "d"}
    assert "has left the run" in phalanx("run", run.path, "--as", "c").stderr
