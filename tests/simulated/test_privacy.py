"""DP-SGD and its ledger."""

import json

import audit
import pytest
import torch
from pydantic import ValidationError
from torch.utils.data import TensorDataset

from phalanx import PhalanxError, Task, tasks
from phalanx.learning import algorithms
from phalanx.run.config import Privacy, Run, Training
from phalanx.store.ledger import BLOCK, Ledger
from tests import private_tasks
from tests.private_tasks import points, private, task
from tests.support import TASKS, cluster, fault, simulated


def learner_of(function, privacy=None, **options):
    run = Run.model_validate({"task": {"name": f"{TASKS}:{function}", "options": options}})
    return algorithms.create(tasks.build(run, "node-0"), Training(), [0], privacy)


def test_dp_noise_does_not_come_from_the_seed_that_everyone_knows():
    first, second = (learner_of("blobs", Privacy(noise_multiplier=100)) for _ in range(2))
    first.step()
    second.step()
    # Step = lr · (1 − momentum) · noise / batch, and the clipped gradients are negligible beside it.
    assert float((first.half - second.half).std()) == pytest.approx(0.1 * 0.1 * 100 / 32 * 2**0.5, rel=0.4)


def test_epsilon_adds_up_across_restarts_and_a_crash_cannot_hide_steps(tmp_path):
    def spend(steps, path, crash=False):
        ledger = Ledger(learner_of("blobs", Privacy()), path)
        for _ in range(steps):
            ledger.spend()
        return None if crash else ledger.close()

    spend(100, tmp_path / "clean")
    assert spend(100, tmp_path / "clean") == pytest.approx(spend(200, None))
    spend(100, tmp_path / "crashed", crash=True)
    assert spend(200, None) <= spend(100, tmp_path / "crashed") <= spend(201 + BLOCK, None)
    (tmp_path / "clean").write_text("{")
    with pytest.raises(PhalanxError, match="damaged"):
        spend(1, tmp_path / "clean")


def test_private_nodes_learn_and_report_epsilon(tmp_path):
    summary = cluster(tmp_path, f'rounds = 100\ntraining.lr = 0.5\ntask.name = "{TASKS}:blobs"\n[privacy]\n')
    assert summary["accuracy"]["min"] > 0.85
    assert 5 < summary["nodes"]["node-0"]["epsilon"] < 15


def spend(path, rounds, budget=3.0, stop=None, crash=False, **training):
    """One process of a site. Gives the rounds in which its model moved, and its ε."""
    learner = private(task(train=points(rows=500)), rounds, {"epsilon": budget}, **training)
    ledger, moved = Ledger(learner, path), 0
    for round in range(stop or rounds):
        ledger.spend()
        learner.step(round)
        moved += not learner.h.equal(learner.x)
    return moved, None if crash else ledger.close()


def test_a_budget_is_spent_over_the_whole_run_however_many_local_steps_a_round_has(tmp_path):
    moved, epsilon = spend(tmp_path / "ledger", 25, local_steps=4)
    assert moved == 25 and 2.97 <= epsilon <= 3
    assert json.loads((tmp_path / "ledger").read_text())["spent"][0][2] == 100


def test_a_restart_gets_only_the_steps_that_are_left(tmp_path):
    assert spend(tmp_path / "ledger", 100, stop=60)[0] == 60
    moved, epsilon = spend(tmp_path / "ledger", 100)
    assert 40 <= moved <= 42 and 2.97 <= epsilon <= 3


def test_crashes_and_longer_runs_never_overspend(tmp_path):
    path = tmp_path / "ledger"
    assert spend(path, 100, stop=50, crash=True)[0] == 50
    moved, epsilon = spend(path, 200)
    assert 80 < moved < 110 and epsilon <= 3
    assert spend(path, 200) == (0, epsilon)
    moved, epsilon = spend(path, 200, budget=4.0)
    assert 0 < moved < 200 and 3.9 < epsilon <= 4


def test_a_ledger_of_the_first_release_counts_against_a_budget(tmp_path):
    (tmp_path / "ledger").write_text('{"format": 1, "spent": [[1.0, 0.125, 100], [1.0, 0.125, 50]]}')
    moved, epsilon = spend(tmp_path / "ledger", 100)
    assert f"already spent ε = {epsilon:.3g}" in Ledger(private(task()), tmp_path / "ledger").statement()[-1]
    assert moved == 0 and 10 < epsilon < 12


