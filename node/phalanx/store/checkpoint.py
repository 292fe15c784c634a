"""Checkpoints on disk. Each is one safetensors file whose header holds JSON; docs/stored-data.md has the format."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from phalanx.errors import PhalanxError
from phalanx.store import files

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    round: int
    """The first round still to be run."""
    tensors: dict[str, Tensor]
    values: dict[str, Any]
    layout: str | None = None
    """The layout that its file names, once it has been read from one."""


class Damaged(Exception):
    """A checkpoint file is not what was written."""


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically and durably. Raises OSError."""
    with files.replacing(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            # The library gives the system's error as text alone.
            number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
            raise OSError(number, os.strerror(number), str(path)) from None


class Store:
    """One node's checkpoints. `owner` says whose they are: the run's name, seed and layout, and the node.

    Files with `other_layout` are read too, and are the caller's to convert.
    """

    def __init__(self, folder: Path, owner: dict[str, Any], kept: int = 2, other_layout: str | None = None) -> None:
        self._other_layout = other_layout
        self._folder = folder
        self._owner = owner
        self._kept = kept

    def save(self, checkpoint: Checkpoint) -> None:
        """Raises OSError, and then has cost no earlier checkpoint."""
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = self._paths()
        text = json.dumps({"owner": self._owner, "round": checkpoint.round, "values": checkpoint.values})
        metadata = {"format": str(FORMAT), "state": text, "sha256": _digest(text, checkpoint.tensors)}
        serial = int(earlier[0].stem) + 1 if earlier else 0
        write_tensors(self._folder / f"{serial:09}.safetensors", checkpoint.tensors, metadata)
        for path in earlier[self._kept - 1 :]:
            path.unlink()

    def clear(self, but_newest: int = 0) -> None:
        for path in self._paths()[but_newest:]:
            path.unlink()

    def load(self, report_damage: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, or None if none was ever written.

        Damaged files that are passed over are renamed, so that they never displace a whole one.
        Raises PhalanxError, with every file untouched, if there are checkpoints but none may be used.
        """
        damaged: dict[Path, Damaged] = {}
        for path in self._paths():
            try:
                checkpoint = self._read(path)
            except Damaged as damage:
                damaged[path] = damage
                continue
            for bad, cause in damaged.items():
                bad.rename(bad.with_suffix(".damaged"))
                report_damage(f"{bad} is damaged ({cause}); resuming from round {checkpoint.round} instead")
            for leftover in self._folder.glob(".*"):
                leftover.unlink()  # A write that was cut short.
            return checkpoint
        if damaged:
            raise PhalanxError(f"every checkpoint in {self._folder} is damaged; move the folder away to start afresh")
        return None

    def peek(self) -> dict[str, Any] | None:
        """The values of the newest checkpoint whose header can be read, unchecked."""
        for path in self._paths():
            with suppress(SafetensorError, KeyError, ValueError), safe_open(path, "pt") as file:
                values: dict[str, Any] = json.loads((file.metadata() or {})["state"])["values"]
                return values
        return None

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]" * 9 + ".safetensors"), reverse=True)

    def _read(self, path: Path) -> Checkpoint:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if int(metadata["format"]) > FORMAT:
                    raise PhalanxError(f"{path} has format {metadata['format']}, newer than {FORMAT}; upgrade Phalanx")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            if _digest(metadata["state"], tensors) != metadata["sha256"]:
                raise Damaged("its checksum is wrong")
        except (SafetensorError, KeyError, ValueError) as error:
            raise Damaged(error) from None
        state = json.loads(metadata["state"])
        for key, ours in self._owner.items():
            theirs = state["owner"].get(key)
            if theirs != ours and not (key == "layout" and theirs == self._other_layout):
                difference = "model layout differs" if key == "layout" else f"{key} is {theirs!r}, not {ours!r}"
                raise PhalanxError(f"{path} is from another run: its {difference}; choose another --out")
        return Checkpoint(state["round"], tensors, state["values"], state["owner"].get("layout"))


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
