"""The final model's file: a `state_dict` in safetensors, with the loss's own parameters in a file beside it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.nn.parameter import is_lazy

from phalanx.learning import packing
from phalanx.learning.flat import snapshot
from phalanx.learning.learner import Learner
from phalanx.learning.parts import label, uncompiled
from phalanx.store import adapter, checkpoint


def write(path: Path, learner: Learner, origin: Mapping[str, str]) -> None:
    learner.flat.refresh()
    parts, about = learner.flat.parts, dict(origin)
    model = {uncompiled(name): each for name, each in learner.task.model.state_dict().items()}
    if local := [*map(label, (*parts.local, *parts.local_buffers))]:
        about["local"] = json.dumps(local)
    unmoved = (each for path, each in parts.frozen.items() if not learner.flat.has_changed(path, each))
    still = {*unmoved, *(learner.flat.parameters[index] for index in learner.flat.dormant)}
    named = learner.task.model.named_parameters(remove_duplicate=False)
    if frozen := [uncompiled(name) for name, each in named if each in still]:
        about["frozen"] = json.dumps(frozen)
    if description := adapter.describe(learner.task.model, model):
        about["adapter"] = description
    for owner in {name.partition(".")[0] for name in parts.shared | parts.local} - {"model"}:
        _write(path.with_stem(owner), learner.objective.get_submodule(owner).state_dict(), origin)
    _write(path, model, about)


def load_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The whole `state_dict` in a model's file.

    Unlike `safetensors.torch.load_file`, it also gives the entries that are not dense tensors, such as extra state.
    """
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return packing.unpack_each(json.loads((file.metadata() or {}).get("packed", "{}")), tensors)


def _write(path: Path, state: Mapping[str, Any], about: Mapping[str, str]) -> None:
    tensors: dict[str, Tensor] = {}
    packed = packing.pack_each({name: each for name, each in state.items() if not is_lazy(each)}, tensors)
    header = {**about, "packed": json.dumps(packed)} if packed else dict(about)
    checkpoint.write_tensors(path, {name: snapshot(each) for name, each in tensors.items()}, header)
