"""One site's view of a run: the shared run file, plus what stays out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from phalanx.errors import PhalanxError, unknown
from phalanx.run import runfile
from phalanx.run.config import Run
from phalanx.run.fields import check_address
from phalanx.run.roster import PeerEntry, RelayEntry
from phalanx.store import lock
from phalanx.transport import channels, identity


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
    return _place(run_file, run, peers[name], key, folder, listen)


def load_relay(
    run_file: Path, name: str, overrides: Sequence[str] = (), key: Path | None = None, listen: str | None = None
) -> Site:
    run = runfile.load(run_file, overrides)
    relays = {relay.name: relay for relay in run.relays}
    if not relays or not run.peers:
        raise PhalanxError(f"{run_file} needs [[relays]] and [[peers]]; a member with an address relays by itself")
    if name not in relays:
        raise unknown("relay", name, relays)
    return _place(run_file, run, relays[name], key, None, listen)


def _place(
    run_file: Path, run: Run, entry: PeerEntry | RelayEntry, key: Path | None, folder: Path | None, listen: str | None
) -> Site:
    try:
        listen = check_address(listen) if listen else entry.address and channels.where_to_listen(entry.address)
    except ValueError as error:
        raise PhalanxError(f"--listen {listen}: {error}") from None
    own = identity.load(run, entry.name, key or identity.find_key(run_file, entry))
    return Site(run, own, folder or lock.home(run_file) / entry.name, listen)
