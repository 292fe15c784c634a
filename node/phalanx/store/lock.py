"""Who may use a node's folder, and who has left the run: a lock and a few small files."""

import fcntl
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from phalanx.errors import PhalanxError
from phalanx.store import files

LOCK, LEFT, DEPARTED, STATUS, MEMORY = ".lock", "left", "departed", "status.json", "memory"


def home(run_file: Path) -> Path:
    """Where the folders of a run file's sites are, unless --out says otherwise."""
    return run_file.parent / "runs" / run_file.stem


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Be the one node that uses `folder`. The lock goes with the process, however it ends."""
    if has_left(folder):
        raise PhalanxError(f"this site has left the run; delete {folder / LEFT} to take part again")
    with exclusive(folder):
        yield


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise PhalanxError(f"another node is already running in {folder}") from None
        yield


def erase_memory(folder: Path) -> None:
    """Delete all that the node in `folder` remembers of its neighbours, damaged and half-written files too."""
    if (folder / MEMORY).exists():
        shutil.rmtree(folder / MEMORY)


def has_left(folder: Path) -> bool:
    return (folder / LEFT).exists()


def departed(folder: Path) -> list[str]:
    """The other members that have withdrawn."""
    path = folder / DEPARTED
    return path.read_text(encoding="utf-8").split() if path.exists() else []


def note_departed(folder: Path, members: Iterable[str]) -> None:
    with files.replacing(folder / DEPARTED) as scratch:
        scratch.write_text("".join(f"{member}\n" for member in sorted(members)), encoding="utf-8")


def withdraw(folder: Path) -> bool:
    """Mark the site as gone, and wait until its node has seen the mark and ended. False if none was running."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            running = False
        except OSError:
            running = True
        (folder / LEFT).touch()
        fcntl.lockf(lock, fcntl.LOCK_EX)
    return running
