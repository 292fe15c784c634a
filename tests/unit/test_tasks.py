import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx import tasks
from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.dsgd import Dsgd
from phalanx.learning.evaluation import evaluate
from phalanx.run.config import Run
from phalanx.run.task_section import TaskSection
from phalanx.tasks import mnist, partitions
from tests.support import TASKS


def run_of(nodes=1, **task):
    return Run.model_validate({"task": task, "network": {"nodes": nodes}})


@pytest.fixture
def idx_folder(tmp_path):
    for part in ("train", "t10k"):
        for name, array in [("images-idx3", np.full((20, 28, 28), 255)), ("labels-idx1", np.arange(20) % 10)]:
            data = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype(np.uint8).tobytes()
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "model"), [("digits", "logistic"), ("digits", "cnn"), ("iris", "mlp"), ("wine", "logistic")]
)
def test_each_built_in_task_can_be_learned(name, model):
    run = run_of(name=name, model=model)
    learner = Dsgd(tasks.build(run, "node-0"), run.training, [0])
    for _ in range(400):
        learner.step()
        learner.model.copy_(learner.half)
    assert evaluate(learner).accuracy >= 0.9


def test_every_node_starts_from_one_seeded_model_that_is_not_zero():
    first, second = (tasks.build(run_of(2, model="mlp"), name).model[1].weight for name in ("node-0", "node-1"))
    assert torch.equal(first, second)
    assert first.abs().sum() > 0


@given(st.sampled_from(["iid", "sorted", "shards", "dirichlet"]), st.integers(1, 40), st.integers(0, 99))
def test_partitions_give_each_row_to_one_node_and_each_node_a_row(partition, count, seed):
    shares = partitions.split(np.arange(40) % 4, count, TaskSection(partition=partition), seed)
    assert sorted(np.concatenate(shares)) == list(range(40))
    assert len(shares) == count
    assert min(map(len, shares)) > 0


@pytest.mark.parametrize(("partition", "most"), [("sorted", 1), ("shards", 2)])
def test_skewed_partitions_give_few_classes_to_a_node(partition, most):
    labels = np.arange(200) % 10
    assert (
        max(len(set(labels[rows])) for rows in partitions.split(labels, 10, TaskSection(partition=partition), 0))
        == most
    )


def test_idx_files_load_compressed_or_not(idx_folder):
    packed = idx_folder / "t10k-images-idx3-ubyte.gz"
    (idx_folder / "t10k-images.idx3-ubyte").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    task = tasks.build(run_of(name="mnist", model="cnn", data=idx_folder), "node-0")
    assert torch.equal(task.test.tensors[0], torch.ones(20, 1, 28, 28))
    assert task.model(task.train.tensors[0]).shape == (20, 10)


def test_a_truncated_idx_file_is_named(idx_folder):
    path = idx_folder / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(PhalanxError, match=r"train-images.* is not a whole IDX file"):
        mnist.read(idx_folder)


def test_the_download_is_checksummed(idx_folder, tmp_path_factory, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=idx_folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist, "MIRROR", f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(PhalanxError, match="checksum is wrong"):
            mnist.download()
        sums = {path.name: f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}" for path in idx_folder.iterdir()}
        monkeypatch.setattr(mnist, "CHECKSUMS", sums)
        assert mnist.read(mnist.download())[0][1].tolist() == list(range(10)) * 2
        server.shutdown()


@pytest.mark.parametrize("source", [TASKS, "tests.user_tasks"])
def test_a_users_function_gets_its_options(source):
    assert tasks.build(run_of(name=f"{source}:blobs", options={"hidden": 3}), "node-0").model[0].out_features == 3


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"name": "digit"}, "did you mean 'digits'"),
        ({"name": "iris", "model": "cnn"}, "needs images"),
        ({"name": "mnist", "data": "/no/such"}, "no folder /no/such"),
        ({"name": "/no/such.py:build"}, "no file"),
        ({"name": "no.such:build"}, "no module"),
        ({"name": f"{TASKS}:nothing"}, "has no function or class 'nothing'"),
        ({"name": f"{TASKS}:blobs", "options": {"hiden": 1}}, "hiden"),
        ({"name": "builtins:repr"}, "must return a phalanx.Task"),
    ],
)
def test_a_faulty_task_is_named(task, cause):
    with pytest.raises(PhalanxError, match=cause):
        tasks.build(run_of(**task), "node-0")
