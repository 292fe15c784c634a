"""Going on with a user's loop, from what could be seen of it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from phalanx import Task
from phalanx.learning.algorithms.own_loop import OwnLoop
from phalanx.run.config import Training
from phalanx.training.rehearsal import Rehearsal

INPUTS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 3
LOOPS = {
    "cross-entropy": (nn.Identity(), lambda outputs: functional.cross_entropy(outputs, LABELS)),
    "summed": (nn.Identity(), lambda outputs: functional.cross_entropy(outputs, LABELS, reduction="sum")),
    "ignored rows": (nn.Identity(), lambda outputs: functional.cross_entropy(outputs, LABELS, ignore_index=2)),
    "log-softmax": (nn.LogSoftmax(dim=1), lambda outputs: functional.nll_loss(outputs, LABELS)),
    "logits": (
        nn.Identity(),
        lambda outputs: functional.binary_cross_entropy_with_logits(outputs, torch.eye(3)[LABELS]),
    ),
    "sigmoid": (nn.Sigmoid(), lambda outputs: functional.binary_cross_entropy(outputs, torch.eye(3)[LABELS])),
}


def train(last, loss, steps, watched=True, before=lambda model: None, after=lambda model: None, told=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), last)
    learner = OwnLoop(Task(model, TensorDataset(INPUTS, LABELS)), Training(), [0]) if told else None
    optimizer, rehearsal = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), Rehearsal(model, learner)
    if watched:
        rehearsal.watch()
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(INPUTS)).backward()
        with torch.no_grad():
            before(model)
            optimizer.step()
            after(model)
        rehearsal.note_exchange()
    torch.save(copy.deepcopy(model), io.BytesIO())
    rehearsal.close()
    return model, rehearsal


@pytest.mark.parametrize("loop", LOOPS)
def test_it_takes_the_steps_that_the_loop_would_have(loop):
    model, rehearsal = train(*LOOPS[loop], steps=5)
    assert rehearsal.obstacle() is None and not model._forward_hooks
    for _ in range(10):
        rehearsal.step()
    torch.testing.assert_close(model.state_dict(), train(*LOOPS[loop], steps=15, watched=False)[0].state_dict())


def test_given_a_loss_it_clips_the_gradient_as_the_loop_did():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    model, rehearsal = train(*LOOPS["cross-entropy"], steps=5, before=clip, told=True)
    for _ in range(10):
        rehearsal.step()
    plain = train(*LOOPS["cross-entropy"], steps=15, watched=False, before=clip)[0]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def add_noise(tensors):
    for tensor in tensors:
        tensor.add_(torch.randn_like(tensor), alpha=0.01)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ({"before": lambda model: add_noise(each.grad for each in model.parameters())}, "alters its gradients"),
        ({"after": lambda model: add_noise(model.parameters())}, "after its optimiser's step"),
    ],
)
def test_a_loop_that_adds_noise_is_never_repeated_without_it(habit, cause):
    assert cause in train(*LOOPS["cross-entropy"], steps=5, **habit)[1].obstacle()


def test_an_unknown_loss_is_not_guessed():
    _, rehearsal = train(nn.Identity(), lambda outputs: functional.mse_loss(outputs, INPUTS[:, :3]), steps=5)
    assert "give `join` a `loss` and a `sample`" in rehearsal.obstacle()
