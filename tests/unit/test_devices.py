"""Device handling, as far as it can be tested with no GPU. Like a GPU's, meta tensors do not mix with the CPU's."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from phalanx import Task, tasks
from phalanx.aggregation.vectors import Offsets
from phalanx.learning import algorithms, batches, copies, generators
from phalanx.run.config import Run, Training
from tests import habits

META = torch.device("meta")


def test_a_losss_weight_follows_the_model_and_an_agent_stays_on_its_hosts_device(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "equal", lambda *_: True)  # Meta tensors have no values to compare.
    model = habits.mlp(nn.Linear(6, 8).requires_grad_(False)).to(META)
    task = Task(model, TensorDataset(*habits.points(0)), loss=nn.CrossEntropyLoss(torch.ones(2)))
    host = algorithms.create(task, Training(), [0])
    agent = algorithms.in_place(copies.of_task(host), Training(device="cpu"), [0])
    for learner in host, agent:
        learner.backward(learner.next_batch())
        tensors = learner.model, learner.task.loss.weight, learner.task.model[0].weight, learner.task.model[2].bias.grad
        assert {each.device for each in tensors} == {META}


def test_a_data_set_may_live_on_the_gpu():
    with FakeTensorMode(allow_non_fake_inputs=True):
        data = TensorDataset(torch.empty(8, 2, device="cuda"), torch.empty(8, device="cuda"))
        assert batches.gather(data, torch.arange(4)).targets.device.type == "cuda"


@pytest.mark.parametrize("name", ["graphs", "detector", "dict_with_any_keys", "nested_outputs_and_targets"])
def test_every_tensor_of_a_batch_moves(name):
    devices = set()
    batch = next(batches.once(habits.HABITS[name][0](0).train, 4)).to(META)
    batches.map_tensors(lambda each: devices.add(each.device), tuple(batch))
    assert devices == {META}


def test_a_packed_sequences_lengths_stay_on_the_cpu():
    packed = batches.Batch([rnn.pack_sequence([torch.ones(2, 3)])], None).to(META).inputs[0]
    assert (packed.data.device, packed.batch_sizes.device.type) == (META, "cpu")


def test_weights_that_are_packed_for_cudnn_stay_packed_and_train():
    model = nn.LSTM(6, 2)
    block = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(block, model.parameters())  # What flatten_parameters() does on a GPU.
    start, task = block.clone(), Task(model, TensorDataset(*habits.points(0)), loss=lambda o, _: o[0].sum())
    learner = algorithms.create(task, Training(device="cpu"), [0])
    learner.step()
    learner.model.copy_(learner.half)
    learner.flat.refresh()
    assert block.equal(learner.half) and not block.equal(start)


def test_a_fingerprint_makes_float64_only_of_what_it_has_brought_to_the_cpu():
    class AppleGpu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.Tensor.cpu:
                brought.append(result)
            elif getattr(result, "dtype", None) == torch.float64:
                assert any(args[0] is each for each in brought)
                brought.append(result)
            return result

    brought, learner = [], algorithms.create(habits.layer_rebinds(0), Training(), [0])
    with AppleGpu():
        assert learner.flat.fingerprint()[0] == pytest.approx(learner.task.model[0].weight.sum().item())


def test_a_launcher_with_a_gpu_leaves_a_tasks_import_to_the_nodes_that_it_forks(tmp_path, monkeypatch):
    (tmp_path / "touches.py").write_text("raise RuntimeError('CUDA was initialised')")
    run = Run.model_validate({"task": {"name": f"{tmp_path / 'touches.py'}:build"}})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    tasks.preload(run)
    with pytest.raises(RuntimeError, match="CUDA was"):
        tasks.build(run, "node-0")


def test_every_generator_is_restored(monkeypatch):
    cuda, restored = torch.device("cuda", 1), []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.tensor([device.index]))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append((state.item(), device)))
    saved, draws = generators.state(cuda), []
    for _ in range(2):
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        generators.restore(saved, cuda)
    assert draws[0] == draws[1] and restored == [(1, cuda)] * 2


def test_a_rule_waits_for_a_gpu_once_for_ten_million_parameters(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor, force: waits.append(tensor) or np.ones(tensor.shape))
    origin, *rows = torch.empty(4, 10**7, device=META)
    Offsets(origin, rows).gram()
    assert len(waits) == 1
