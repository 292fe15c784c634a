"""`phalanx check`: find what would go wrong before a run does."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import grpc

from phalanx.commands.dry_run import rehearse, stage
from phalanx.daemon.site import Site
from phalanx.errors import Violation
from phalanx.learning.learner import Learner
from phalanx.protocol import forecast, handshake
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store.folder import reseeds
from phalanx.store.telemetry import duration
from phalanx.training.same_start import SameStart
from phalanx.training.trainer import make_learner
from phalanx.transport import channels
from phalanx.transport.links import knock
from phalanx.v1 import peer_pb2 as pb

PROBE_SECONDS = 4.0
TIMED_ROUNDS, TIMED_SECONDS = 30, 2.0


def learner(run: Run, name: str, folder: Path | None = None) -> Learner:
    with stage(name, "building the task", "call its function in plain Python for the whole traceback"):
        return make_learner(run, name, reseed=reseeds(folder))


def tasks_agree(run: Run) -> Iterator[str]:
    """Rehearsals for every node of a run on this machine."""
    start = SameStart()
    for name in run.honest:
        each = learner(run, name)
        start.require(name, each)
        yield from rehearse(run, each, name)


def time_needed(run: Run, learner: Learner, link: forecast.Link) -> str:
    """From a few steps on this machine, which every site's is taken to be like."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < TIMED_ROUNDS and sum(times) < TIMED_SECONDS):
        began = time.perf_counter()
        learner.step(len(times))
        times.append(time.perf_counter() - began)
    step, graph = median(times) / learner.steps, topology.build(run)
    seconds, choice = forecast.estimate(run, graph, len(learner.model), step, learner.steps, link)
    chosen = f", with {choice.local_steps} steps a round and {choice.codec}" if choice else ""
    return f"With steps of {1000 * step:.3g} ms and {link.megabits:g} Mbit/s it takes {duration(seconds)}{chosen}."


async def links(site: Site, hello: pb.Hello) -> dict[str, tuple[bool, str]]:
    """For each neighbour, whether all is well with its link as far as can be told from here, and in what way."""
    neighbours = topology.build(site.run).neighbours[site.identity.name]
    hello.probe = True
    return dict(zip(neighbours, await asyncio.gather(*(_probe(site, hello, name) for name in neighbours)), strict=True))


async def _probe(site: Site, hello: pb.Hello, member: str) -> tuple[bool, str]:
    addresses = {peer.name: peer.address for peer in site.run.peers}
    if not (address := addresses[member]):
        if addresses[site.identity.name]:
            return True, "it only dials, so check this link from its side"
        return False, "both sites are dial-only, and one of two neighbours needs an address"
    try:
        async with channels.dial(address, member, site.identity, site.run.network.use_proxy) as channel:
            reason = handshake.mismatch(hello, await knock(channel, hello, PROBE_SECONDS))
    except grpc.aio.AioRpcError as error:
        reason = channels.diagnose(error)[0]
    except Violation as violation:
        reason = str(violation)
    return not reason, f"{address}: {reason or 'reachable, with the same run and model'}"