@pytest.mark.parametrize("spent", ["[[1.0, 0.1, -5]]", '[["1", 0.1]]', "[[0, 0.1, 5]]", "[[1.0, 7, 5]]", "3"])
def test_a_ledger_that_makes_no_sense_stops_the_site(tmp_path, spent):
    (tmp_path / "ledger").write_text(f'{{"format": 1, "spent": {spent}}}')
    with pytest.raises(PhalanxError, match="damaged"):
        spend(tmp_path / "ledger", 100)


def test_stated_values_keep_their_meaning():
    data = points(rows=6400)
    learner = private(task(train=data), 100, {"noise_multiplier": 0.8, "max_grad_norm": 0.1})
    learner.step()
    assert (learner.plan.noise_multiplier, learner.plan.rate, learner.mechanism.norm) == (0.8, 32 / 6400, 0.1)
    assert private(task(train=data), 100, {"epsilon": 3}, batch_size=32).plan.rate == 32 / 6400
    assert private(task(train=data), 100, {"epsilon": 3}).plan.rate > 320 / 6400
    with pytest.raises(ValidationError, match="not both"):
        Privacy(epsilon=3, noise_multiplier=1)


def test_the_clipping_norm_survives_a_restart():
    first, second = (private(task(train=points(rows=6400)), 100, {"epsilon": 3}) for _ in range(2))
    first.step()
    second.restore(*first.state())
    assert second.mechanism.norm == first.mechanism.norm != 1


def large(node):
    """Rows whose gradients are some thirty times as long as a clipping norm of 1."""
    inputs = torch.randn(6000, 8, generator=torch.Generator().manual_seed(node.index))
    data = TensorDataset(inputs, 10 * inputs.sum(dim=1, keepdim=True))
    return Task(torch.nn.Linear(8, 1), data, data, torch.nn.functional.mse_loss)


def test_the_clipping_norm_that_is_found_beats_a_norm_of_one():
    def loss(**privacy):
        text = f'rounds = 100\nnetwork.nodes = 2\ntask.name = "{__file__}:large"'
        return simulated(text, privacy={"epsilon": 3, **privacy})["nodes"]["node-0"]["loss"]

    assert loss() < loss(max_grad_norm=1) / 100


def test_small_sites_on_a_small_budget_do_not_drown_in_their_own_noise():
    text = 'network.nodes = 5\nprivacy.epsilon = 1\ntask = { name = "digits", model = "mlp", partition = "sorted" }'
    assert simulated(text)["accuracy"]["mean"] > 0.5


def test_lora_with_adamw_and_local_steps_learns_within_its_budget():
    text = f'rounds = 20\nnetwork.nodes = 2\nprivacy.epsilon = 3\ntask.name = "{private_tasks.__file__}:lora"'
    summary = simulated(text, training={"local_steps": 3})
    assert summary["accuracy"]["min"] > 0.9
    assert 2.97 <= summary["nodes"]["node-0"]["epsilon"] <= 3


def test_an_audit_of_the_frames_stays_below_epsilon():
    told, found = audit.audit(8.0)
    assert 1 < found < told <= 8


def test_the_same_audit_catches_the_noise_being_off():
    told, found = audit.audit(3.0, noise=0.0)
    assert found > 3 >= told


def test_fill_in_reads_clipped_and_noisy_steps():
    def accuracy(method):
        text = "rounds = 150\nnetwork.nodes = 5\nprivacy.epsilon = 3\n" + fault("kill", 8, node="node-1")
        summary = simulated(text, task={"name": f"{__file__}:corner"}, fill_in={"method": method})
        return summary["accuracy"]["mean"]

    assert accuracy("prototype") > 0.9 > 0.85 > accuracy("drop")


def corner(node):
    """Each site holds one class, in rows whose gradients are far longer than the first clipping norm."""

    def data(labels):
        inputs = torch.randn(len(labels), 30, generator=torch.Generator().manual_seed(node.index)) / 2
        return TensorDataset(inputs + (torch.arange(30) % 5 == labels[:, None]) + 0.5, labels)

    return Task(torch.nn.Linear(30, 5), data(torch.full((3000,), node.index)), data(torch.arange(300) % 5))
