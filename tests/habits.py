"""Ordinary habits of PyTorch code. Each is a task, with the line that a plain loop would compute its loss by."""

import threading
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, random_split

from phalanx import Task

HABITS = {}


def habit(plain=lambda task, batch: task.loss(task.model(batch[0]), batch[1])):
    def register(function):
        HABITS[function.__name__] = function, plain
        return function

    return register


def build(node, name):
    return HABITS[name][0](node.index)


def points(seed, rows=192):
    inputs = torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, 0] - inputs[:, 2] > 0).long()


def task(model, site, rows=TensorDataset, **more):
    """`rows(inputs, labels)` gives the data in the habit's own form."""
    return Task(model, rows(*points(site)), rows(*points(1000, 384)), **more)


def loader(make_row, **options):
    return lambda inputs, labels: DataLoader(list(map(make_row, inputs, labels)), 32, **options)


def mlp(first=None, last=None):
    return nn.Sequential(first or nn.Linear(6, 8), nn.Tanh(), last or nn.Linear(8, 2))


# Parameters


class MaxNorm(nn.Linear):
    def forward(self, inputs):
        self.weight.data = self.weight.data.renorm(2, 0, 1.5)
        return super().forward(inputs)


@habit()
def layer_rebinds(site):
    return task(mlp(last=MaxNorm(8, 2)), site)


class Rebinding(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.2})

    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    each.data = each.data - group["lr"] * each.grad


@habit()
def optimizer_rebinds(site):
    return task(mlp(), site, optimizer=Rebinding)


def grouped(site, dtype):
    model = mlp().to(dtype)
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters(), "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 0.02)
    return task(model, site, lambda x, y: TensorDataset(x.to(dtype), y), optimizer=lambda _: optimizer)


@habit()
def groups_in_bfloat16(site):
    return grouped(site, torch.bfloat16)


@habit()
def groups_in_float64(site):
    return grouped(site, torch.float64)


@habit()
def two_optimizers(site):
    model = mlp()
    both = torch.optim.SGD(model[0].parameters(), 0.05, 0.9), torch.optim.Adam(model[2].parameters(), 0.02)
    return task(model, site, optimizer=lambda _: both)


@habit()
def lazy(site):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(0.05), nn.LazyLinear(2))
    return task(model, site)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.weight = nn.Parameter(torch.ones(1)), nn.Parameter(torch.randn(4, dtype=torch.cfloat) / 4)

    def forward(self, inputs):
        return self.gain * torch.fft.irfft(torch.fft.rfft(inputs) * self.weight)


@habit()
def complex_weights(site):
    return task(Spectral(), site, lambda x, _: TensorDataset(x, x.roll(2, 1) + x.square() / 4), loss=F.mse_loss)


@habit()
def sparse_gradients(site):
    def rows(inputs, labels):
        return TensorDataset(2 * torch.arange(2) + (inputs[:, [0, 2]] > 0), labels)

    model = nn.EmbeddingBag(5, 2, sparse=True)
    return task(model, site, rows, optimizer=lambda parameters: torch.optim.SparseAdam(parameters, 0.1))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.eye(6).roll(1, 0).to_sparse())
        self.weight = nn.Parameter((torch.randn(2, 6) * (torch.arange(6) % 2) / 4).to_sparse())

    def forward(self, inputs):
        return torch.sparse.mm(self.weight, self.mixing @ inputs.T).T


@habit()
def sparse_tensors(site):
    return task(Sparse(), site)


@habit()
def reparametrised(site):
    with warnings.catch_warnings(action="ignore"):
        first = nn.utils.weight_norm(nn.Linear(6, 8))
    return task(mlp(first, parametrizations.spectral_norm(nn.Linear(8, 2))), site)


class Proxies(nn.Module):
    def __init__(self):
        super().__init__()
        self.proxies = nn.Parameter(torch.randn(2, 4))

    def forward(self, embeddings, labels):
        return F.cross_entropy(-torch.cdist(embeddings, self.proxies).square(), labels)


@habit()
def loss_with_parameters(site):
    return task(nn.Linear(6, 4), site, loss=Proxies())


