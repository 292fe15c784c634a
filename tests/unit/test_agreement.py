"""Which models of other sites a site will end with."""

from concurrent.futures import Executor

import pytest
import torch

from phalanx.protocol.work import Step
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store.candidates import VECTOR, Candidates, Frozen
from phalanx.store.model_file import serialise
from phalanx.training.trainer import Trainer, make_learner
from tests import ending_tasks


@pytest.fixture(scope="module")
def site():
    run = Run.model_validate({"task": {"name": f"{ending_tasks.__file__}:unequal"}, "network": {"nodes": 3}})
    trainer = Trainer(run, topology.build(run), "node-0", make_learner(run, "node-0"), print, Executor())
    for round in range(20):
        trainer.learner.model.copy_(trainer.step(Step(round, True, 20))["node-0"])
    return trainer, Candidates(trainer, {}, Frozen(trainer))


def offered(site, index, change):
    """Whether it takes its own model with one value moved by `change` times the distance that it has come."""
    trainer, candidates = site
    vector, size = trainer.learner.model.clone(), trainer.learner.flat.size
    vector[index] += change * vector[:size].dist(trainer.initial[:size].to(vector))
    digest = candidates._digest(candidates._own._replace(vector=vector))
    return candidates.inspect(digest, serialise({VECTOR: vector}, {}))


def test_it_takes_only_a_close_model(site):
    assert offered(site, 0, 0.015)
    assert not any(offered(site, 0, change) for change in (0.03, torch.nan, torch.inf))
    assert not offered(site, -1, -2.0), "a variance became negative"


def test_it_takes_nothing_that_is_malformed_or_not_what_was_voted_for(site):
    trainer, candidates = site
    vector = trainer.learner.model
    states = [
        {},
        {VECTOR: vector[1:]},
        {VECTOR: vector.double()},
        {VECTOR: vector, "x": vector},
        {VECTOR: vector + 1e-6},
    ]
    for data in b"", b"\xff" * 64, *(serialise(state, {}) for state in states):
        assert not candidates.inspect(candidates.holding.model, data)
