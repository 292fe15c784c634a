"""The state of the global random generators, which dropout and a user's augmentations draw from."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def state(device: torch.device) -> dict[str, Tensor]:
    numpy = np.random.get_state(legacy=False)["state"]
    tensors = {
        "random": torch.get_rng_state(),
        "random/python": torch.tensor(random.getstate()[1]),
        "random/numpy": torch.tensor([*numpy["key"].tolist(), numpy["pos"]]),
    }
    return tensors | ({"random/cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore(tensors: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(tensors["random"])
    if "random/python" in tensors:
        random.setstate((random.Random.VERSION, tuple(tensors["random/python"].tolist()), None))
        *key, position = tensors["random/numpy"].tolist()
        np.random.set_state(("MT19937", np.array(key, np.uint32), position, 0, 0.0))
    if "random/cuda" in tensors and device.type == "cuda":
        torch.cuda.set_rng_state(tensors["random/cuda"], device)