@habit()
def unfrozen_later(site):
    model = mlp(nn.Linear(6, 2).requires_grad_(False), nn.Linear(2, 2))

    def schedule(round):
        if round == 5:
            model.requires_grad_()
        return 1.0

    return task(model, site, schedule=schedule)


class Recomputed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(self[2], self[1](self[0](inputs)), use_reentrant=True)


@habit()
def reentrant_checkpoint(site):
    return task(Recomputed(*mlp()), site)


@habit()
def closure(site):
    def optimizer(parameters):
        return torch.optim.LBFGS(parameters, 0.1, max_iter=3, history_size=3)

    def rows(inputs, labels):
        return DataLoader(TensorDataset(inputs, labels[:, None].float()), len(inputs))

    return task(nn.Linear(6, 1), site, rows, loss=F.mse_loss, optimizer=optimizer)


class Autocast(nn.Sequential):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, inputs):
        return super().forward(inputs)


@habit()
def autocast(site):
    return task(Autocast(*mlp()), site)


@habit()
def compiled(site):
    return task(torch.compile(mlp(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))), backend="aot_eager"), site)


class Keeper(nn.Sequential):
    """It keeps activations, a lock and extra state."""

    def __init__(self):
        super().__init__(*mlp())
        self.lock, self.calls, self.seen = threading.Lock(), 0, {}

    def forward(self, inputs):
        self.calls += self.training
        self.seen["hidden"] = self[1](self[0](inputs))
        return self[2](self.seen["hidden"])

    def get_extra_state(self):
        return {"calls": self.calls, "shape": (6, 2)}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@habit()
def keeps_things(site):
    return task(Keeper(), site)


class MeanTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(6, 2), nn.Linear(6, 2).requires_grad_(False)

    def forward(self, inputs):
        if self.training:
            for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                teacher.data.lerp_(student.data, 0.2)
        return self.student(inputs) + self.teacher(inputs)


@habit()
def averaged_teacher(site):
    return task(MeanTeacher(), site)


@habit()
def shared_averaged_teacher(site):
    return task(MeanTeacher(), site, unfreezes=["teacher"])


class Observed(nn.Linear):
    """Like a quantisation observer, it shapes and fills its buffers when it first sees data."""

    def __init__(self):
        super().__init__(6, 2)
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("least", torch.tensor(torch.inf))

    def forward(self, inputs):
        self.scale, self.least = self.weight.detach().abs().amax(1), self.least.minimum(inputs.min())
        return super().forward(inputs)

    def _load_from_state_dict(self, state, *rest):
        self.scale.resize_as_(state["scale"])
        super()._load_from_state_dict(state, *rest)


@habit()
def buffers_that_take_shape(site):
    return task(Observed(), site)


@habit()
def splits_first(site):
    train, _ = random_split(TensorDataset(*points(site, 200 + 40 * site)), [0.8, 0.2])
    return Task(mlp(), train, TensorDataset(*points(1000, 384)))


# Batches and outputs


@habit(lambda task, batch: F.mse_loss(task.model(batch[0]), batch[0]))
def no_labels(site):
    return task(mlp(last=nn.Linear(8, 6)), site, lambda inputs, _: TensorDataset(inputs), loss=F.mse_loss)


@habit(lambda task, batch: F.cross_entropy(task.model(batch["scan"]), batch["grade"]))
def dict_with_any_keys(site):
    return task(mlp(), site, loader(lambda x, y: {"file": "a.nii", "case_id": 1, "grade": y, "scan": x}))


class TakesTheDict(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["left"] + batch["right"])


@habit(lambda task, batch: F.cross_entropy(task.model(batch), batch["label"]))
def model_takes_the_dict(site):
    return task(TakesTheDict(6, 2), site, loader(lambda x, y: {"left": x, "right": x / 2, "label": y}))


@habit(lambda task, batch: task.loss(task.model(batch["features"]), batch))
def loss_takes_the_dict(site):
    def loss(outputs, batch):
        return (F.cross_entropy(outputs, batch["event"], reduction="none") * batch["time"]).mean()

    return task(mlp(), site, loader(lambda x, y: {"features": x, "time": x[1].sigmoid(), "event": y}), loss=loss)


