"""Models and data of the kinds that users bring."""

import json

import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from phalanx import Task, tasks
from phalanx.aggregation import buffers
from phalanx.learning import algorithms
from phalanx.learning.evaluation import evaluate
from phalanx.run.config import Run, Training
from phalanx_cluster.simulator import cohort
from tests.support import TASKS, cluster, simulated
from tests.user_tasks import Tied


def learner_of(function, privacy=None, **options):
    run = Run.model_validate({"task": {"name": f"{TASKS}:{function}", "options": options}})
    return algorithms.create(tasks.build(run, "node-0"), Training(), [0], privacy)


@pytest.mark.parametrize(
    "options",
    [
        {"form": "dict"},
        {"form": "loader"},
        {"form": "stream"},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"dtype": "float64"},
        {"adam": True},
        {"adam": True, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_each_kind_of_task_learns_the_other_sites_classes(options):
    task = {"name": f"{TASKS}:corners", "options": options}
    summary = simulated(rounds=60, network={"nodes": 3}, task=task, training={"local_steps": 2, "compare_alone": True})
    node = summary["nodes"]["node-0"]
    assert min(node["recall"].values()) > 0.85 > 0.5 > node["alone"]["accuracy"]
    assert node["metrics"]["errors"] == round(300 * (1 - node["accuracy"]))


def test_tied_weights_travel_once_frozen_ones_not_at_all_and_integer_buffers_stay_local(tmp_path):
    assert len(learner_of("tokens").model) == 5 * 8 + 3 + 1
    summary = cluster(tmp_path, f'rounds = 40\ntask.name = "{TASKS}:tokens"\nattack.kind = "huge"\n')
    model = Tied()
    model.load_state_dict(load_file(tmp_path / "out" / "node-0" / "model.safetensors"), strict=True)
    assert model.output.weight is model.embedding.weight
    assert (model.calls.item(), model.constant.item()) == (40, 2.0)
    assert summary["accuracy"]["min"] >= 0.8


@pytest.mark.parametrize("liars", [0, 1])
@pytest.mark.parametrize("lie", [-1e30, 1e30, float("nan")])
def test_a_hostile_variance_leaves_a_valid_one(lie, liars):
    own = torch.tensor([1.0, 1e-6])
    mixed = buffers.mix(own, [own * 1.2, torch.full((2,), lie)], [1 / 3, 1 / 3], liars)
    assert ((own * 0.5 < mixed) & (mixed < own * (1.2 if liars else 1.5))).all()


def test_an_optimisers_state_survives_a_restart():
    first, second = learner_of("corners", adam=True), learner_of("corners", adam=True)
    for round in range(5):
        first.step(round)
        first.model.copy_(first.half)
    tensors, values = first.state()
    second.restore({name: tensor.clone() for name, tensor in tensors.items()}, json.loads(json.dumps(values)))
    first.step(5)
    second.step(5)
    assert torch.equal(first.half, second.half)


def test_auroc_is_scikit_learns():
    learner = learner_of("blobs")
    inputs, labels = learner.task.test.tensors
    expected = roc_auc_score(labels, learner.task.model(inputs.to(learner.x)).softmax(1)[:, 1].numpy(force=True))
    assert evaluate(learner).auroc == pytest.approx(expected, abs=1e-4)


def test_batched_gradients_are_each_learners_own():
    def learners():
        for index in range(cohort.LEAST):
            torch.manual_seed(index)
            twice, tanh = nn.Linear(5, 5, bias=False), nn.Tanh()
            model = nn.Sequential(
                nn.Linear(3, 5), nn.Sequential(twice, tanh, twice, tanh), nn.Flatten(), nn.Linear(10, 4)
            )
            task = Task(model, TensorDataset(torch.randn(40, 2, 3), torch.randint(4, (40,))))
            yield algorithms.create(task, Training(), (0, index))

    together = list(learners())
    assert cohort.suits(together)
    cohort.prepare(together)
    for batched, alone in zip(together, learners(), strict=True):
        torch.testing.assert_close(list(batched.gradients()), alone.gradients())
        assert batched.loss == pytest.approx(alone.loss)
    together[0].task.model.register_forward_hook(lambda *_: None)
    assert not cohort.suits(together)
