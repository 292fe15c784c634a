import math

import pytest
import torch
from torch import nn

from phalanx import Task
from phalanx.learning import algorithms, moments
from phalanx.run.config import Training
from phalanx.run.limits import MAX_MOMENT_BYTES
from tests.user_tasks import points


def summary(*values):
    return torch.tensor(values).bfloat16().view(torch.uint8).numpy().tobytes()


def learner(optimizer, model=None):
    return algorithms.create(Task(model or nn.Linear(8, 2), points(0, 64), optimizer=optimizer), Training(), [0])


@pytest.mark.parametrize("lie", [math.nan, math.inf, 3e38, -1.0, 0.0])
def test_a_liar_moves_the_shared_moment_by_a_small_factor(lie):
    honest = [summary(1.0, 1e-6)] * 5
    ratio = moments.pool([*honest, summary(lie, lie)], liars=1) / moments.pool(honest, liars=1)
    assert ratio.min() > 0.65 and ratio.max() < 3


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad"])
def test_a_site_with_a_smaller_moment_than_the_others_takes_shorter_steps(kind):
    site = learner(getattr(torch.optim, kind))
    site.step()
    own = site.moment.summarise(site.optimizer)
    louder = summary(*(9 * torch.frombuffer(bytearray(own), dtype=torch.bfloat16)).tolist())
    assert len(own) == site.moment.size
    site.moment.agree(site.optimizer, [own, louder], liars=0, steps=30)
    assert site.flat.split(site.moment.factors)[1].tolist() == pytest.approx([0.5, 0.5], rel=0.02)


def test_sgd_has_no_moment_to_send():
    site = learner(lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9))
    site.step()
    assert site.moment.summarise(site.optimizer) is None


def test_a_summary_of_a_wide_model_still_fits_in_a_frame():
    site = learner(torch.optim.Adam, nn.Sequential(nn.Linear(8, 100_000), nn.Linear(100_000, 2)))
    site.step()
    own = site.moment.summarise(site.optimizer)
    site.moment.agree(site.optimizer, [own, own], liars=0, steps=1)
    assert 0 < len(own) <= MAX_MOMENT_BYTES and site.step()
