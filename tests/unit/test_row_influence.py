"""No row moves a step by more than the clipping norm, whatever the model and the loss do."""

import logging
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from phalanx import PhalanxError
from phalanx.learning.privacy import randomness
from phalanx.learning.privacy.indices import GuardIndices
from tests import private_tasks as cases
from tests.private_tasks import Net, mlp, points, private, task

WHOLE = {"batch_size": 10**4, "lr": 1.0, "momentum": 0.0}


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(randomness, "add_noise", lambda *_: None)


def clipped_sum(make, data, norm=0.01):
    """The sum that a step on all of `data` releases, in units of the norm."""
    torch.manual_seed(0)
    made = make()
    learner = private(replace(made, train=data), privacy={"max_grad_norm": norm}, **WHOLE)
    learner.backward(learner.next_batch())
    trained = [each for each in learner.objective.parameters() if each.requires_grad]
    return torch.cat([each.grad.flatten() for each in trained]).cpu() * len(data) / norm


def with_row(data, inputs, label):
    return TensorDataset(
        torch.cat([data.tensors[0], inputs[None]]), torch.cat([data.tensors[1], torch.tensor([label])])
    )


@pytest.mark.parametrize("name", cases.ACCEPTED)
@pytest.mark.parametrize("norm", [0.01, 2.0])  # Clipping every row would hide a coupling that only rescales them.
def test_one_more_row_moves_the_clipped_sum_by_at_most_the_norm(name, norm, no_noise):
    make, rest = cases.ACCEPTED[name], TensorDataset(points().tensors[0][:24], torch.zeros(24, dtype=torch.long))
    without = clipped_sum(make, rest, norm)
    moves = [
        float(clipped_sum(make, with_row(rest, torch.full((8,), size), label), norm).dist(without))
        for size in (0.5, 500.0)
        for label in (0, 1)
    ]
    assert 0.1 < max(moves) < 1.001


@pytest.mark.parametrize("causal", [False, True])
def test_a_transformer_with_lora_is_taken_in_batches_and_each_row_stays_apart(causal, no_noise):
    def make():
        made = cases.lora(causal=causal)
        made.model.eval()
        return made

    rows = cases.tokens(0, 9, causal)
    first, more = (clipped_sum(make, torch.utils.data.Subset(rows, range(count)), 1e-4) for count in (8, 9))
    assert float(first.dist(more)) == pytest.approx(1, abs=1e-3)
    assert private(cases.lora(causal=causal)).clipper.together


@pytest.mark.parametrize("name", ["plain", "in-place ReLU", "tied layers", "a bare parameter", "DPLSTM", "a branch"])
def test_without_clipping_or_noise_the_gradient_is_plain_pytorchs(name, no_noise):
    measured = clipped_sum(cases.ACCEPTED[name], points(), 1e3) * 1e3 / 64
    torch.manual_seed(0)
    model, (inputs, labels) = cases.ACCEPTED[name]().model, points().tensors
    F.cross_entropy(model(inputs), labels).backward()
    assert measured == pytest.approx(torch.cat([each.grad.flatten() for each in model.parameters()]), abs=1e-5)


@pytest.mark.parametrize("name", ["class weights", "a step"])
def test_class_weights_do_not_cancel(name, no_noise):
    def lengths(make):
        rows = [TensorDataset(torch.ones(2, 8), torch.tensor([label] * 2)) for label in (0, 1)]
        return torch.stack([clipped_sum(make, each, 1e3).norm() for each in rows])

    common, rare = lengths(cases.ACCEPTED[name]) / lengths(task)
    assert float(rare / common) == pytest.approx(50, rel=1e-3)


class Unreadable(Dataset):
    def __len__(self):
        return 65

    def __getitem__(self, index):
        return points()[index]


BAD_ROWS = {
    "NaN": with_row(points(), torch.full((8,), torch.nan), 0),
    "infinite": with_row(points(), torch.full((8,), torch.inf), 0),
    "no such class": with_row(points(), torch.ones(8), 7),
    "unreadable": Unreadable(),
}


@pytest.mark.parametrize("fault", BAD_ROWS)
@pytest.mark.parametrize("name", ["plain", "a step", "a bare parameter", "the batch's size"])
def test_a_bad_row_adds_nothing(fault, name, no_noise, caplog):
    make = cases.ACCEPTED[name]
    with caplog.at_level(logging.WARNING, "phalanx"):
        assert float(clipped_sum(make, BAD_ROWS[fault]).dist(clipped_sum(make, points()))) < 1e-3
    assert "a training row is left out" in caplog.text


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("batch", [1, 16])
def test_every_step_has_its_noise_when_the_sample_is_bad_or_empty(adam, batch):
    learner = private(task(train=BAD_ROWS["NaN"], optimizer=torch.optim.Adam if adam else None), batch_size=batch)
    for _ in range(100):
        assert learner.step() and (learner.h != learner.x).double().mean() > 0.9


def counting(net, hidden):
    net.calls += 1
    return hidden


