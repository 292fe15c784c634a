"""How commands on a site's machine find its running node: a lock and two small files in its folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from phalanx.errors import PhalanxError

LOCK, LEFT, STATUS = ".lock", "left", "status.json"


def home(run_file: Path) -> Path:
    """Where the folders of a run file's sites are, unless --out says otherwise."""
    return run_file.parent / "runs" / run_file.stem


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Be the one node that uses `folder`. The lock goes with the process, however it ends."""
    if has_left(folder):
        raise PhalanxError(f"this site has left the run; delete {folder / LEFT} to take part again")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise PhalanxError(f"another node is already running in {folder}") from None
        yield


def has_left(folder: Path) -> bool:
    return (folder / LEFT).exists()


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
