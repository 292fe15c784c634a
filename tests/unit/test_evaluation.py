"""Scores for outputs of any form."""

import weakref

import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from phalanx import PhalanxError, Task
from phalanx.learning import algorithms, metrics
from phalanx.learning.evaluation import evaluate
from phalanx.run.config import Training
from tests.habits import points


def score(model, data, **more):
    return evaluate(algorithms.create(Task(model, data, data, **more), Training(batch_size=4), [0]))


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (-100, F.cross_entropy),
        (255, nn.CrossEntropyLoss(ignore_index=255)),
        (2, lambda outputs, labels: F.nll_loss(outputs.log_softmax(1), labels, ignore_index=2)),
    ],
)
def test_ignored_labels_count_in_neither_accuracy_nor_loss(ignored, loss):
    model, (inputs, labels) = nn.Linear(6, 3), points(0, 600)
    labels[:400] = ignored  # The first batch has no label at all.
    found = score(model, TensorDataset(inputs, labels), loss=loss)
    outputs, labels = model.cpu()(inputs[400:]), labels[400:]
    assert found.accuracy == pytest.approx((outputs.argmax(1) == labels).float().mean().item())
    assert found.loss == pytest.approx(F.cross_entropy(outputs, labels).item())
    assert found.recall.keys() == {0, 1}


def test_a_language_models_accuracy_is_of_the_next_token():
    tokens, model = (torch.arange(5) + torch.arange(20)[:, None]) % 5, nn.Embedding(5, 5)
    model.weight.data = torch.eye(5).roll(1, 1)

    def shifted(outputs, tokens):
        return F.cross_entropy(outputs[:, :-1].mT, tokens[:, 1:])

    assert score(model, TensorDataset(tokens, tokens), loss=shifted).accuracy == 1


class Scans(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        image = torch.randn(1, 128, 128, generator=torch.Generator().manual_seed(index))
        return image, (image[0] > 0).long()


class Pixels:
    """A metric in the manner of torchmetrics."""

    def reset(self):
        self.right = self.all = 0

    def update(self, outputs, labels):
        self.right, self.all = self.right + (outputs.argmax(1) == labels).sum(), self.all + labels.numel()

    def compute(self):
        return self.right / self.all


def test_a_segmentation_test_set_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(metrics, "HELD_BYTES", 2**22)
    model, alive, most = nn.Conv2d(1, 2, 1), [], {}

    def watch(_, __, outputs):
        alive.append(weakref.ref(outputs.untyped_storage()))
        most[rows] = max(most.get(rows, 0), sum(each().nbytes() for each in alive if each() is not None))

    model.register_forward_hook(watch)
    own = {"function": lambda outputs, labels: (outputs.argmax(1) == labels).float().mean(), "object": Pixels()}
    for rows in 50, 250:
        found = score(model, Scans(rows), metrics=own)
        assert found.metrics == dict.fromkeys(own, pytest.approx(found.accuracy))
    assert most[250] == most[50] < 50 * 2 * 128 * 128 * 4


def test_a_metric_gets_a_detectors_rows_as_one_list():
    class Detector(nn.Linear):
        def forward(self, images):
            return [{"boxes": super(Detector, self).forward(image)} for image in images]

    rows = [(torch.ones(1 + index % 3, 6), {"count": torch.tensor(index)}) for index in range(10)]
    data = DataLoader(rows, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    own = {"boxes": lambda found, truth: {"all": sum(len(each["boxes"]) for each in found), "rows": len(truth)}}
    found = score(Detector(6, 4), data, loss=lambda found, _: found[0]["boxes"].sum(), metrics=own)
    assert found.metrics == {"boxes/all": 19, "boxes/rows": 10}


def test_batches_of_different_sizes_with_no_padding_are_scored_one_by_one():
    data = DataLoader([(torch.zeros(length, 1), torch.full((length, 1), 1.0 * length)) for length in (2, 4)])
    found = score(nn.Linear(1, 1), data, loss=F.mse_loss, metrics={"mean": lambda _, targets: targets.mean()})
    assert found.metrics == {"mean": 3}


def test_metrics_that_a_step_gives_nothing_to_are_an_error():
    with pytest.raises(PhalanxError, match=r"\(loss, outputs, targets\)"):
        score(nn.Linear(6, 2), TensorDataset(*points(0)), step=lambda m, b: m(b[0]).sum(), metrics={"any": max})


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_average_precision_is_scikit_learns_for_the_rarer_class(share):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(600, generator=generator) < share).long()
    margins = (labels + torch.randn(600, generator=generator)).round(decimals=1)
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[0.0], [1.0]])
    data, rare = TensorDataset(margins[:, None], labels), int(share < 0.5)
    score = evaluate(algorithms.create(Task(model, data, data), Training(), [0]))
    assert score.average_precision == pytest.approx(average_precision_score(labels == rare, margins * (2 * rare - 1)))
