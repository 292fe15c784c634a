"""`phalanx.join` inside a user's own loop."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import phalanx
from phalanx.store import lock
from tests.support import wait_for
from tests.user_tasks import corners

NAMES = ["a", "b", "c"]


def built(index):
    torch.manual_seed(0)
    return corners(phalanx.NodeInfo(NAMES[index], index, 3))


def step(task):
    task.model.zero_grad()
    task.loss(task.model(task.train.tensors[0]), task.train.tensors[1]).backward()
    torch.optim.SGD(task.model.parameters(), lr=0.1).step()


def recall(task, label):
    inputs, labels = task.test.tensors
    return (task.model(inputs[labels == label]).argmax(1) == label).float().mean()


def together(loop, tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        return list(pool.map(loop, NAMES, tasks, timeout=90))


def test_loops_end_with_one_model_and_no_process_wide_setting_changes(sites):
    run, tasks = sites(NAMES), [built(index) for index in range(3)]

    def settings():
        return (
            torch.get_num_threads(),
            signal.getsignal(signal.SIGTERM),
            torch.get_rng_state().tolist(),
            asyncio.get_event_loop_policy(),
        )

    def loop(name, task):
        with phalanx.join(run.path, name=name, model=task.model) as peer:
            for _ in range(80):
                step(task)
                assert peer.exchange()
        return peer.round, peer.disagreement < 1e-3

    before = settings()
    assert together(loop, tasks) == [(80, True)] * 3
    assert min(recall(tasks[0], label) for label in range(3)) > 0.95
    assert settings() == before and not (run.folder / "runs").exists()


async def test_it_works_under_asyncio(sites):
    run, tasks = sites(NAMES[:2]), [built(index) for index in range(2)]

    async def loop(name, task):
        async with phalanx.join(run.path, name=name, model=task.model) as peer:
            for _ in range(50):
                step(task)
                await peer.exchange_async()

    await asyncio.gather(*map(loop, NAMES, tasks))
    assert recall(tasks[0], 1) > 0.95


def test_given_a_loss_and_a_sample_it_fills_in_for_a_peer_that_crashes(sites):
    run, tasks = sites(NAMES), [built(index) for index in range(3)]

    def loop(name, task):
        try:
            with phalanx.join(run.path, name=name, model=task.model, loss=task.loss, sample=task.train) as peer:
                while peer.round < 1000:
                    step(task)
                    peer.exchange()
                    if name == "c" and peer.round == 8:
                        raise KeyboardInterrupt
        except KeyboardInterrupt:
            return "crashed"
        return "finished"

    assert together(loop, tasks) == ["finished", "finished", "crashed"]
    assert recall(tasks[0], 2) > 0.9


def test_a_site_that_runs_out_of_steps_stays_and_is_not_forgotten(sites):
    run, tasks = sites(NAMES[:2]), [built(index) for index in range(2)]

    def loop(name, task):
        with phalanx.join(run.path, name=name, model=task.model) as peer:
            for _ in range(50 if name == "a" else 500):
                step(task)
                company = peer.exchange()
        return company

    assert together(loop, tasks) == [True, True]
    assert recall(tasks[1], 0) > 0.95
    torch.testing.assert_close(*(task.model.state_dict() for task in tasks), atol=1e-3, rtol=0)


def test_unseeded_models_are_refused_with_advice(sites):
    run = sites(NAMES[:2])

    def loop(name, model):
        with (
            pytest.raises(phalanx.PhalanxError, match=r"torch\.manual_seed"),
            phalanx.join(run.path, name=name, model=model),
        ):
            pass
        return name

    assert together(loop, [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]) == ["a", "b"]


def test_a_loop_that_is_left_alone_is_told_of_its_undone_steps_and_is_not_recorded_as_finished(sites, caplog):
    run, tasks = (
        sites(NAMES[:2], 'network.patience = 3\nfill_in.method = "drop"\n'),
        [built(index) for index in range(2)],
    )

    def loop(name, task):
        with suppress(KeyboardInterrupt), phalanx.join(run.path, name, task.model, out=run.out(name)) as peer:
            for _ in range(50):
                if name == "a" and peer.round == 20:
                    raise KeyboardInterrupt
                step(task)
                company = peer.exchange()
            return company

    assert together(loop, tasks) == [None, False]
    assert "each step is undone" in caplog.text and "last 30 steps were undone" in caplog.text
    assert json.loads((run.out("b") / "result.json").read_text())["state"] == "stranded"


def test_it_takes_the_folders_lock_and_respects_a_leave(sites):
    run = sites(NAMES[:2])
    daemon = run.spawn("a")
    wait_for((run.out("a") / "status.json").exists)
    with pytest.raises(phalanx.PhalanxError, match="already running"):
        phalanx.join(run.path, "a", built(0).model, out=run.out("a"))
    daemon.kill()
    lock.withdraw(run.out("a"))
    with pytest.raises(phalanx.PhalanxError, match="has left the run"):
        phalanx.join(run.path, "a", built(0).model, out=run.out("a"))
