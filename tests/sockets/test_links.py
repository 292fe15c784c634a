"""Real nodes and real TLS sockets, in one process."""

import asyncio
import json
import socket
import time

import pytest
import torch
from safetensors.torch import load_file

from phalanx.errors import PhalanxError
from phalanx.learning.evaluation import evaluate
from phalanx.store.checkpoint import Checkpoint
from phalanx.transport import identity
from tests.support import TASKS, until

NAMES = ["alice", "bob", "carol"]


def blobs(rounds=60, function="blobs", **options):
    keys = "".join(f"options.{key} = {value}\n" for key, value in options.items())
    return f'rounds = {rounds}\n[task]\nname = "{TASKS}:{function}"\n{keys}[training]\nlr = 0.5\n'


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True


async def assert_trains(run, nodes=None, rounds=60):
    results = await run.train(*(nodes or map(run.node, run.names)))
    assert {(result.state, result.round) for result in results} == {("finished", rounds)}
    assert min(result.score.accuracy for result in results) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"host": "localhost"},
        {"dial_only": ["alice"]},
        {"dial_only": ["carol"]},
        pytest.param({"host": "[::1]"}, marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
    ],
)
async def test_host_names_ipv6_and_dial_only_nodes_train_and_end_cleanly(sites, options):
    run = sites(NAMES, blobs(), **options)
    await assert_trains(run)
    assert [watcher.events for watcher in run.watchers.values()] == [[], [], []]
    assert load_file(run.out("bob") / "model.safetensors").keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}


async def test_proxy_variables_are_ignored_unless_asked_for(sites, monkeypatch):
    callers = []
    async with await asyncio.start_server(lambda _, writer: callers.append(writer.close()), "127.0.0.1", 0) as proxy:
        for name in ("grpc_proxy", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        await assert_trains(sites(NAMES, blobs()))
        assert not callers
        run = sites(NAMES, blobs())
        task = run.start(node := run.node("alice", "network.use_proxy=true"))
        await until(lambda: callers)
        node.stop()
        await task


@pytest.mark.parametrize("codec", ["int8", "float32"])
async def test_a_model_far_over_grpcs_message_limit_streams_in_chunks(sites, codec):
    run = sites(NAMES[:2], blobs(3, hidden=500_000) + f'batch_size = 1\n[network]\ncodec = "{codec}"\n')
    nodes = [run.node(name, "training.lr=1e-4") for name in run.names]
    for node in nodes:
        node.trainer.learner.task.test.tensors = [tensor[:2] for tensor in node.trainer.learner.task.test.tensors]
    initial = nodes[0].trainer.learner.model.clone()
    await run.train(*nodes)
    first, second = (node.trainer.learner.model for node in nodes)
    assert (first - second).norm() < 0.02 * (first - initial).norm()


async def test_a_node_that_starts_late_is_waited_for(sites):
    run = sites(NAMES, blobs() + "[network]\nround_timeout = 0.4\n")
    alice, bob, carol = map(run.node, NAMES)
    early = [run.start(carol), run.start(bob)]
    await until(lambda: bob.communicator.core.clock > 2)
    await assert_trains(run, [alice])
    await asyncio.gather(*early)
    assert [watcher.events for watcher in run.watchers.values()] == [[], [], []]


async def test_links_stay_up_through_a_step_longer_than_every_timeout(sites):
    def stall(round, phase):
        if (round, phase) == (5, "step"):
            time.sleep(12)  # Idle links also outlast gRPC's first keepalive ping.

    run = sites(NAMES, blobs() + "[network]\nround_timeout = 0.5\nlost_after_seconds = 1\n")
    nodes = [run.node("alice", on_phase=stall), run.node("bob"), run.node("carol")]
    await assert_trains(run, nodes)
    assert nodes[1].logbook.timing.longest > 11
    assert [watcher.events for watcher in run.watchers.values()] == [[], [], []]


async def test_a_wall_clock_that_jumps_expires_nothing(sites, monkeypatch):
    hours = iter(range(10**9))
    monkeypatch.setattr(time, "time", lambda: 3600.0 * next(hours))
    run = sites(NAMES, blobs())
    await assert_trains(run)
    assert [watcher.events for watcher in run.watchers.values()] == [[], [], []]


async def test_a_used_port_is_named(sites):
    run = sites(NAMES, blobs())
    first = run.node("alice")
    task = run.start(first)
    await until(lambda: first.communicator.core.clock > 0.1)
    with pytest.raises(PhalanxError, match=f"{run.addresses['alice']}: Address already in use"):
        await run.train(run.node("alice"))
    first.stop()
    assert (await task).state == "stopped"


async def test_a_run_in_which_nobody_has_an_address_is_refused(sites):
    run = sites(NAMES, blobs(), dial_only=NAMES)
    with pytest.raises(PhalanxError, match="alice and bob cannot link, because no site has an address"):
        await run.train(run.node("alice"))


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("task.options.hidden=9", "different model: the layout"),
        (f"task.name={TASKS}:unseeded", "initial model differs"),
        ("seed=1", "seed is"),
        ("name=other", "name is"),
        ("revision=2", "revision is"),
        ("network.topology=[[0, 2], [1, 2]]", "peers, certificates, rows or edges"),
    ],
)
async def test_a_peer_from_another_run_is_refused_by_field_and_the_rest_go_on(sites, override, field):
    run = sites(NAMES, blobs())
    alice, bob, carol = run.node("alice"), run.node("bob"), run.node("carol", override)
    odd = run.start(carol)
    await assert_trains(run, [alice, bob])
    [refusal] = run.watchers["alice"].saw("refused")
    assert refusal.peer == "carol" and field in refusal.reason
    with pytest.raises(PhalanxError, match=field):
        await odd


