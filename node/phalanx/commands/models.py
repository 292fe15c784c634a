"""`phalanx export` and `phalanx predict`: using the model that a run left."""

import hashlib
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open

from phalanx.errors import PhalanxError
from phalanx.run.config import Schema, name_order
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


def export(source: Path, node: str | None, out: Path) -> str:
    """Copy the model to `out`, write where it came from beside it, and return its SHA-256."""
    path, card = locate(source, node), out.with_name(f"{out.stem}.origin.json")
    metadata = origin(path)
    files.refuse_to_replace(out, card)
    with files.replacing(out) as scratch:
        shutil.copyfile(path, scratch)
    with out.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    files.write_json(card, {"file": out.name, "sha256": digest, **dict(sorted(metadata.items()))})
    return digest


def predict(source: Path, data: Path, decimal: str | None) -> str:
    from safetensors.torch import load_file

    from phalanx.tables import predictions
    from phalanx.tasks import spreadsheet

    metadata = origin(path := locate(source))
    if metadata["task"] != "csv":
        raise PhalanxError(f"{path} is not a model of the csv task; load it with safetensors.torch.load_file")
    if decimal not in (None, ".", ","):
        raise PhalanxError('--decimal is "." or ","')
    schema = Schema.model_validate_json(metadata["schema"])
    model = spreadsheet.model(metadata["model"], schema)
    model.load_state_dict(load_file(path))
    return predictions.predict(model.eval(), schema, data, decimal)
