"""Each habit trains as it does in plain PyTorch, and comes through a death, a restart and a save."""

import json

import pytest
import torch
from safetensors.torch import load_file

import phalanx
from phalanx import tasks
from phalanx.commands import check
from phalanx.learning import algorithms, copies
from phalanx.learning.evaluation import evaluate
from phalanx.learning.flat import snapshot
from phalanx.run.config import Run
from phalanx.store import model_file
from tests import habits, plain
from tests.support import simulated

ROUNDS = 80
each_habit = pytest.mark.parametrize("name", habits.HABITS)


def document(name):
    task = {"name": "tests.habits:build", "options": {"name": name}}
    return {"rounds": ROUNDS, "task": task, "network": {"nodes": 3}}


def learner_of(name):
    return check.learner(Run.model_validate(document(name)), "node-0")


def advance(learner, rounds):
    for round in rounds:
        torch.manual_seed(round)
        assert learner.step(round)
        learner.model.copy_(learner.half)


@each_habit
def test_it_passes_check_and_ends_like_pooled_training(name):
    run = Run.model_validate(document(name))
    assert [line for line in check.tasks_agree(run) if "the test data works" not in line] == []
    sites = [tasks.build(run, site) for site in run.members]
    plain.pooled(sites, habits.HABITS[name][1], ROUNDS, run.training)
    control = evaluate(algorithms.create(sites[0], run.training, [0]))
    assert control.loss < 0.8 * evaluate(learner_of(name)).loss

    for node in simulated(**document(name))["nodes"].values():
        assert node["disagreement"] < 1e-3
        assert node["loss"] <= 1.1 * control.loss or node["accuracy"] >= control.accuracy - 0.02
        assert node["metrics"] == ({"right": pytest.approx(node["accuracy"])} if sites[0].metrics else {})


@each_habit
def test_the_others_finish_when_a_peer_dies(name):
    faults = [{"kind": "kill", "node": "node-2", "round": 8}]
    summary = simulated(**document(name) | {"rounds": 50}, faults=faults, fill_in={"method": "random"})
    assert {event["kind"] for event in summary["events"]} & {"agent-started", "no-agent"}
    assert summary["nodes"]["node-1"]["loss"] < 0.95 * evaluate(learner_of(name)).loss


@each_habit
def test_a_restart_goes_on_exactly(name):
    first, second = learner_of(name), learner_of(name)
    advance(first, range(6))  # A whole pass, since a DataLoader starts again from its beginning.
    tensors, values = first.state()
    second.restore({key: snapshot(each) for key, each in tensors.items()}, json.loads(json.dumps(values)))
    for learner in first, second:
        advance(learner, range(6, 9))
    assert first.model.equal(second.model)


@each_habit
def test_the_saved_model_loads_into_a_fresh_one(name, tmp_path):
    trained, fresh = learner_of(name), tasks.build(Run.model_validate(document(name)), "node-0")
    advance(trained, range(8))
    model_file.write(path := tmp_path / "model.safetensors", trained, {})
    load = phalanx.load_state if name in ("keeps_things", "sparse_tensors") else load_file
    getattr(fresh.model, "_orig_mod", fresh.model).load_state_dict(load(path), strict=True)
    if isinstance(fresh.loss, torch.nn.Module):
        fresh.loss.load_state_dict(load_file(tmp_path / "loss.safetensors"))
    assert evaluate(algorithms.create(fresh, trained.training, [0])).loss == evaluate(trained).loss
    assert getattr(fresh.model, "calls", 8) == 8


@each_habit
def test_an_agents_copy_trains_and_leaves_its_host_alone(name):
    host, control = learner_of(name), learner_of(name)
    for learner in host, control:
        advance(learner, range(6))
    agent = algorithms.in_place(copies.of_task(host), host.training, [1])
    assert agent.layout() == host.layout()
    start = agent.x.clone()
    advance(agent, range(6, 9))
    assert not agent.x.equal(start)
    for learner in host, control:
        advance(learner, range(6, 9))
    assert host.model.equal(control.model)
