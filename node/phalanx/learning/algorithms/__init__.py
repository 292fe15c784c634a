"""The local update algorithms. docs/algorithms.md says where each departs from its paper."""

from collections.abc import Sequence

import torch

from phalanx.errors import PhalanxError
from phalanx.learning.algorithms import adpsgd, dfedavgm, djam, dsgd, fsr, own_optimizer, private
from phalanx.learning.learner import Learner
from phalanx.learning.task import Task
from phalanx.run.config import Privacy, Training

ALGORITHMS: dict[str, type[Learner]] = {
    "dsgd": dsgd.Dsgd,
    "dfedavgm": dfedavgm.DFedAvgM,
    "adpsgd": adpsgd.AdPsgd,
    "djam": djam.Djam,
    "fsr": fsr.Fsr,
}


def create(task: Task, training: Training, seed: Sequence[int], privacy: Privacy | None = None) -> Learner:
    """A site's learner, on the run file's device. With "auto", a model that is already on a GPU stays there."""
    if training.device != "auto" or all(each.device.type == "cpu" for each in task.model.parameters()):
        task.model.to(device(training))
    if privacy:
        return private.create(task, training, seed, privacy)
    return in_place(task, training, seed)


def in_place(task: Task, training: Training, seed: Sequence[int]) -> Learner:
    """A learner on the device where the task's model is."""
    if not task.optimizer:
        return ALGORITHMS[training.algorithm](task, training, seed)
    if training.algorithm != "dsgd":
        raise PhalanxError(f"{training.algorithm} has its own update, so it cannot be used with Task.optimizer")
    return own_optimizer.OwnOptimizer(task, training, seed)


def device(training: Training) -> torch.device:
    if training.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if training.device != "cpu" and not torch.cuda.is_available():
        raise PhalanxError(f"training.device is {training.device!r}, but torch sees no CUDA device")
    return torch.device(training.device)