async def test_adjacent_revisions_and_different_lengths_work_together(sites):
    run = sites(NAMES, blobs())
    results = await run.train(run.node("alice"), run.node("bob"), run.node("carol", "revision=1", "rounds=30"))
    assert [result.round for result in results] == [60, 60, 30]
    assert [(event.kind, event.peer) for event in run.watchers["alice"].events] == [("other-rounds", "carol")]


async def test_a_certificate_that_the_others_do_not_list_is_refused_on_both_sides(sites):
    run = sites(NAMES[:2], blobs())
    identity.generate("bob", run.folder / "new")
    (edited := run.folder / "bobs.toml").write_text(run.path.read_text().replace("keys/bob", "new/bob"))
    errors = await asyncio.gather(
        run.train(run.node("alice")), run.train(run.node("bob", path=edited)), return_exceptions=True
    )
    assert "bob: it presented a certificate other than" in str(errors[0])
    assert "alice: it does not accept our certificate" in str(errors[1])


async def test_a_lone_node_says_so_and_keeps_a_sound_model(sites):
    run = sites(NAMES[:2], blobs(10**6) + '[network]\npatience = 3\n[fill_in]\nmethod = "drop"\n')
    alice, bob = map(run.node, run.names)
    tasks = [run.start(alice), run.start(bob)]
    await until(lambda: bob.round > 60)
    bob.stop()
    result, stopped = await asyncio.gather(*tasks)
    assert result.state == "stranded" and result.round <= stopped.round + 2
    assert result.score.accuracy > 0.9
    assert len(run.watchers["alice"].saw("alone")) == 1


async def test_a_stopped_node_resumes_exactly_and_catches_up(sites):
    run = sites(NAMES, blobs(10**6))
    alice, bob, carol = map(run.node, NAMES)
    tasks = [run.start(node) for node in (alice, bob, carol)]
    await until(lambda: carol.round > 50)
    carol.stop()
    await tasks.pop()
    await until(lambda: run.watchers["alice"].saw("lost") and alice.round > carol.round + 200)

    again = run.node("carol")
    before, after = (Checkpoint(node.round, *node.trainer.state()) for node in (carol, again))
    assert (after.round, json.dumps(after.values)) == (before.round, json.dumps(before.values))
    assert all(torch.equal(after.tensors[name], before.tensors[name]) for name in ("model", "momentum"))
    tasks.append(run.start(again))
    await until(lambda: run.watchers["alice"].saw("returned") and again.logbook.timing.ran > 5)
    for node in (alice, bob, again):
        node.stop()
    await asyncio.gather(*tasks)
    assert again.round >= alice.round - 3 and again.logbook.timing.ran < again.round - carol.round
    assert evaluate(again.trainer.learner).accuracy > 0.9


async def test_a_finished_runs_model_is_never_overwritten_by_a_new_run(sites):
    run = sites(NAMES[:1], blobs())
    await assert_trains(run)
    with pytest.raises(PhalanxError, match="another run"):
        run.node("alice", "seed=1")
    for path in (run.out("alice") / "checkpoints").iterdir():
        path.unlink()
    with pytest.raises(PhalanxError, match="earlier run's model"):
        run.node("alice")
