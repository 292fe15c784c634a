"""What passes between the protocol and those who do its I/O and its computing. All of it is plain values."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from phalanx.protocol.messages import Frame, Want
from phalanx.protocol.statements import Scores, Signed
from phalanx.run.config import Choice

ENDLESS = 2**47
"""Stands for a number of rounds that is not yet known."""


@dataclass(frozen=True)
class Event:
    """Something that this node observed, about `peer` or about itself."""

    round: int
    kind: str
    peer: str | None
    reason: str


# From the worker


class Parcel(NamedTuple):
    """A frame as the messages that carry it."""

    sender: str
    sequence: int
    full: bool
    messages: list[bytes]
    only: str | None = None
    """The one member that gets it, for attacks that tell each link something else."""
    from_initial: bool = False
    """Whether it is a change from the initial model, and so is full only for a member with the very same bits."""


class Offer(NamedTuple):
    """The worker's answer to a Step."""

    parcels: list[Parcel]
    unfit: frozenset[str]
    """The neighbours that the rule distrusts, or that may have no agent for some other reason."""
    liars: int
    """How many neighbours the rule allows to be lying."""
    step_seconds: float = 0.0
    """For each local step."""
    work_seconds: float = 0.0
    """For encoding this round's frames and for mixing the last round's."""
    diverged: bool = False
    """Whether the site's own steps keep blowing up."""
    agents: frozenset[str] = frozenset()
    """The peers whose agents run here, or are being made."""


class Holding(NamedTuple):
    """The model with which a site enters the closing, as digests."""

    model: str
    frozen: str
    extras: frozenset[str]


# To the worker


class Step(NamedTuple):
    """Take this round's step, and answer with an Offer."""

    round: int
    trains: bool
    """If not, the node sends its model as it is."""
    horizon: int
    """The first round in which, as far as this node knows, nobody trains."""
    duties: frozenset[str] = frozenset()
    """The lost peers whose agents this node should host."""
    planned: int = ENDLESS
    """From this round on, the learning rate stays as it was in the round before."""
    local_steps: int | None = None
    """The steps of this round. None leaves it to the run file or the algorithm."""
    stretch: float = 1.0
    """A slower site takes fewer steps, and multiplies its change by this so that its data counts no less."""
    position: int | None = None
    """The steps before this round. If given, a task's schedule is asked about each step instead of each round."""
    codec: str | None = None
    """None leaves it to the run file."""
    choice: Choice | None = None
    """The cadence, if it is new in this round."""
    longest_loop: int = 0
    """The most steps that a trusted member's own loop has said it will take."""


class Decision(NamedTuple):
    """End the round by mixing."""

    frames: list[Frame]
    """To be applied to their senders' replicas first, in this order."""
    lags: dict[str, int]
    """The senders whose replicas are then fit to mix, and by how many rounds each is behind this node."""
    virtual: dict[str, str]
    """Those of them that are virtual agents, with their hosts."""
    leaders: list[str]
    """If there are any, this node has fallen behind them, and adopts their model instead of mixing."""
    next: Step | None
    """None after the last round."""


class Ending(NamedTuple):
    """There will be no further Decision. A node is "stranded" when it has nobody left to train with."""

    state: Literal["finished", "stranded", "stopped", "refused", "diverged"]
    reason: str


class Apply(NamedTuple):
    """Apply these frames now, to make room for later ones. Answer with `Core.applied`."""

    frames: list[Frame]


class Encode(NamedTuple):
    """Encode `sender`'s latest half-step for one link, whole or as a change. Answer with `Core.supply`."""

    member: str
    sender: str
    whole: bool
    ticket: int


class Fork(NamedTuple):
    """This link lags. Keep the replica that it will have, so that a later Encode can be one change to it."""

    member: str
    sender: str


class Release(NamedTuple):
    """The link has closed, so its forks are of no more use."""

    member: str


class Exclude(NamedTuple):
    """Never fill in for `peer`, and erase what is remembered of it."""

    peer: str


class Inherit(NamedTuple):
    peer: str
    will: bytes


class Lend(NamedTuple):
    """A member asks for a model that this site has voted for. Answer with `Handover.lend`."""

    member: str
    want: Want


class Inspect(NamedTuple):
    """Check a model that a member has sent. Answer with `Closing.inspected`.

    A `candidate` must be close to the site's own. Anything else is a file that others have signed.
    """

    model: str
    data: bytes
    candidate: bool


class Settle(NamedTuple):
    """Take this model, and put these extras in its file. Answer with `Closing.seal`."""

    model: str
    extras: frozenset[str]


class Sealed(NamedTuple):
    """This is the site's model file, and who has signed it. Answer by posting the site's scores."""

    file: bytes | None
    seals: list[Signed]


class Over(NamedTuple):
    """The closing's last order."""

    scores: dict[str, Scores]


Chore = Apply | Encode | Fork | Release | Exclude | Inherit | Lend
Turn = Step | Decision | Ending | Inspect | Settle | Sealed | Over
Order = Turn | Chore


@dataclass(slots=True)
class Work:
    """One batch: all that the caller must do because of what it has told the protocol since the last."""

    orders: list[Order] = field(default_factory=list)
    """For the worker, which must carry them out in this order."""
    events: list[Event] = field(default_factory=list)
    dial: list[str] = field(default_factory=list)
    """Members with which to keep a link from now on."""
    flush: set[str] = field(default_factory=set)
    """Links for which `Core.transmit` may have something."""
    close: dict[str, str] = field(default_factory=dict)
    """Links to close, with the reason."""
    departed: frozenset[str] | None = None
    """If it has changed: the members that have withdrawn, which a restart must not forget."""
    overdue: list[str] | None = None
    """The members that this node has been waiting for so long that its operator should be told."""
