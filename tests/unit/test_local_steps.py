"""Rounds whose length the protocol chooses."""

import pytest
import torch
from torch import nn

from phalanx import Task
from phalanx.learning import algorithms
from phalanx.run.config import Privacy, Training
from phalanx.store.ledger import Ledger
from tests.user_tasks import points


def learner(algorithm="dsgd", privacy=None, **parts):
    torch.manual_seed(0)
    return algorithms.create(
        Task(nn.Linear(8, 2), points(0, 500), **parts), Training(algorithm=algorithm), [0], privacy
    )


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam])
def test_a_schedule_by_step_gives_one_model_however_the_steps_are_grouped(optimizer):
    models = []
    for rounds in [1] * 12, [1, 7, 4]:
        site = learner(optimizer=optimizer, schedule=lambda step: 1 / (1 + step))
        for round, steps in enumerate(rounds):
            site.pace(steps)
            site.step(round, position=sum(rounds[:round]))
            site.model.copy_(site.half)
        models.append(site.model)
    torch.testing.assert_close(*models)


@pytest.mark.parametrize("algorithm", algorithms.ALGORITHMS)
def test_a_stretch_multiplies_the_change_and_the_rules_measure_of_it(algorithm):
    plain, stretched = learner(algorithm), learner(algorithm)
    for site, stretch in (plain, 1.0), (stretched, 2.5):
        site.pace(4, stretch)
        site.step()
    torch.testing.assert_close(stretched.h - stretched.x, 2.5 * (plain.h - plain.x))
    torch.testing.assert_close(stretched.h - stretched.before, 2.5 * (plain.h - plain.before))


def test_the_ledger_counts_the_steps_of_each_round():
    site = learner(privacy=Privacy(epsilon=3.0).over(3, steps=40))
    ledger = Ledger(site, None)
    for steps in 1, 30, 9:
        assert ledger.spend(steps) and site.step()
    assert site.position == 40 and not ledger.spend(10) and 2.97 <= ledger.close() <= 3
