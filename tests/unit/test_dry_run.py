"""`check` finds in seconds what would otherwise end a run, or let it pass untrained."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from phalanx import PhalanxError
from phalanx.commands.dry_run import rehearse
from phalanx.learning import algorithms
from phalanx.run.config import Run, Training
from tests.habits import loader, mlp, points, task


def lines(task):
    run = Run()
    return list(rehearse(run, algorithms.create(task, run.training, [0]), "here"))


class Unloadable(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        raise ValueError("wrong version")


FAULTS = {
    "one output.*binary_cross_entropy": lambda: task(nn.Linear(6, 1), 0, lambda x, y: TensorDataset(x, 0 * y)),
    "gradient is exactly zero": lambda: task(mlp(), 0, loss=lambda outputs, _: outputs.round().sum()),
    "no step changes the model": lambda: task(mlp(), 0, optimizer=lambda _: torch.optim.SGD(mlp().parameters())),
    r"last batch \(size 1\).*drop_last=True": lambda: replace(
        task(nn.Sequential(mlp(), nn.BatchNorm1d(2)), 0), train=DataLoader(TensorDataset(*points(0, 641)), 16)
    ),
    r"a later round failed at test_dry_run.py:\d+ \(IndexError": lambda: task(
        mlp(), 0, schedule=lambda round: [1.0, 0.5][round // 100]
    ),
    "evaluation failed.*KeyError.*metrics": lambda: task(mlp(), 0, metrics={"bad": lambda *_: {}["missing"]}),
    "saving and loading failed.*wrong version": lambda: task(Unloadable(6, 2), 0),
    "cannot tell which of a, b the model takes.*step": lambda: task(
        mlp(), 0, loader(lambda x, y: {"a": x, "b": x, "label": y})
    ),
    "no labels.*set `loss`": lambda: task(mlp(), 0, lambda x, _: TensorDataset(x)),
    "must return a loss": lambda: task(mlp(), 0, step=lambda model, batch: {"loss": model(batch[0]).sum()}),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_refused_in_one_line(words):
    with pytest.raises(PhalanxError, match=f"^here: .*{words}.*\\Z"):
        lines(FAULTS[words]())


def test_a_parameter_that_hides_in_a_loss_function_is_pointed_out():
    scale = nn.Parameter(torch.ones(2, device=algorithms.device(Training())))
    hidden = task(mlp(), 0, loss=lambda outputs, labels: F.cross_entropy(scale * outputs, labels))
    assert "a parameter of shape (2,) that nothing trains" in lines(hidden)[1]
    held = replace(hidden, optimizer=lambda parameters: torch.optim.SGD([*parameters, scale], 0.1))
    assert lines(held)[1:] == [] and not scale.equal(torch.ones(2))


def test_state_that_cannot_be_saved_is_pointed_out():
    class Odd(nn.Linear):
        def get_extra_state(self):
            return threading.Lock()

    assert "_extra_state cannot be saved" in lines(task(Odd(6, 2), 0))[1]


def test_a_teacher_inside_a_loss_is_neither_trained_nor_sent():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(2, 2).eval()

        def forward(self, outputs, labels):
            return F.cross_entropy(self.teacher(outputs), labels)

    assert lines(task(nn.Linear(6, 2), 0, loss=Distil()))[0].startswith("here: 14 values")
