"""What stays at a site, what is unfrozen later, and where all sites start."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from phalanx import PhalanxError, Task, load_state, tasks
from phalanx.commands import check
from phalanx.learning import algorithms, parts
from phalanx.learning.flat import snapshot
from phalanx.run.config import Run, Training
from phalanx_cluster.simulator.runner import simulate
from tests import habits
from tests.support import cluster


class Personal(nn.Module):
    def __init__(self, inputs, classes):
        super().__init__()
        self.register_buffer("centre", inputs.mean(0))
        self.body, self.head = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, classes)

    def forward(self, inputs):
        return self.head(self.body(inputs - self.centre))


def personal(node, local=("head", "cen*"), adam=False):
    """Each site has its own offset, and its own names for the classes."""
    inputs, labels = habits.points(node.index)
    data = TensorDataset(inputs + 10 * node.index, labels + node.index)
    optimizer = (lambda parameters: torch.optim.Adam(parameters, 0.03)) if adam else None
    return Task(Personal(data.tensors[0], 2 + node.index), data, data, local=local, optimizer=optimizer)


def run_of(function, **options):
    return Run.model_validate({"task": {"name": f"{__file__}:{function}", "options": options}, "network": {"nodes": 3}})


def test_local_parts_stay_at_their_site_through_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    text = f'rounds = 200\ntask.name = "{__file__}:personal"\nnetwork.nodes = 3\ncheckpoint.every = 10\n'
    summary = cluster(tmp_path, text + '[[faults]]\nkind = "restart"\nnode = "node-1"\nround = 150\nrounds = 2\n')
    assert summary["accuracy"]["min"] > 0.95
    paths = [tmp_path / "out" / f"node-{index}" / "model.safetensors" for index in (0, 1)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert load_file(paths[0]).keys() == {
        "body.0.weight",
        "body.0.bias",
    }
    first, second = map(load_state, paths)
    assert (len(first["head.bias"]), len(second["head.bias"])) == (2, 3)
    assert second["centre"].equal((habits.points(1)[0] + 10).mean(0))


@pytest.mark.parametrize("adam", [False, True])
def test_local_parts_are_not_sent_and_are_in_a_checkpoint(adam):
    first, second = (check.learner(run_of("personal", adam=adam), "node-1") for _ in range(2))
    assert len(first.model) == 6 * 8 + 8
    first.step()
    tensors, values = first.state()
    second.restore({key: snapshot(each) for key, each in tensors.items()}, json.loads(json.dumps(values)))
    assert first.step() and second.step()
    assert first.task.model.head.weight.equal(second.task.model.head.weight)


def test_a_step_that_is_not_finite_leaves_the_local_parts_as_they_were():
    task = replace(tasks.build(run_of("personal"), "node-0"), loss=lambda outputs, _: outputs.sum() * torch.nan)
    before = task.model.head.weight.clone()
    assert not algorithms.create(task, Training(), [0]).step()
    assert task.model.head.weight.cpu().equal(before)


@pytest.mark.parametrize(
    ("local", "words"),
    [
        (["centre"], r"'head.weight \[3, 8\]' in place of 'head.weight \[2, 8\]'; name .* in `local`"),
        (["head"], "initial model differs in centre.* `local`"),
        (["haed.bias"], "names 'haed.bias', which the model lacks; is it 'head.bias'"),
        ("head", r"write local=\['head'\]"),
        (["*"], "nothing to exchange"),
    ],
)
@pytest.mark.parametrize("command", [lambda run: list(check.tasks_agree(run)), simulate], ids=["check", "simulate"])
def test_a_difference_between_sites_is_named(command, local, words):
    with pytest.raises(PhalanxError, match=words):
        command(run_of("personal", local=local))


def drawn_first(node, own_seed):
    if own_seed:
        torch.manual_seed(node.index)
    transform, inputs = nn.Flatten(), torch.randn(50 + node.index, 6)
    return Task(nn.Sequential(transform, habits.Spectral(), habits.mlp()), TensorDataset(inputs, inputs.argmax(1) % 2))


@pytest.mark.parametrize("own_seed", [False, True])
def test_sites_that_draw_their_data_first_start_from_one_model(own_seed):
    first, second = (check.learner(run_of("drawn_first", own_seed=own_seed), f"node-{index}") for index in (0, 1))
    assert first.model.equal(second.model)


def made_first(node):
    return habits.task(habits.mlp(), node.index)


def test_a_model_that_is_made_first_is_the_one_that_the_seed_gives():
    torch.manual_seed(0)
    assert habits.mlp()[0].weight.equal(tasks.build(run_of("made_first"), "node-1").model[0].weight)


def test_nothing_that_arrives_moves_a_layer_that_is_still_frozen():
    learner = algorithms.create(habits.unfrozen_later(0), Training(), [0])
    before = learner.task.model[0].weight.clone()
    learner.model.add_(1.0)
    learner.step(0)
    assert learner.task.model[0].weight.equal(before)
    assert learner.flat.split(learner.half)[0].equal(before)


def test_a_large_frozen_part_is_sent_only_if_declared(monkeypatch):
    monkeypatch.setattr(parts, "SPARE_VALUES", 10)
    undeclared = algorithms.create(habits.unfrozen_later(0), Training(), [0])
    declared = algorithms.create(replace(habits.unfrozen_later(0), unfreezes=["0"]), Training(), [0])
    assert (len(undeclared.model), len(declared.model)) == (6, 20)
    assert declared.step(5)
    with pytest.raises(PhalanxError, match=r"0\.weight was frozen at the start .* `unfreezes`"):
        undeclared.step(5)
