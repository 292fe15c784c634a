"""Sites that are slow, mute, doubled or gone, on real sockets and default settings."""

import asyncio
import json
import threading
import time

import pytest

from phalanx.errors import PhalanxError
from phalanx.protocol import handshake
from phalanx.protocol.messages import Goodbye
from tests.sockets.test_links import NAMES, assert_trains, blobs
from tests.support import phalanx, until


async def throttle(reader, writer, bytes_a_second):
    try:
        while data := await reader.read(2000):
            writer.write(data)
            await asyncio.sleep(len(data) / bytes_a_second)
    finally:
        writer.close()


async def test_a_chunk_that_outlasts_the_deadline_raises_no_suspicion(sites):
    run = sites(NAMES[:2], blobs(1, hidden=36_000) + "mixing_rounds = 0\n")  # The one frame has 400 kB.
    host, port = run.addresses["bob"].split(":")

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection(host, port)
        both = throttle(reader, their_writer, 80_000), throttle(their_reader, writer, 80_000)
        await asyncio.gather(*both, return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        slow = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        run.path.write_text(run.path.read_text().replace(run.addresses["bob"], slow))
        bob = run.start(run.node("bob"))
        await until(lambda: (run.out("bob") / "status.json").exists())
        began = time.monotonic()
        results = [*await run.train(run.node("alice")), await bob]
    assert time.monotonic() - began > 4 and {result.state for result in results} == {"finished"}
    assert [watcher.events for watcher in run.watchers.values()] == [[], []]


async def test_the_log_and_status_say_whom_the_run_is_waiting_for(sites, caplog):
    run, resume = sites(NAMES, blobs()), threading.Event()
    carol = run.node("carol", on_phase=lambda *turn: turn == (5, "step") and resume.wait(60))
    training = asyncio.create_task(assert_trains(run, [run.node("alice"), run.node("bob"), carol]))
    await until(lambda: "round 5: waiting for carol" in caplog.text)
    shown = await asyncio.to_thread(phalanx, "status", run.path, "--as", "alice")
    resume.set()
    await training
    assert "waiting for carol" in " ".join(shown.stdout.split())
    assert json.loads((run.out("alice") / "status.json").read_text())["neighbours"]["carol"]["waited_seconds"] > 2
    assert [watcher.events for watcher in run.watchers.values()] == [[], [], []]


async def test_a_member_that_only_sends_heartbeats_is_lost_after_patience(sites):
    run, resume = sites(NAMES, blobs() + "[network]\npatience = 3\n"), threading.Event()
    mute = run.start(run.node("carol", on_phase=lambda *turn: turn == (5, "step") and resume.wait(60)))
    await assert_trains(run, [run.node("alice"), run.node("bob")])
    resume.set()
    await mute
    [loss] = run.watchers["alice"].saw("lost")
    assert (loss.round, loss.peer) == (5, "carol") and "held up the run" in loss.reason


async def test_a_second_process_under_one_name_is_told_so_and_evicts_nobody(sites):
    run = sites(NAMES, blobs(10**6), dial_only=["carol"])
    tasks = [run.start(node) for node in map(run.node, NAMES)]
    await until(lambda: run.nodes[0].round > 10)
    second = await asyncio.to_thread(phalanx, "run", run.path, "--as", "carol", "--out", run.folder / "second")
    events = [(event.kind, event.peer) for event in run.watchers["alice"].events]
    for node in run.nodes:
        node.stop()
    await asyncio.gather(*tasks)
    assert second.returncode == 1 and "another process is already running as carol" in second.stderr
    assert events == [("refused", "carol")]


async def test_survivors_that_restart_after_a_leave_do_not_wait_for_the_leaver(sites):
    run = sites(NAMES, blobs(10**6))
    alice, bob, carol = map(run.node, NAMES)
    tasks = [run.start(node) for node in (alice, bob, carol)]
    await until(lambda: carol.round > 10)
    carol.stop(Goodbye.LEAVING)
    await until(lambda: run.watchers["alice"].saw("left") and run.watchers["bob"].saw("left"))
    alice.stop()
    bob.stop()
    rounds = max(result.round for result in await asyncio.gather(*tasks)) + 20
    await assert_trains(run, [run.node(name, f"rounds={rounds}") for name in NAMES[:2]], rounds)


async def test_a_failure_to_erase_a_leaver_ends_the_node(sites, monkeypatch):
    run = sites(NAMES, blobs(10**6))
    alice, bob, carol = map(run.node, NAMES)
    monkeypatch.setattr(alice.trainer.factory.memory, "erase", lambda peer: 1 / 0)
    failing, *others = (run.start(node) for node in (alice, bob, carol))
    await until(lambda: carol.round > 10)
    carol.stop(Goodbye.LEAVING)
    with pytest.raises(ZeroDivisionError):
        await failing
    bob.stop()
    await asyncio.gather(*others)


async def test_a_node_of_an_earlier_protocol_is_refused_with_the_remedy(sites, monkeypatch):
    run = sites(NAMES[:2], blobs())
    alice = run.node("alice")
    monkeypatch.setattr(handshake, "PROTOCOL", 1)
    errors = await asyncio.gather(run.train(alice), run.train(run.node("bob")), return_exceptions=True)
    assert all(isinstance(error, PhalanxError) for error in errors)
    assert "protocol version 1, and this node 2; upgrade that site" in str(errors[0])
