"""Models composed at random from many habits train, on one node, exactly as in a plain loop."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from phalanx import Task
from phalanx.learning import algorithms
from phalanx.run.config import Training
from tests import habits, plain

WIDTH, STEPS = 6, 6


class Around(nn.Module):
    """Linear layers, and a function that says how they are used."""

    def __init__(self, use, *layers):
        super().__init__()
        self.use, self.layers = use, nn.ModuleList(layers or [linear()])

    def forward(self, inputs):
        return self.use(inputs, *self.layers)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def clamped_in_place(inputs, layer):
    layer.weight.data.clamp_(-0.3, 0.3)
    return layer(inputs)


def tied(by_data):
    first, second = linear(), linear()
    if by_data:
        second.weight.data = first.weight.data.T
    else:
        second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked():
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    layer.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", 2 * bias.grad))
    return layer


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(linear())


def grouped(parameters):
    return [
        {"params": [each for each in parameters if each.ndim == 1], "lr": 0.2},
        {"params": [each for each in parameters if each.ndim != 1], "momentum": 0.5},
    ]


LAYERS = {
    "linear": linear,
    "rebinds": lambda: habits.MaxNorm(WIDTH, WIDTH),
    "in place": lambda: Around(clamped_in_place),
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "complex": habits.Spectral,
    "float64": lambda: Around(lambda inputs, layer: layer(inputs.double()).float(), linear().double()),
    "sparse gradient": lambda: Around(
        lambda inputs, table: inputs + table(inputs.argmax(1)), nn.Embedding(WIDTH, WIDTH, sparse=True)
    ),
    "weight norm": old_weight_norm,
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "tied": lambda: tied(False),
    "tied by data": lambda: tied(True),
    "frozen": lambda: linear().requires_grad_(False),
    "unused": lambda: Around(lambda inputs, _: inputs),
    "used at times": lambda: Around(lambda inputs, layer: layer(inputs) if torch.rand(()) < 0.5 else inputs),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "dropout": lambda: nn.Dropout(0.2),
    "hooked": hooked,
    "reentrant": lambda: Around(lambda inputs, layer: checkpoint(layer, inputs, use_reentrant=True)),
    "channels last": lambda: Around(
        lambda inputs, layer: layer(inputs.view(-1, 2, 3, 1)).reshape(-1, WIDTH),
        nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last),
    ),
}
OPTIMIZERS = {
    "run file": None,
    "nesterov": lambda model: lambda given: torch.optim.SGD(given, 0.1, 0.9, nesterov=True),
    "groups": lambda model: lambda given: torch.optim.SGD(grouped(given), 0.05),
    "own parameters": lambda model: lambda _: torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-2),
    "adam": lambda model: lambda given: torch.optim.AdamW(given, 0.02, eps=1e-2),
    "rebinds": lambda model: habits.Rebinding,
}
FORMS = {
    "tuple": (lambda x, y: (x, y), lambda batch: batch),
    "dict": (lambda x, y: {"id": "a", "image": x, "label": y}, lambda batch: (batch["image"], batch["label"])),
}


def compose(seed, layers, optimizer, form, head, local, unfreezes):
    torch.manual_seed(seed)
    model = nn.Sequential(linear(), *(LAYERS[name]() for name in layers), nn.Tanh(), nn.Linear(WIDTH, 4))
    inputs, labels = habits.points(seed, 16 * STEPS)
    with torch.no_grad():
        model(inputs)  # Lazy layers get the same values on both sides.

    def schedule(round):
        if round == 3 and unfreezes:
            model.requires_grad_()
        return 1 / (1 + round)

    return Task(
        model,
        DataLoader(list(map(FORMS[form][0], inputs, labels)), 16, generator=torch.Generator()),
        loss=habits.Proxies() if head else F.cross_entropy,
        optimizer=OPTIMIZERS[optimizer] and OPTIMIZERS[optimizer](model),
        schedule=schedule,
        local=[str(len(model) - 1)] if local else [],
        # Undeclared, they would join the optimiser as one more group with its default settings.
        unfreezes=["*"] if optimizer == "groups" else None,
    )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=600)
@given(
    st.integers(0, 1000),
    st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=5),
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from(list(FORMS)),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 0.05]),
)
def test_one_nodes_parameters_are_a_plain_loops(seed, layers, optimizer, form, head, local, unfreezes, decay):
    if "sparse gradient" in layers and optimizer in ("adam", "own parameters"):
        optimizer = "nesterov"
    # A plain loop decays memory that two parameters share twice, and adds a dense decay to no sparse gradient.
    decay = 0.0 if {"tied by data", "sparse gradient"} & set(layers) else decay
    training = Training(lr=0.5, weight_decay=decay, device="cpu")  # A GPU draws other random numbers.
    recipe = seed, layers, optimizer, form, head and optimizer != "own parameters", local, unfreezes
    ours, theirs = compose(*recipe), compose(*recipe)
    learner = algorithms.create(ours, training, [0])

    torch.manual_seed(0)
    for round in range(STEPS):
        assert learner.step(round)
        learner.model.copy_(learner.half)
    learner.flat.refresh()

    def loss_of(task, batch):
        inputs, labels = FORMS[form][1](batch)
        return task.loss(task.model(inputs), labels)

    torch.manual_seed(0)
    plain.train(theirs, loss_of, ([batch] for batch in theirs.train), training)

    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-3, atol=1e-4)
    if isinstance(ours.loss, nn.Module):
        torch.testing.assert_close(ours.loss.proxies, theirs.loss.proxies, rtol=1e-3, atol=1e-4)
