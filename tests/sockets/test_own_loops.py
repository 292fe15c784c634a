"""Loops that treat their parameters in ways of their own still end with one model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import phalanx
from tests.habits import mlp, points

NAMES = ["a", "b"]


def together(loop, make=mlp):
    models = []
    for _ in NAMES:
        torch.manual_seed(0)
        models.append(make())
    with ThreadPoolExecutor(len(NAMES)) as pool:
        return models, list(pool.map(loop, NAMES, models, timeout=90))


def descend(model, name):
    inputs, labels = points(ord(name))
    model.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()


def clamp(model, step):
    for parameter in model.parameters():
        parameter.data = parameter.data.clamp(-0.8, 0.8)


def replace_parameters(model, step):
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)


def unfreeze(model, step):
    model[0].requires_grad_(step >= 5)


@pytest.mark.parametrize("habit", [clamp, replace_parameters, unfreeze, "autocast"])
def test_the_sites_end_with_one_trained_model(habit, sites):
    run = sites(NAMES)

    def make():
        return mlp(nn.Linear(6, 8).requires_grad_(habit is not unfreeze))

    def loop(name, model):
        start = model[0].weight.clone()
        casting = torch.autocast("cpu", torch.bfloat16) if habit == "autocast" else nullcontext()
        with casting, phalanx.join(run.path, name, model) as peer:
            for step in range(40):
                descend(model, name)
                if callable(habit):
                    habit(model, step)
                assert peer.exchange()
        return model[0].weight.dist(start)

    (first, second), moved = together(loop, make)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-3, rtol=0)
    inputs, labels = points(0)
    assert min(moved) > 0.5 and (first(inputs).argmax(1) == labels).float().mean() > 0.95


def test_a_local_head_stays_at_its_site(sites):
    run, widths = sites(NAMES), iter([2, 3])

    def loop(name, model):
        with phalanx.join(run.path, name, model, local=["2"]) as peer:
            for _ in range(20):
                descend(model, name)
                peer.exchange()

    (first, second), _ = together(loop, lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, next(widths))))
    torch.testing.assert_close(first[0].weight, second[0].weight, atol=1e-3, rtol=0)


def test_a_site_that_differs_is_told_in_which_tensor(sites):
    run = sites(NAMES)

    def loop(name, model):
        model[2].bias.data += ord(name)
        refusal = pytest.raises(phalanx.PhalanxError, match=r"initial model differs in 2\.bias")
        with refusal, phalanx.join(run.path, name, model):
            pass

    together(loop)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_short_loop_spreads_its_steps_over_the_longest(sites, breaks):
    run = sites(NAMES)

    def loop(name, model):
        steps, rounds, sample = {"a": 40, "b": 10}[name], [], TensorDataset(*points(ord(name)))
        step = (lambda *_: 1 / 0) if breaks else lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
        with phalanx.join(run.path, name, model, step=step, sample=sample, steps=steps) as peer:
            for _ in range(steps):
                descend(model, name)
                peer.exchange()
                rounds.append(peer.round)
        return rounds

    (first, second), (long, short) = together(loop)
    assert long == list(range(1, 41))
    assert short == (list(range(2, 12)) if breaks else list(range(4, 41, 4)))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-3, rtol=0)
