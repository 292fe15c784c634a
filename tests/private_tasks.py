"""Models and losses that put the bound on one row's influence to the test."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset, TensorDataset

import phalanx
from phalanx.learning import algorithms
from phalanx.run.config import Privacy, Training


def points(seed=0, rows=64):
    inputs = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] + inputs[:, 1] > 0).long())


def private(task, rounds=300, privacy=None, **training):
    privacy = Privacy(**privacy or {}).over(rounds)
    return algorithms.create(task, Training(**training), [0], privacy)


class Net(nn.Module):
    """Two layers, with `middle(net, hidden)` between them."""

    def __init__(self, middle, **parts):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8), nn.Linear(8, 2), middle
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return self.last(self.middle(self, self.first(inputs)))


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 2))


def task(model=None, train=None, **keys):
    return phalanx.Task(model or mlp(nn.ReLU()), train or points(), points(1000, 256), **keys)


def branching(middle):
    """A branch on a value, which `vmap` cannot follow."""
    return lambda net, hidden: middle(net, hidden) if hidden.isfinite().all() else hidden


def tokens(seed, rows=256, padded=False):
    """The class is whether a sequence's tokens come from the upper half of the vocabulary."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (rows,), generator=generator)
    ids = torch.randint(2, 17, (rows, 12), generator=generator) + 15 * labels[:, None]
    mask = (torch.arange(12) < torch.randint(4, 13, (rows, 1), generator=generator)).long()
    labels = ids.where(mask > 0, -100) if padded else labels
    return StackDataset(input_ids=ids * mask, attention_mask=mask, labels=labels)


class Lora(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def lora(node=None, causal=False, width=32):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    if causal:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=width))
    else:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=width))
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name in {"query", "value", "q_proj", "v_proj"} & module._modules.keys():
            setattr(module, name, Lora(getattr(module, name)))
    if not causal:
        model.classifier.requires_grad_()
    return phalanx.Task(
        model,
        tokens(node.index if node else 0, 2048, causal),
        tokens(1000, padded=causal),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.05),
    )


def remembering(net, hidden):
    net.seen = 0.9 * net.seen + 0.1 * hidden.detach().mean()
    return hidden - net.seen


def cox(outputs, times):
    risks = outputs[times.argsort(descending=True), 0]
    return (risks.logcumsumexp(0) - risks).mean()


def recurrent(layer):
    return Net(lambda net, hidden: net.cell(hidden[..., None])[0][:, -1], cell=layer(1, 8, batch_first=True))


def dp_lstm():
    from opacus.layers import DPLSTM

    return task(recurrent(DPLSTM))


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    return task(Net(lambda net, x: net.block(x.view(-1, 2, 4).transpose(0, 1)).transpose(0, 1).flatten(1), block=block))


def tied():
    shared = nn.Linear(8, 8)
    return task(mlp(shared, nn.Tanh(), shared))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs * self.heat, targets)


WEIGHTS = torch.tensor([1.0, 50.0])
ACCEPTED = {
    "plain": task,
    "in-place ReLU": lambda: task(mlp(nn.ReLU(inplace=True))),
    "class weights": lambda: task(loss=nn.CrossEntropyLoss(WEIGHTS)),
    "a summed loss": lambda: task(loss=nn.CrossEntropyLoss(reduction="sum")),
    "the root of a mean": lambda: task(loss=lambda outputs, targets: F.cross_entropy(outputs, targets).sqrt()),
    "a loss that branches": lambda: task(loss=lambda out, y: F.cross_entropy(out, y) * (9 if y.any() else 1)),
    "a loss with a parameter": lambda: task(loss=Tempered()),
    "a step": lambda: task(step=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], WEIGHTS.to(batch[0]))),
    "a local head": lambda: task(local=["2"]),
    "tied layers": tied,
    "normalisation": lambda: task(mlp(nn.LayerNorm(8), nn.GroupNorm(2, 8))),
    "a bare parameter": lambda: task(Net(lambda net, x: x * net.gain, gain=nn.Parameter(torch.ones(8)))),
    "the batch's largest": lambda: task(Net(lambda _, x: x / x.abs().max())),
    "the batch's largest, behind a branch": lambda: task(Net(branching(lambda _, x: x / x.abs().max()))),
    "coupling by outliers alone": lambda: task(Net(lambda _, x: x / x.abs().max() if x.abs().max() > 100 else x)),
    "coupling in training alone": lambda: task(Net(branching(lambda net, x: x + x.roll(1, 0) * net.last.training))),
    "the batch's size": lambda: task(Net(branching(lambda _, x: x * len(x)))),
    "a branch": lambda: task(Net(branching(lambda _, x: x.relu_()))),
    "DPLSTM": dp_lstm,
    "attention": attention,
}
