"""Giving lazy modules their shapes, and the same values at every site."""

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import TensorDataset

from phalanx.errors import PhalanxError
from phalanx.learning import batches, modes
from phalanx.learning.objective import Objective
from phalanx.learning.task import Data


def materialise(objective: Objective, data: Data, rows: int, seed: int) -> None:
    if not any(map(is_lazy, (*objective.parameters(), *objective.buffers()))):
        return
    if isinstance(data, TensorDataset) and not len(data):
        raise PhalanxError("the model has lazy modules and there is no data to shape them; run one forward pass first")
    # With its layers in evaluation mode, no dropout draws between two initialisations and no statistic moves.
    with modes.trial(objective), modes.for_loss(objective.model):
        batch = next(batches.endless(data, rows, [seed])).to(next(objective.parameters()).device)
        torch.manual_seed(seed)
        objective.forward(batch)
