"""Writing a file so that a crash or a full disk leaves either the old one or the new one, whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from phalanx.errors import PhalanxError

LOCAL = "local.safetensors"


def beside(model: Path, name: str) -> Path:
    """A file that goes with a model's. An exported model may have any name, and such files are named after it."""
    return model.with_name(name if model.name == "model.safetensors" else f"{model.stem}.{name}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write. If the block succeeds, it becomes `path` atomically and durably."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        _sync(scratch)
        scratch.replace(path)
        _sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def refuse_to_replace(*paths: Path) -> None:
    if taken := [path for path in paths if path.exists()]:
        raise PhalanxError(f"{taken[0]} already exists; move it away, or choose another place")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
