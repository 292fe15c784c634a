"""`phalanx leave`: withdrawing a site for good."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from phalanx.daemon.site import Site
from phalanx.errors import PhalanxError
from phalanx.run import topology
from phalanx.store import lock, results
from phalanx.transport import leaving

MARKS = (lock.LOCK, "checkpoints")
"""Either shows that a folder is a node's."""


def leave(site: Site) -> tuple[bool, dict[str, str], list[str]]:
    """Stop the site's node if it runs, and tell the neighbours.

    Returns whether it ran, who was not reached, and who need not be: a site erases its memory as it ends with a model.
    """
    was_running, neighbours = lock.withdraw(site.folder), topology.build(site.run).neighbours[site.identity.name]
    unreached = asyncio.run(leaving.tell(site.run, site.identity, site.listen, neighbours))
    result = results.finished(site.folder, site.run)
    over = [name for name in unreached if result and name in result.signers]
    return was_running, {name: cause for name, cause in unreached.items() if name not in over}, over


def forget(place: Path) -> Iterator[Path]:
    """Erase the memory of the node, or of each of the nodes, in `place`."""
    folders = [each for each in (place, *sorted(place.glob("*/"))) if any((each / name).exists() for name in MARKS)]
    if not folders:
        raise PhalanxError(f"no node has run in {place}")
    for folder in folders:
        with lock.exclusive(folder):
            lock.erase_memory(folder)
        yield folder
