"""DP-SGD and its ledger."""

import pytest

from phalanx import PhalanxError, tasks
from phalanx.learning import algorithms
from phalanx.run.config import Privacy, Run, Training
from phalanx.store.ledger import BLOCK, Ledger
from tests.support import TASKS, cluster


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