@habit()
def rows_with_an_index(site):
    return task(mlp(), site, lambda inputs, labels: TensorDataset(inputs, labels, torch.arange(len(labels))))


@dataclass
class Graphs:
    x: torch.Tensor
    batch: torch.Tensor
    y: torch.Tensor


class Pooling(nn.Linear):
    def forward(self, graphs):
        return graphs.x.new_zeros(len(graphs.y), 2).index_add(0, graphs.batch, super().forward(graphs.x))


@habit(lambda task, batch: F.cross_entropy(task.model(batch), batch.y))
def graphs(site):
    def collate(rows):
        owners = torch.arange(len(rows)).repeat_interleave(1 + torch.arange(len(rows)) % 3)
        return Graphs(torch.stack([x for x, _ in rows])[owners], owners, torch.stack([y for _, y in rows]))

    return task(Pooling(6, 2), site, loader(lambda x, y: (x, y), collate_fn=collate))


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        boxes = super().forward(torch.stack(images))
        if not self.training:
            return [{"boxes": each[None]} for each in boxes]
        errors = torch.cat([(each - target["boxes"]).square() for each, target in zip(boxes, targets, strict=True)])
        return {"corner": errors[:, :2].mean(), "size": errors[:, 2:].mean()}


@habit(lambda task, batch: sum(task.model(*batch).values()))
def detector(site):
    def row(image, label):
        return image, {"boxes": image[:4].abs().repeat(1 + label, 1)}

    return task(Detector(6, 4), site, loader(row, collate_fn=lambda rows: tuple(zip(*rows, strict=True))))


class NextToken(nn.Embedding):
    def forward(self, tokens, targets=None):
        logits = super().forward(tokens)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@habit(lambda task, batch: task.model(*batch)[1])
def own_loss(site):
    def rows(inputs, _):
        tokens = (inputs.abs() * 3).long().clamp(max=4)
        return TensorDataset(tokens, (tokens + 1) % 5)

    return task(NextToken(5, 5), site, rows, optimizer=lambda parameters: torch.optim.Adam(parameters, 0.1))


@habit()
def padded_sequences(site):
    def collate(rows):
        longest = 2 + int(rows[0][0].abs().sum())
        steps = [x.repeat(1 + index % longest, 1) for index, (x, _) in enumerate(rows)]
        labels = [(1 + y).repeat(len(each)) for each, (_, y) in zip(steps, rows, strict=True)]
        return rnn.pad_sequence(steps, batch_first=True), rnn.pad_sequence(labels, batch_first=True)

    return task(
        nn.Linear(6, 3),
        site,
        loader(lambda x, y: (x, y), collate_fn=collate),
        loss=lambda outputs, labels: F.cross_entropy(outputs.flatten(0, 1), labels.flatten(), ignore_index=0),
        metrics={"right": lambda outputs, labels: (outputs.argmax(2) == labels)[labels > 0].float().mean()},
    )


class TwoHeads(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        return {"class": outputs[:, :2], "value": outputs[:, 2]}


@habit()
def nested_outputs_and_targets(site):
    return task(
        TwoHeads(6, 3),
        site,
        loader(lambda x, y: (x, (y, x[1]))),
        loss=lambda outputs, targets: (
            F.cross_entropy(outputs["class"], targets[0]) + F.mse_loss(outputs["value"], targets[1])
        ),
        metrics={"right": lambda outputs, targets: (outputs["class"].argmax(1) == targets[0]).float().mean()},
    )


def consistent(model, batch):
    outputs = model(batch["weak"])
    loss = F.cross_entropy(outputs, batch["label"]) + F.mse_loss(model(batch["strong"]), outputs.detach())
    return loss, outputs, batch["label"]


@habit(lambda task, batch: consistent(task.model, batch)[0])
def own_step(site):
    return task(mlp(), site, loader(lambda x, y: {"weak": x, "strong": 0.9 * x, "label": y}), step=consistent)


class Forces(nn.Sequential):
    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        return -torch.autograd.grad(super().forward(positions).sum(), positions, create_graph=True)[0]


@habit()
def derivative_in_the_model(site):
    return task(Forces(*mlp()), site, lambda inputs, _: TensorDataset(inputs, -inputs.tanh() / 4), loss=F.mse_loss)
