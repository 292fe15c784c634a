"""Nested values as dense tensors and JSON, which is all that a safetensors file holds. Nothing is pickled."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, whose tensors are added to `tensors` under `name`. Raises TypeError for other objects."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout != torch.strided:
        entries = value.detach().to_sparse_coo().coalesce()
        content = [entries.indices(), entries.values(), list(value.shape), str(value.layout).removeprefix("torch.")]
        return {"sparse": pack(content, name, tensors)}
    if isinstance(value, Tensor) and value.dtype == torch.complex128:
        return {"complex": pack(torch.view_as_real(value), f"{name}/pairs", tensors)}
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, np.ndarray):
        return {"array": pack(torch.tensor(value), name, tensors)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, io.BytesIO):
        return {"stream": value.getvalue().hex()}
    if isinstance(value, Mapping):
        return {"dict": [[pack(key, name, {}), pack(each, f"{name}/{key}", tensors)] for key, each in value.items()]}
    for kind, sequence in SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [pack(each, f"{name}/{index}", tensors) for index, each in enumerate(value)]}
    raise TypeError(f"{name} is a {type(value).__name__}, which cannot be saved without pickling")


def pack_each(entries: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """JSON for the entries that are not simply tensors. One that cannot be packed is left out."""
    packed = {}
    for name, value in entries.items():
        own: dict[str, Tensor] = {}
        try:
            text = pack(value, name, own)
        except TypeError:
            continue
        tensors |= own
        if text != {"tensor": name}:
            packed[name] = text
    return packed


def unpack_each(packed: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of `pack_each`."""
    rest = dict(tensors)
    entries = {name: _unpack(text, rest) for name, text in packed.items()}
    return rest | entries


def _unpack(text: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(text, dict):
        return text
    [(kind, content)] = text.items()
    match kind:
        case "tensor":
            return tensors.pop(content)
        case "sparse":
            indices, values, shape, layout = _unpack(content, tensors)
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
            return entries.to_sparse(layout=getattr(torch, layout))
        case "complex":
            return torch.view_as_complex(_unpack(content, tensors))
        case "array":
            return _unpack(content, tensors).numpy()
        case "bytes":
            return bytes.fromhex(content)
        case "stream":
            return io.BytesIO(bytes.fromhex(content))
        case "dict":
            return {_unpack(key, tensors): _unpack(each, tensors) for key, each in content}
    return SEQUENCES[kind](_unpack(each, tensors) for each in content)
