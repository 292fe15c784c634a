"""The noise, the sample, and the accountant that counts them."""

import math
import secrets

import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy import stats
from torch import nn

from phalanx.learning.privacy import accounting, randomness
from phalanx.learning.privacy.accounting import Spending
from phalanx.learning.privacy.mechanism import Mechanism
from phalanx.run.config import Privacy
from phalanx.tasks import seeding
from tests.private_tasks import mlp, points, private, task


def test_every_byte_of_a_256_bit_key_and_nothing_else_decides_the_noise(monkeypatch):
    def noise(key):
        monkeypatch.setattr(secrets, "token_bytes", lambda count: key[:count])
        return tuple(randomness.normal(4).tolist())

    keys = [bytes(32), *(bytes(place) + b"\1" + bytes(31 - place) for place in range(32))]
    assert len(set(map(noise, keys))) == 33 and noise(keys[0]) == noise(keys[0])


def test_finding_a_seed_of_torchs_does_not_give_the_noise_or_the_sample(monkeypatch):
    monkeypatch.setattr(secrets, "randbits", lambda _: 1234)

    def step():
        seeding.seed(0)
        learner = private(task(train=points(rows=1000)))
        learner.step()
        return learner.half, learner.loss

    (first, first_loss), (second, second_loss) = step(), step()
    assert (first != second).double().mean() > 0.9 and first_loss != second_loss


def test_dropout_does_not_follow_the_seed_that_everyone_knows():
    def loss():
        seeding.seed(0)
        learner = private(task(mlp(nn.Dropout())), batch_size=64)
        seeding.seed(0)
        learner.step()
        return learner.loss

    assert loss() != loss()


def test_the_noise_is_normal_and_no_part_repeats_another():
    noise = torch.zeros(3 * randomness.BLOCK + 1)
    randomness.add_noise(noise, 3.0)
    assert stats.kstest(noise / 3, "norm").pvalue > 1e-6
    halves = noise[:-1].view(6, -1)
    for values in halves, halves.square():
        assert (values.corrcoef() - torch.eye(6)).abs().max() < 0.04


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.99])
def test_rows_are_drawn_independently_and_at_the_rate(rate):
    drawn = torch.zeros(4000, 50)
    for each in drawn:
        each[randomness.poisson_sample(50, rate)] = 1
    variance = rate * (1 - rate)
    assert (drawn.mean(0) - rate).abs().max() < 6 * math.sqrt(variance / 4000)
    assert float(drawn.sum(1).var()) == pytest.approx(50 * variance, rel=0.2)


def test_the_gradient_and_the_count_together_are_as_noisy_as_the_accountant_is_told():
    mechanism = Mechanism(Privacy(), Spending(2.0, 0.1, 100), 1000, 1, 1e-9)
    sums, counts = torch.zeros(20_000, 1), []
    for total in sums:
        mechanism.norm = 1.0
        mechanism.release(total, 100, 50)
        counts.append(math.log(mechanism.norm) / 0.2 * 100)
    # A row moves the sum by 1 and the count by a half.
    ratio = (100 * float(sums.std())) ** -2 + (2 * float(torch.tensor(counts).std())) ** -2
    assert ratio**-0.5 == pytest.approx(2.0, rel=0.025)


@pytest.mark.parametrize(("noise", "expected"), [(0.6, 2.21), (1.0, 0.27), (2.0, 0.09)])
def test_epsilon_is_the_prv_accountants(noise, expected):
    assert accounting.epsilon((Spending(noise, 32 / 12000, 300),), 1e-5) == pytest.approx(expected, abs=0.006)


def test_with_every_row_in_every_step_epsilon_is_the_gaussian_mechanisms():
    epsilon, shift = accounting.epsilon((Spending(20.0, 1.0, 100),), 1e-5), 10 / 20
    delta = stats.norm.cdf(shift / 2 - epsilon / shift) - math.exp(epsilon) * stats.norm.cdf(
        -shift / 2 - epsilon / shift
    )
    assert 0.85e-5 < delta <= 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("budget", "rate", "steps"), [(0.05, 0.01, 100), (3, 1.0, 1), (1, 0.001, 3000), (50, 0.3, 50)])
def test_the_noise_that_is_found_spends_the_budget_and_no_more(budget, rate, steps):
    accountant = PRVAccountant()
    accountant.history = [(accounting.noise_for(budget, 1e-5, rate, steps), rate, steps)]
    assert 0.98 * budget < accountant.get_epsilon(1e-5) <= budget


def test_next_to_no_noise_gives_a_huge_epsilon_and_no_crash():
    assert 1e4 < accounting.epsilon((Spending(0.01, 0.5, 1000),), 1e-5) < math.inf
