"""What earlier releases wrote still opens."""

import shutil
from concurrent.futures import Executor
from pathlib import Path

from safetensors.torch import load_file

from phalanx import tasks
from phalanx.learning import algorithms
from phalanx.protocol.work import Step
from phalanx.run import runfile, topology
from phalanx.store.folder import Folder, reseeds
from phalanx.training.trainer import Trainer, make_learner


def test_a_format_1_folder_resumes_whole(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    run, events = runfile.load(stored / "run.toml", []), []
    learner = algorithms.create(tasks.build(run, "node-0"), run.training, (run.seed, 0))
    trainer = Trainer(run, topology.build(run), "node-0", learner, events.append, Executor())

    assert Folder(stored / "node-0", trainer, events.append).resume().round == 60
    assert [event.kind for event in events] == ["resumed"]
    assert learner.position == 60 and learner.momentum.any()
    assert [window.rounds for window in trainer.factory.memory.about("node-2")] == [1, 1, 2, 4]
    final = load_file(stored / "node-0" / "model.safetensors")
    assert all(tensor.cpu().equal(final[name]) for name, tensor in learner.task.model.state_dict().items())
    assert trainer.step(Step(60, True, 100))


def test_a_folder_of_the_first_layout_resumes_with_the_model_that_it_trained(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("first-layout"), tmp_path / "stored")
    run, final = runfile.load(stored / "run.toml", []), load_file(stored / "node-0" / "model.safetensors")
    for _ in range(2):  # The second time, from a checkpoint of today's layout.
        learner = make_learner(run, "node-0", reseed=reseeds(stored / "node-0"))
        trainer = Trainer(run, topology.build(run), "node-0", learner, print, Executor())
        folder = Folder(stored / "node-0", trainer, print)
        assert folder.resume().round == 30
        assert all(tensor.cpu().equal(final[name]) for name, tensor in learner.task.model.state_dict().items())
        assert learner.optimizer.state[learner.task.model._orig_mod[1].weight]["step"] == 30
        assert {len(window.gradients["node-2"]) for window in trainer.factory.memory.about("node-2")} == {
            len(learner.x)
        }
        folder.close(30)
    assert trainer.step(Step(30, True, 100))
