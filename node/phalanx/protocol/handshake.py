"""What two members compare before they exchange a model."""

import hashlib
import math
from collections.abc import Mapping
from itertools import zip_longest

from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.v1 import peer_pb2 as pb

PROTOCOL = 2


def hello(run: Run, graph: Topology, name: str, certificates: Mapping[str, bytes], own: pb.Hello) -> pb.Hello:
    """`own`, which describes the node's model and process, with what the run file says added."""
    members = [(member, certificates[member], graph.neighbours[member]) for member in run.members]
    whole = pb.Hello(
        protocol=PROTOCOL,
        run=run.name,
        seed=run.seed,
        revision=run.revision,
        refuses_fill_in=name in run.refusers,
        membership=hashlib.sha256(repr((members, sorted((graph.rows or {}).items()))).encode()).hexdigest(),
    )
    whole.MergeFrom(own)
    return whole


def mismatch(ours: pb.Hello, theirs: pb.Hello) -> str | None:
    """The first difference that keeps the two apart, in words."""
    if theirs.protocol != ours.protocol:
        older = "that site" if theirs.protocol < ours.protocol else "this site"
        return f"it speaks protocol version {theirs.protocol}, and this node {ours.protocol}; upgrade {older}"
    if theirs.run != ours.run:
        return f"its run's name is {theirs.run[:64]!r}, and ours is {ours.run!r}"
    if theirs.seed != ours.seed:
        return f"its seed is {theirs.seed}, and ours is {ours.seed}"
    if reason := _model_mismatch(ours, theirs):
        return reason
    if theirs.counts_steps != ours.counts_steps:
        return (
            "one of the two counts `steps`, and the other `rounds` or its own loop's; give `rounds` to mix with a loop"
        )
    if abs(theirs.revision - ours.revision) > 1:
        return f"its revision is {theirs.revision}, and ours is {ours.revision}; they may differ by one"
    if theirs.revision == ours.revision and theirs.membership != ours.membership:
        return "its run file has other peers, certificates, rows or edges under the same revision"
    return None


def _model_mismatch(ours: pb.Hello, theirs: pb.Hello) -> str | None:
    for one, other in zip_longest(ours.tensors, theirs.tensors, fillvalue="nothing"):
        if one != other:
            return (
                f"it has a different model: the layout has {other[:128]!r} in place of {one!r}; "
                "name what is each site's own in `local`"
            )
    if theirs.layout != ours.layout or len(theirs.initial_model) != len(ours.initial_model):
        return "it has a different model: the layout (which parameters are exchanged, or the CSV schema) differs"
    for name, own_sum, its_sum in zip_longest(ours.tensors, ours.initial_model, theirs.initial_model):
        if not math.isclose(own_sum, its_sum, rel_tol=1e-4, abs_tol=1e-3):
            return (
                f"its initial model differs in {name}; if that is each site's own, name it in `local`, "
                "or else call torch.manual_seed with one seed just before you make the model"
            )
    return None
