"""The final model's files: one with the same bytes at every site, and one for what is the site's own."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.parameter import is_lazy

from phalanx.learning import packing
from phalanx.learning.flat import snapshot
from phalanx.learning.learner import Learner
from phalanx.learning.parts import label, uncompiled
from phalanx.protocol.statements import MOST_EXTRAS, canonical
from phalanx.store import adapter, files


class Contents:
    """A model's `state_dict` and the notes for its header, sorted by whether all sites are sure to have the same.

    The `extras` are those that may differ although nobody has said so: counters, other buffers that are not exchanged,
    extra state and most notes. They go by a fingerprint of name and value, so that sites can compare them unseen.
    """

    def __init__(self, learner: Learner, origin: Mapping[str, str]) -> None:
        flat, parts, self._learner = learner.flat, learner.flat.parts, learner
        flat.refresh()
        state = self._state()
        unmoved = {id(each) for path, each in parts.frozen.items() if not flat.has_changed(path, each)}
        buffers = {path: flat.module.get_buffer(path) for path in (*flat.buffers, *parts.local_buffers)}
        live = [buffers[path] for path in flat.buffers if getattr(buffers[path], "shape", None) == flat.shapes[path]]
        shared = set(map(id, (*flat.parameters, *live)))
        local = set(map(id, (*parts.local.values(), *(buffers[path] for path in parts.local_buffers))))
        self.frozen = {name: each for name, each in state.items() if id(each) in unmoved and not each.is_sparse}
        self._shared = {name for name, each in state.items() if id(each) in shared} | self.frozen.keys()
        self._notes = dict(origin) | self._describe(state, unmoved)
        # A csv model means nothing without these, so no member may vote them out of its file.
        essential = ("run", "seed", *(("task", "model", "schema", "meaning") if "schema" in origin else ()))
        self.essential = {key: origin[key] for key in essential if key in origin}
        others = {(True, key): text for key, text in self._notes.items() if key not in self.essential}
        others |= {
            (False, name): state[name] for name in state if name not in self._shared and id(state[name]) not in local
        }
        self.extras = {
            fingerprint({repr(key): others[key]})[:16]: key for key in sorted(others, reverse=True)[:MOST_EXTRAS]
        }

    def shared(self, extras: Collection[str]) -> bytes:
        """The bytes of model.safetensors."""
        kept = {self.extras[each] for each in extras}
        state = {name: each for name, each in self._state().items() if name in self._shared or (False, name) in kept}
        return serialise(
            state, self.essential | {key: text for key, text in self._notes.items() if (True, key) in kept}
        )

    def write(self, path: Path, shared: bytes) -> None:
        """Write `shared` to `path`, and beside it whatever of the site's model it lacks. Raises OSError."""
        header, learner, local = _header(shared), self._learner, files.beside(path, files.LOCAL)
        notes = header.pop("__metadata__", {})
        held = header.keys() | json.loads(notes.get("packed", "{}")).keys()
        own = {name: each for name, each in self._state().items() if name not in held}
        own_notes = {key: text for key, text in self._notes.items() if key not in notes}
        if packing.pack_each(own, tensors := dict[str, Tensor]()) or tensors or own_notes:
            files.write_bytes(local, serialise(own, own_notes))
        else:
            local.unlink(missing_ok=True)
        parts = learner.flat.parts
        for owner in {name.partition(".")[0] for name in parts.shared | parts.local} - {"model"}:
            state = learner.objective.get_submodule(owner).state_dict()
            files.write_bytes(path.with_stem(owner), serialise(state, self.essential))
        files.write_bytes(path, shared)

    def _state(self) -> dict[str, Any]:
        state = self._learner.task.model.state_dict(keep_vars=True)
        return {uncompiled(name): each for name, each in state.items() if not is_lazy(each)}

    def _describe(self, state: Mapping[str, Any], unmoved: set[int]) -> dict[str, str]:
        flat, notes = self._learner.flat, {}
        if local := [*map(label, (*flat.parts.local, *flat.parts.local_buffers))]:
            notes["local"] = json.dumps(local)
        still = unmoved | {id(flat.parameters[index]) for index in flat.dormant}
        if frozen := [name for name, each in state.items() if id(each) in still]:
            notes["frozen"] = json.dumps(frozen)
        if description := adapter.describe(self._learner.task.model, state):
            notes["adapter"] = description
        return notes


def write(path: Path, learner: Learner, origin: Mapping[str, str]) -> None:
    """The files of a model that is compared with no other."""
    contents = Contents(learner, origin)
    contents.write(path, contents.shared(contents.extras))


def install(learner: Learner, shared: bytes) -> None:
    """Give the learner the model in another site's file. What the file lacks stays as it is."""
    model, state = learner.task.model, _unpack(load(shared), _header(shared).get("__metadata__"))
    own = {name: state[uncompiled(name)] for name in model.state_dict() if uncompiled(name) in state}
    model.load_state_dict(own, strict=False)
    learner.flat.collect_parameters()
    learner.flat.collect_buffers(learner.model)


def load_state(path: str | os.PathLike[str], with_local: bool = True) -> dict[str, Any]:
    """The whole `state_dict` of the model at `path`.

    Unlike `safetensors.torch.load_file`, it also gives the site's own parts, from the file beside it, and the entries
    that are not dense tensors, such as extra state.
    """
    state: dict[str, Any] = {}
    for each in (path, *filter(Path.exists, [files.beside(Path(path), files.LOCAL)] * with_local)):
        with safe_open(each, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            state = _unpack(tensors, file.metadata()) | state
    return state


def serialise(state: Mapping[str, Any], notes: Mapping[str, str]) -> bytes:
    """A safetensors file. The library writes the notes in a random order, so its header is sorted afterwards."""
    tensors: dict[str, Tensor] = {}
    packed = packing.pack_each(state, tensors)
    notes = {**notes, "packed": json.dumps(packed, sort_keys=True)} if packed else notes
    data = save({name: snapshot(each) for name, each in tensors.items()}, dict(notes) or None)
    header = canonical(_header(data))
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(data)[8 + _header_length(data) :]])


def fingerprint(state: Mapping[str, Any]) -> str:
    """A SHA-256 of names and values that takes no copy of them."""
    tensors: dict[str, Tensor] = {}
    digest = hashlib.sha256(json.dumps(packing.pack_each(state, tensors), sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _header_length(data: bytes) -> int:
    return int.from_bytes(data[:8], "little")


def _header(data: bytes) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(data[8 : 8 + _header_length(data)])
    return header


def _unpack(tensors: Mapping[str, Tensor], notes: Mapping[str, str] | None) -> dict[str, Any]:
    return packing.unpack_each(json.loads((notes or {}).get("packed", "{}")), tensors)
