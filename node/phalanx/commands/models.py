"""Finding the model that a run left, and `phalanx export`."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from phalanx.errors import PhalanxError
from phalanx.run.config import Run, name_order
from phalanx.store import files, receipt

MODEL = "model.safetensors"


def locate(source: Path, node: str | None = None) -> Path:
    """The model in `source`: a model's file, a node's folder or a cluster's."""
    if source.is_file():
        return source
    found = [*source.glob(MODEL), *sorted(source.glob(f"*/{MODEL}"), key=lambda path: name_order(path.parent.name))]
    summary = _json(source / "summary.json")
    if found and not node and summary.get("verdict") == "failed":
        raise PhalanxError(
            f"the run in {source} failed. {' '.join(summary['findings'])} Name one site's folder instead"
        )
    wanted = [node] if node else summary.get("holders")
    if chosen := [path for path in found if not wanted or path.parent.name in wanted]:
        return chosen[0]
    why = " ".join((summary or _json(source / "result.json")).get("findings", ()))
    raise PhalanxError(f"there is no finished model{f' of {node}' if node else ''} in {source}{why and f'. {why}'}")


def origin(path: Path) -> dict[str, str]:
    """The notes of a model's header, with those that only its own site has."""
    metadata = _notes(path)
    if "run" not in metadata:
        raise PhalanxError(f"{path} is not the final model of a Phalanx run")
    local = files.beside(path, files.LOCAL)
    return (_notes(local) if local.exists() else {}) | metadata


def export(
    source: Path, node: str | None, out: Path, trained: bool = False, with_local: bool = False, run: Run | None = None
) -> str:
    """Write the model to `out` in the format that its name says, and where it came from beside it. Returns its SHA-256.

    Only an exact copy gets the receipt, since that is what the sites have signed.
    """
    if (kind := out.suffix.lower()) not in (".safetensors", ".onnx"):
        raise PhalanxError(f"export writes .safetensors or .onnx, and {out.name} is neither")
    if kind == ".onnx" and trained:
        raise PhalanxError("an ONNX graph needs all of the model, so leave out --trained")
    path, card = locate(source, node), out.with_name(f"{out.name if kind == '.onnx' else out.stem}.origin.json")
    metadata = origin(path)
    receipt.require_unchanged(path)
    files.refuse_to_replace(out, card)
    if kind == ".onnx":
        from phalanx.commands import onnx_export

        onnx_export.export(path, metadata, out, run, _json(path.with_name("result.json")).get("site"))
    elif trained or with_local:
        _copy_state(path, out, metadata, trained, with_local)
    else:
        copies = {path: out, receipt.beside(path): receipt.beside(out)}
        files.refuse_to_replace(*(copy for original, copy in copies.items() if original.exists()))
        for original in filter(Path.exists, copies):
            with files.replacing(copies[original]) as scratch:
                shutil.copyfile(original, scratch)
    return _write_card(path, out, card)


def export_adapter(source: Path, node: str | None, folder: Path) -> tuple[str, Path]:
    """Write the folder that `peft.PeftModel.from_pretrained` reads. Returns the weights' SHA-256 and their file."""
    from phalanx.store import model_file

    metadata = origin(path := locate(source, node))
    if "adapter" not in metadata:
        raise PhalanxError(f"{path} holds no peft adapter; --trained exports the trained tensors of any model")
    receipt.require_unchanged(path)
    adapter, state = json.loads(metadata["adapter"]), model_file.load_state(path)
    out, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    files.refuse_to_replace(out, config, card := folder / "origin.json")
    tensors = {new: state[old] for new, old in adapter["names"].items()}
    files.write_bytes(out, model_file.serialise(tensors, {"format": "pt"}))
    files.write_json(config, adapter["config"])
    return _write_card(path, out, card), out


def _copy_state(path: Path, out: Path, metadata: dict[str, str], trained: bool, with_local: bool) -> None:
    from phalanx.store import model_file

    frozen = set(json.loads(metadata.get("frozen", "[]")) if trained else ())
    state = {name: each for name, each in model_file.load_state(path, with_local).items() if name not in frozen}
    files.write_bytes(out, model_file.serialise(state, {key: metadata[key] for key in metadata.keys() - {"packed"}}))


def _write_card(path: Path, out: Path, card: Path) -> str:
    digest = receipt.sha256(out)
    notes = {key: each for key, each in sorted(origin(path).items()) if key not in ("adapter", "frozen", "packed")}
    result = _json(path.with_name("result.json")) if path.name == MODEL else {}
    if result.get("verdict"):
        notes |= {"node": result["site"], "round": str(result["round"])}
        notes |= {"members": " ".join(result["signers"]), "verdict": result["verdict"], "findings": result["findings"]}
    elif signers := receipt.signers(path):
        notes["members"] = " ".join(signers)
    files.write_json(card, {"file": out.name, "sha256": digest, **notes})
    return digest


def _notes(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    except SafetensorError as error:
        raise PhalanxError(f"{path} is not a whole safetensors file ({error})") from None


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError):
        raise PhalanxError(f"{path} is damaged") from None
