"""`phalanx check`: find what would go wrong before a run does."""

import asyncio
import math
from collections.abc import Iterator

import grpc

from phalanx import tasks
from phalanx.daemon.site import Site
from phalanx.errors import PhalanxError, Violation
from phalanx.learning import algorithms
from phalanx.learning.evaluation import evaluate
from phalanx.learning.learner import Learner
from phalanx.protocol import handshake
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.transport import channels
from phalanx.transport.links import knock
from phalanx.v1 import peer_pb2 as pb

PROBE_SECONDS = 4.0


def learner(run: Run, name: str) -> Learner:
    return algorithms.create(tasks.build(run, name), run.training, (run.seed, run.members.index(name)), run.privacy)


def dry_step(learner: Learner, name: str) -> str:
    """Take one step and evaluate one batch. Nothing is sent or saved."""
    if not learner.step():
        cause = "gradient" if math.isfinite(learner.loss) else "loss"
        raise PhalanxError(f"{name}: the {cause} of the first batch is not finite; look for NaN in the data")
    tested = "no test data" if evaluate(learner, limit=1).loss is None else "the test data works"
    return f"{name}: {len(learner.model):,} values to exchange, first loss {learner.loss:.4g}, {tested}"


def tasks_agree(run: Run) -> Iterator[str]:
    """Dry steps for every node of a run on this machine."""
    first = None
    for name in run.honest:
        each = learner(run, name)
        hello = pb.Hello(layout=each.layout(), initial_model=each.flat.fingerprint())
        if reason := handshake.mismatch(first := first or hello, hello):
            raise PhalanxError(f"{name} cannot train with {run.honest[0]}: {reason}")
        yield dry_step(each, name)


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
