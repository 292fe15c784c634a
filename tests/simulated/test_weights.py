"""Sites of very different sizes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn
from torch.utils.data import TensorDataset

import phalanx
from phalanx.commands import check
from phalanx.run import topology
from phalanx.run.config import Run
from tests.support import simulated

SIZES = 4000, 400, 40, 10


def noisy_rows(node, own_class=False):
    """Labels that no model can fit, so that a small site's are worth memorising. The third site may have a class."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(3, 30, generator=generator) * torch.tensor([[0.15], [0.15], [1.0]])

    def rows(count, classes):
        labels = torch.tensor(classes)[torch.randint(len(classes), (count,), generator=generator)]
        return TensorDataset(centres[labels] + torch.randn(count, 30, generator=generator), labels)

    sites = [rows(size, [2] if own_class and index == 2 else [0, 1]) for index, size in enumerate(SIZES)]
    return phalanx.Task(nn.Linear(30, 3), sites[node.index], rows(3000, [2] if own_class else [0, 1]))


def reached(own_class=False, local_steps=8, **sections):
    task = {"name": f"{__file__}:noisy_rows", "options": {"own_class": own_class}}
    summary = simulated(rounds=600 // local_steps, task=task, training={"local_steps": local_steps}, **sections)
    return summary["accuracy"]["min"], [each["peer"] for each in summary["events"] if each["kind"] == "distrusted"]


@pytest.fixture(scope="module")
def pooled():
    from sklearn.linear_model import LogisticRegression

    tasks = [noisy_rows(phalanx.NodeInfo("", index, 4)) for index in range(4)]
    inputs, labels = (torch.cat(each) for each in zip(*(task.train.tensors for task in tasks), strict=True))
    return LogisticRegression().fit(inputs, labels).score(*tasks[0].test.tensors)


@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
def test_weighed_by_rows_they_match_pooled_training_and_accuse_nobody(pooled, shape):
    accuracy, accused = reached(network={"topology": shape})
    assert accuracy > pooled - 0.01 and not accused


def test_equal_weights_remain_a_setting_and_overfit_the_small_sites(pooled):
    assert reached(aggregation={"weights": "equal"})[0] < pooled - 0.02


@pytest.mark.parametrize("attack", ["ipm", "ascent", "label-flip"])
def test_a_light_liar_costs_little(pooled, attack):
    assert reached(network={"nodes": 5}, attack={"kind": attack})[0] > pooled - 0.02


def test_a_class_that_only_a_small_site_holds_is_learned():
    recall, accused = reached(own_class=True, local_steps=25)
    assert recall > 0.85 and not accused


def stated(rows, **sections):
    peers = [{"name": f"site-{index}", "certificate": "a.crt", "rows": each} for index, each in enumerate(rows)]
    return Run.model_validate({"peers": peers} | sections)


@given(st.lists(st.integers(1, 900_000), min_size=4, max_size=9), st.sampled_from(["complete", "ring", "star"]))
def test_gossip_weighs_each_sites_steps_by_its_rows_on_any_graph(rows, shape):
    graph = topology.build(stated([*rows, 10**6 + 1], network={"topology": shape}))
    names, mixing = list(graph.neighbours), np.zeros((len(rows) + 1,) * 2)
    for row, name in zip(mixing, names, strict=True):
        for other, heft in graph.weights.hefts(name, graph.neighbours[name], ()).items():
            row[names.index(other)] = graph.weight * heft
    mixing += np.diag(1 - mixing.sum(axis=1))
    says = np.linalg.matrix_power(mixing, 2**16)[0] * [graph.step_scale(name) for name in names]
    assert mixing.min() >= 0 and says / says.sum() == pytest.approx(
        np.array([*rows, 10**6 + 1]) / (sum(rows) + 10**6 + 1)
    )
    assert graph.spectrum[-1] == pytest.approx(np.sort(np.linalg.eigvals(mixing).real)[-2], abs=1e-6)


def test_an_agent_for_a_large_site_counts_no_more_than_those_who_are_left():
    weights = topology.build(stated([20_000, 2000, 2000, 2000])).weights
    assert weights.hefts("site-1", ["site-0", "site-2", "site-3"], ["site-0"]) == dict.fromkeys(
        ["site-0", "site-2", "site-3"], 1.0
    )


def test_stated_rows_outrank_counted_ones_and_check_names_the_sites_that_are_too_heavy():
    run = stated([20_000, 2000, 200, 50]).with_counted({f"site-{index}": 5 + index for index in range(4)})
    [line] = check.too_heavy(run)
    assert line.startswith("site-0 holds 90% of the rows") and not list(check.too_heavy(stated([300, 290, 120, 200])))
    with pytest.raises(ValidationError, match="site-1 has none"):
        stated([10, None])
