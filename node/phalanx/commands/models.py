"""Finding the model that a run left, and `phalanx export`."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from phalanx.errors import PhalanxError
from phalanx.run.config import name_order
from phalanx.store import files

MODEL = "model.safetensors"


def locate(source: Path, node: str | None = None) -> Path:
    """The model in `source`: a model's file, a node's folder or a cluster's."""
    if source.is_file():
        return source
    found = [*source.glob(MODEL), *sorted(source.glob(f"*/{MODEL}"), key=lambda path: name_order(path.parent.name))]
    if chosen := [path for path in found if node in (None, path.parent.name)]:
        return chosen[0]
    raise PhalanxError(f"there is no finished model{f' of {node}' if node else ''} in {source}")


def origin(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except SafetensorError as error:
        raise PhalanxError(f"{path} is not a whole safetensors file ({error})") from None
    if "run" not in metadata:
        raise PhalanxError(f"{path} is not the final model of a Phalanx run")
    return metadata


def export(source: Path, node: str | None, out: Path, trained: bool = False) -> str:
    """Copy the model, or its `trained` part, to `out`, write where it came from beside it, and return its SHA-256."""
    path, card = locate(source, node), out.with_name(f"{out.stem}.origin.json")
    metadata = origin(path)
    files.refuse_to_replace(out, card)
    if trained:
        frozen = set(json.loads(metadata.get("frozen", "[]")))
        _copy_part(path, out, lambda names: {name: name for name in names if name not in frozen}, metadata)
    else:
        with files.replacing(out) as scratch:
            shutil.copyfile(path, scratch)
    return _write_card(out, card, metadata)


def export_adapter(source: Path, node: str | None, folder: Path) -> tuple[str, Path]:
    """Write the folder that `peft.PeftModel.from_pretrained` reads. Returns the weights' SHA-256 and their file."""
    metadata = origin(path := locate(source, node))
    if "adapter" not in metadata:
        raise PhalanxError(f"{path} holds no peft adapter; --trained exports the trained tensors of any model")
    adapter = json.loads(metadata["adapter"])
    out, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    files.refuse_to_replace(out, config, card := folder / "origin.json")
    _copy_part(path, out, lambda _: adapter["names"], {"format": "pt"})
    files.write_json(config, adapter["config"])
    return _write_card(out, card, metadata), out


def _copy_part(path: Path, out: Path, choose: Callable[[list[str]], dict[str, str]], header: dict[str, str]) -> None:
    """`choose` gives, for each name in the new file, its name in the old."""
    from phalanx.store.checkpoint import write_tensors

    with safe_open(path, "pt") as file:
        write_tensors(out, {new: file.get_tensor(old).clone() for new, old in choose(file.keys()).items()}, header)


def _write_card(out: Path, card: Path, metadata: dict[str, str]) -> str:
    with out.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    notes = {key: each for key, each in sorted(metadata.items()) if key not in ("adapter", "frozen", "packed")}
    files.write_json(card, {"file": out.name, "sha256": digest, **notes})
    return digest
