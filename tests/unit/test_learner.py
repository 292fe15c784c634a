import copy
import math
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from phalanx import PhalanxError, Task
from phalanx.learning import batches
from phalanx.learning.algorithms.dsgd import Dsgd
from phalanx.run.config import Training
from tests.user_tasks import points


def test_the_step_is_the_papers_momentum_sgd():
    data, model = points(0, rows=16), nn.Linear(8, 2)
    plain = copy.deepcopy(model)
    learner = Dsgd(Task(model, data), Training(lr=0.5, momentum=0.9, weight_decay=0.01), [0])
    momenta = [torch.zeros_like(parameter) for parameter in plain.parameters()]
    for _ in range(5):
        learner.step()
        learner.model.copy_(learner.half)
        loss = nn.functional.cross_entropy(plain(data.tensors[0]), data.tensors[1])
        gradients = torch.autograd.grad(loss, list(plain.parameters()))
        for parameter, momentum, gradient in zip(plain.parameters(), momenta, gradients, strict=True):
            momentum.copy_(0.9 * momentum + 0.1 * (gradient + 0.01 * parameter.data))
            parameter.data -= 0.5 * momentum
    assert torch.allclose(model.weight, plain.weight, atol=1e-6)


def test_a_step_that_is_not_finite_is_not_taken():
    task = Task(nn.Linear(8, 2), points(0), loss=lambda outputs, _: outputs.sum() * math.nan)
    learner = Dsgd(task, Training(), [0])
    assert not learner.step()
    assert torch.equal(learner.half, learner.model)
    assert learner.model.isfinite().all()


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 30))
def test_batches_resume_where_they_stopped(rows, size, position):
    data = TensorDataset(torch.arange(rows), torch.arange(rows))
    straight = next(islice(batches.endless(data, size, [1]), position, None))
    assert torch.equal(next(batches.endless(data, size, [1], position)).targets, straight.targets)


def test_an_empty_data_set_is_an_error_not_a_hang():
    with pytest.raises(PhalanxError, match="no data"):
        Dsgd(Task(nn.Linear(8, 2), points(0, rows=0)), Training(), [0]).step()
