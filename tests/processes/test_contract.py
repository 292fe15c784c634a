"""What the daemon, `join` and the simulator must all do alike."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import phalanx
from tests.support import TASKS, cluster, fault
from tests.user_tasks import corners

NAMES = ["node-0", "node-1", "node-2"]
"""Each alone holds one class."""
LR = 0.1
RUN = f'task.name = "{TASKS}:corners"\ntraining = {{ lr = {LR}, momentum = 0.0, batch_size = 100 }}\n'


class Outcome(NamedTuple):
    models: dict
    events: set
    """Who saw what of whom."""


def built(index):
    torch.manual_seed(0)
    return corners(phalanx.NodeInfo(NAMES[index], index, len(NAMES)))


def descend(task, optimizer):
    optimizer.zero_grad()
    task.loss(task.model(task.train.tensors[0]), task.train.tensors[1]).backward()
    optimizer.step()


def launched(command, folder, text, rounds, dies, returns):
    duration = {"rounds": returns - dies} if returns else {}
    faults = fault("kill", dies, node=NAMES[2], **duration) if dies else ""
    summary = cluster(folder, f"rounds = {rounds}\nnetwork.nodes = 3\n{text}{faults}", command=command)
    models = {path.parent.name: load_file(path) for path in folder.glob("out/*/model.safetensors")}
    return Outcome(models, {(each["node"], each["kind"], each["peer"]) for each in summary["events"]})


def joined(run, rounds, dies, returns):
    due, back = threading.Event(), threading.Event()

    def loop(name, task, dies=None):
        optimizer, options = torch.optim.SGD(task.model.parameters(), LR), {"loss": task.loss, "sample": task.train}
        with (
            contextlib.suppress(KeyboardInterrupt),
            phalanx.join(run.path, name, task.model, out=run.out(name), **options) as peer,
        ):
            while peer.round < rounds:
                if peer.round == dies:
                    raise KeyboardInterrupt
                if name == NAMES[2] and due.is_set():
                    back.set()
                elif peer.round == returns:
                    due.set()
                    assert back.wait(60)
                descend(task, optimizer)
                peer.exchange()
        if dies and returns:
            assert due.wait(60)
            loop(name, built(2))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(loop, NAMES, [built(index) for index in range(3)], [None, None, dies], timeout=90))
    models = {path.parent.name: load_file(path) for path in run.folder.glob("runs/run/*/model.safetensors")}
    lines = [
        json.loads(line)
        for path in run.folder.glob("runs/run/*/events.jsonl")
        for line in path.read_text().splitlines()
    ]
    return Outcome(models, {(each["node"], each["kind"], each["peer"]) for each in lines})


@pytest.fixture(params=["cluster", "join", "simulate"])
def play(request, tmp_path, sites):
    def play(rounds, text="", dies=None, returns=None):
        if request.param == "join":
            return joined(sites(NAMES, text + RUN), rounds, dies, returns)
        return launched(request.param, tmp_path, text + RUN, rounds, dies, returns)

    return play


def assert_one_model_with_every_class(models):
    first, *others = models.values()
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-4, rtol=0)
    task = built(0)
    task.model.load_state_dict(first)
    inputs, labels = task.test.tensors
    assert min((task.model(inputs[labels == label]).argmax(1) == label).float().mean() for label in range(3)) > 0.9


def test_plain_averaging_is_gradient_descent_on_the_pooled_rows(play):
    outcome, task = play(30, 'aggregation.rule = "mean"\nnetwork.codec = "float32"\n'), built(0)
    rows = [torch.cat(same) for same in zip(*(built(index).train.tensors for index in range(3)), strict=True)]
    pooled = phalanx.Task(task.model, torch.utils.data.TensorDataset(*rows))
    for _ in range(30):
        descend(pooled, torch.optim.SGD(task.model.parameters(), LR))
    assert not outcome.events and sorted(outcome.models) == NAMES
    for model in outcome.models.values():
        torch.testing.assert_close(model, dict(task.model.state_dict()), atol=1e-5, rtol=0)


def test_a_dead_site_is_reported_and_an_agent_keeps_its_class(play):
    outcome = play(400, dies=8)
    assert sorted(outcome.models) == NAMES[:2]
    assert {(name, kind, NAMES[2]) for name in NAMES[:2] for kind in ("suspected", "lost")} <= outcome.events
    assert [peer for _, kind, peer in outcome.events if kind == "agent-started"] == [NAMES[2]]
    assert_one_model_with_every_class(outcome.models)


def test_a_site_that_returns_adopts_the_others_model_and_all_end_with_one(play):
    outcome = play(1000, 'fill_in.method = "drop"\n', dies=8, returns=60)
    assert sorted(outcome.models) == NAMES
    assert {(NAMES[2], "adopted", None), (NAMES[0], "returned", NAMES[2])} <= outcome.events
    assert_one_model_with_every_class(outcome.models)
