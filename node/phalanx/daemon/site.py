"""One site's view of a run: the shared run file, plus what stays out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from phalanx.errors import PhalanxError, unknown
from phalanx.run import runfile
from phalanx.run.config import Run
from phalanx.run.fields import check_address
from phalanx.store import lock
from phalanx.transport import identity


@dataclass(frozen=True)
class Site:
    run: Run
    identity: identity.Identity
    folder: Path
    listen: str | None


def load(
    run_file: Path,
    name: str,
    overrides: Sequence[str] = (),
    key: Path | None = None,
    folder: Path | None = None,
    listen: str | None = None,
    data: Path | None = None,
) -> Site:
    run = runfile.load(run_file, overrides).at_site(data)
    peers = {peer.name: peer for peer in run.peers}
    if not peers:
        raise PhalanxError(f"{run_file} lists no [[peers]]; add them, or use `phalanx cluster` on one machine")
    if name not in peers:
        raise unknown("peer", name, peers)
    if run.faults or run.attack.kind != "none":
        raise PhalanxError(f"{run_file} has [[faults]] or an [attack], which are not for real sites")
    try:
        listen = check_address(listen) if listen else peers[name].address
    except ValueError as error:
        raise PhalanxError(f"--listen {listen}: {error}") from None
    return Site(
        run,
        identity.load(run, name, key or identity.find_key(run_file, peers[name])),
        folder or lock.home(run_file) / name,
        listen,
    )