def buffered(middle, name, value, persistent):
    model = Net(middle)
    model.register_buffer(name, value, persistent)
    return task(model)


def looked_up():
    return Net(lambda net, x: x + net.table(x.argmax(1)), table=nn.Embedding(8, 8, max_norm=1.0))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: task(cases.recurrent(nn.LSTM)), r"nn.LSTM \(cell\); use opacus.layers.DPLSTM"),
        (lambda: task(cases.recurrent(nn.GRU)), "DPGRU"),
        (lambda: task(mlp(nn.BatchNorm1d(8))), "BatchNorm1d.*GroupNorm"),
        (lambda: task(mlp(nn.BatchNorm1d(8, track_running_stats=False))), "BatchNorm1d.*GroupNorm"),
        (lambda: task(mlp(nn.BatchNorm1d(8, affine=False, track_running_stats=False))), "BatchNorm1d.*GroupNorm"),
        (lambda: task(looked_up()), "no max_norm"),
        (lambda: task(Net(lambda _, x: x - x.mean(0))), "first.weight then learns nothing.*LayerNorm"),
        (lambda: task(train=TensorDataset(torch.randn(9, 8), torch.rand(9)), loss=cases.cox), "discrete-time"),
        (lambda: task(loss=lambda out, y: F.mse_loss(out[:, 0].squeeze()[:], y.float())), r"squeeze\(-1\)"),
        (lambda: buffered(lambda net, x: x - net.mean, "mean", torch.zeros(8), True), "buffer mean.*Task.local"),
        (lambda: buffered(cases.remembering, "seen", torch.zeros(()), False), "seen changes"),
        (lambda: buffered(counting, "calls", torch.tensor(0), True), "calls changes"),
        (lambda: task(Net(cases.remembering, seen=0.0)), "an attribute changes"),
        (lambda: task(train=DataLoader(points())), "indexed Dataset"),
        (lambda: task(optimizer=torch.optim.SparseAdam), "use Adam"),
        (lambda: task(optimizer=torch.optim.LBFGS), "one gradient a step"),
        (lambda: task(train=TensorDataset(torch.full((9, 8), torch.nan), torch.ones(9).long())), "none of the train"),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_fix(make, words):
    with pytest.raises(PhalanxError, match=words):
        private(make()).step()


def test_a_layer_that_is_unfrozen_later_is_clipped_and_noised_from_then_on():
    model = mlp(nn.ReLU())
    model[0].requires_grad_(False)
    learner = private(task(model, schedule=lambda round: bool(model[0].requires_grad_(round > 0))))
    moved = []
    for round in range(2):
        learner.step(round)
        moved.append(int((learner.h != learner.x).sum()))
    assert moved == [18, 90]


def test_batch_norm_may_use_stored_statistics_but_not_be_switched_to_the_batchs():
    model = mlp(nn.BatchNorm1d(8)).eval()
    learner = private(task(model, local=["*running*"], schedule=lambda round: bool(model.train(round > 0))))
    assert learner.step(0)
    with pytest.raises(PhalanxError, match="GroupNorm"):
        learner.step(1)


def test_screening_leaves_the_model_as_it_was():
    made = cases.lora()
    before = {name: each.clone() for name, each in made.model.state_dict().items()}
    private(made)
    assert all(each.equal(before[name]) for name, each in made.model.state_dict().items()) and made.model.training


def test_rules_and_fill_in_are_shown_nothing_of_the_rows():
    def shown(data):
        torch.manual_seed(0)
        learner = private(task(train=data))
        sample = learner.sample(16)
        learner.step()
        assert learner.batch is None  # A rule such as ubar would score the neighbours' models on it.
        return torch.cat([sample.features().flatten(), sample.targets, learner.task.train[0][0]])

    assert shown(points(1)).equal(shown(points(2)))


def test_a_token_beyond_the_vocabulary_does_not_reach_another_rows_gradient(no_noise):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.gain = nn.Embedding(4, 2), nn.Parameter(torch.ones(2))

        def forward(self, tokens):
            return self.table(tokens) * self.gain

    tokens, labels = torch.tensor([5, 0, 1, 2]), torch.tensor([0, 1, 0, 1])
    sums = [clipped_sum(lambda: task(Scaled()), TensorDataset(tokens[first:], labels[first:])) for first in (0, 1)]
    assert float(sums[0].dist(sums[1])) < 1e-3


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_index_out_of_range_spoils_its_own_row_alone(reduction):
    table, tokens, labels = nn.Embedding(5, 3), torch.tensor([1, 5, -1, 2, 3, 4]), torch.tensor([0, 0, 0, 3, -100, 2])
    with GuardIndices():
        losses = F.cross_entropy(table(tokens), labels, reduction=reduction)
        sound = F.cross_entropy(table(tokens[[0, 4, 5]]), labels[[0, 4, 5]], reduction=reduction)
    assert losses.isnan().tolist() == ([False, True, True, True, False, False] if reduction == "none" else True)
    assert sound.equal(F.cross_entropy(table(tokens[[0, 4, 5]]), labels[[0, 4, 5]], reduction=reduction))
