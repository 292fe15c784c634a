"""The run file's schema. `phalanx.run.runfile` reads a file into it, and docs/reference.md is made from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from statistics import median_low
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from phalanx.run import digest
from phalanx.run.fields import Codec, Count, Edge, Name, Phase, Seconds, Section, Size
from phalanx.run.roster import PeerEntry, RelayEntry
from phalanx.run.task_section import TaskSection

MAX_NODES = 1000
ROUNDS = 300
EVEN = 1.05


class Network(Section):
    topology: str | list[Edge] = "complete"
    """complete, ring, star, torus, regular, exponential, erdos-renyi, or edges such as [["a", "b"]]."""
    nodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    """Makes node-0, node-1 and so on, attackers included. Left out: 4, or the [[peers]]."""
    p: float = Field(default=0.5, gt=0, le=1)
    """erdos-renyi: the chance of each edge."""
    degree: Count = 4
    """regular: the neighbours of each node."""
    codec: Codec = "int8"
    """The bits for each value of a quantised change. float32 sends the exact model. With `steps` it is chosen."""
    wait: Literal["all", "adaptive"] = "all"
    """all waits for every live member. adaptive keeps the pace instead, at a cost in accuracy."""
    round_timeout: Seconds | None = None
    """The deadline in seconds. Left out, it is four typical rounds and at least 2 s."""
    patience: Seconds = 600.0
    """Seconds to wait for every member before starting, for a live one's frame, and for any when alone."""
    lost_after_rounds: Count = 10
    """A suspected peer is lost after this many rounds,"""
    lost_after_seconds: Seconds = 30.0
    """or this many seconds, whichever comes first."""
    use_proxy: bool = False
    """Whether links obey https_proxy and its kin."""


class Choice(Section):
    round: int = Field(ge=0)
    """The round from which it holds."""
    local_steps: Count
    """Steps per round."""
    codec: Codec
    """As in [network]."""


class Training(Section):
    algorithm: Literal["dsgd", "dfedavgm", "adpsgd", "djam", "fsr"] = "dsgd"
    """The local update."""
    lr: Size = Field(default=0.1, gt=0)
    """The learning rate."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """1 − α in Yang and Ghaderi. For dfedavgm, the heavy-ball coefficient."""
    weight_decay: Size = Field(default=0.0, ge=0)
    """Times the model, added to every gradient."""
    batch_size: Count = 32
    """Rows per step. A DataLoader keeps its own. Left out under `privacy.epsilon`, it is chosen for the budget."""
    local_steps: Count | None = None
    """Steps per round. Left out: 1 for dsgd and adpsgd, and 5 for the others. With `steps`, dsgd's are chosen."""
    cadence: list[Choice] = []
    """With `steps`: the choices that an earlier run's result.json records, to repeat them."""
    outer_momentum: float | None = Field(default=None, ge=0, lt=1)
    """Momentum across rounds; 0 for none. Left out: up to 0.9 with several local steps, while it helps."""
    share_moments: bool = True
    """Whether sites agree on the second moment of Adam and its kin, which skewed data needs."""
    coupling: Size = Field(default=1.0, gt=0)
    """djam and fsr: the weight of the penalty."""
    mixing_rounds: int | None = Field(default=None, ge=0, lt=2**32)
    """Rounds with no step after the last. Left out: 2 on a complete graph, and 10 to 100 on others."""
    evaluate_every: Count | None = None
    """Rounds, or with `steps` steps, between evaluations. Left out: a twentieth of the run."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    """auto, cpu, cuda or cuda:N."""
    compare_alone: bool | None = None
    """Also train each site by itself at the end, and report that score. Left out, a real site does for a csv task."""

    @property
    def fixed_local_steps(self) -> int | None:
        """None where they may be chosen."""
        return self.local_steps or {"dsgd": None, "adpsgd": 1}.get(self.algorithm, 5)


class Aggregation(Section):
    rule: str = "rtc+"
    """A rule's name, or "file.py:Class"."""
    delta_max: float | None = Field(default=None, ge=0, lt=1)
    """The weight around a node that liars may hold. Left out: a fifth of its edges, and at least one."""
    raise_delta: bool = False
    """Allow for one more liar whenever the training loss stalls early or rises, up to half the edges."""
    pre: Literal["nnm", "bucketing"] | None = None
    """A step that averages models in groups before the rule."""
    weights: Literal["rows", "equal"] = "rows"
    """How sites count. On separate machines `rows` are those that [[peers]] states, and without them all are equal."""


class FillIn(Section):
    method: Literal["prototype", "will", "ibe", "dlg", "cpl", "random", "last", "drop"] = "prototype"
    """What replaces a lost peer."""
    memory_mb: Size = Field(default=256.0, ge=0)
    """The most that a node spends on remembering its neighbours."""


class Privacy(Section):
    epsilon: float | None = Field(default=None, ge=0.05, le=50)
    """Each site's budget for the whole run. Phalanx finds the noise, and the batch size unless it is stated."""
    noise_multiplier: Size | None = Field(default=None, gt=0)
    """In place of `epsilon`: the noise, in units of the clipping norm. With neither it is 1."""
    max_grad_norm: Size | None = Field(default=None, gt=0)
    """What each row's gradient is clipped to. Left out, each site finds it as it trains, within its ε."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """The δ that goes with ε."""

    _rounds: int = ROUNDS
    _steps: int | None = None

    def steps(self, per_round: int) -> int:
        """The steps of the run, over which the budget is spread."""
        return self._steps or self._rounds * per_round

    def over(self, rounds: int, steps: int | None = None) -> Self:
        """For a run of so many rounds or, where rounds differ in length, of so many `steps`."""
        privacy = self.model_copy()
        privacy._rounds, privacy._steps = rounds, steps
        return privacy

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epsilon and self.noise_multiplier:
            raise ValueError("give `epsilon` or `noise_multiplier`, not both: each follows from the other")
        return self


class Telemetry(Section):
    tensorboard: bool = False
    """Also write TensorBoard files in each node's folder."""
    share_scores: bool | None = None
    """Whether a site tells the others its final scores. Left out: yes, unless under [privacy] or below 20 test rows."""


class Checkpoints(Section):
    every: Count | None = None
    """Rounds between checkpoints. Left out: every 5 s, or less often if writing would take over 2% of the time."""


class Attack(Section):
    kind: str = "none"
    """An attack's name, or "file.py:function". "none" ignores the other keys."""
    nodes: int = Field(default=1, ge=0)
    """How many attack. They are the last by name, and hold no share of the data."""
    strength: Size = Field(default=1.0, ge=0)
    """ε for ipm and dissensus, a multiple of z for alie, and a length for the others."""
    noise: Size = Field(default=0.0, ge=0)
    """The length of independent noise on each message, in median distances between honest nodes."""
    start: int | Literal["closing"] = 0
    """The round, or with `steps` the step, at which lying begins. A negative one counts back from the last, and
    "closing" is the mixing-only rounds. Whenever they do not lie, attackers train on a borrowed share of the data."""
    lasts: Count | None = None
    """For how many rounds or steps it goes on. Left out, to the end."""
    every: Count | None = None
    """It begins again after this many, so that it comes in bursts."""
    lag: int = Field(default=0, ge=0)
    """How many rounds old attackers claim that their models are, to be excused for them. Simulator only."""

    @model_validator(mode="after")
    def _bursts_have_pauses(self) -> Self:
        if self.every and (self.lasts or self.every) >= self.every:
            raise ValueError("attack.every needs a smaller attack.lasts, for the length of each burst")
        return self


class Fault(Section):
    kind: Literal["kill", "restart", "freeze", "slow", "partition"]
    """A restart is a kill that always ends."""
    node: Name | None = None
    """The node that it strikes."""
    nodes: list[Name] = []
    """partition: the nodes on one side."""
    round: int = Field(ge=0)
    """When it strikes."""
    phase: Phase = "step"
    """Where in that round. The last four are steps of the closing, whatever the round."""
    rounds: Count | None = None
    """Its duration in rounds. With neither this nor `seconds` it is permanent."""
    seconds: Seconds | None = None
    """Its duration in seconds. Not in the simulator."""
    factor: Size = Field(default=10.0, ge=1)
    """slow: how many times as long the node's rounds take."""

    @property
    def targets(self) -> list[str]:
        return [self.node] if self.node else self.nodes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "partition" and (self.node or not self.nodes):
            raise ValueError("a partition takes `nodes`, the list of nodes on one side")
        if self.kind != "partition" and (self.nodes or not self.node):
            raise ValueError(f"a {self.kind} fault takes one `node`")
        if self.rounds and self.seconds:
            raise ValueError("give the duration in `rounds` or in `seconds`, not both")
        if "factor" in self.model_fields_set and self.kind != "slow":
            raise ValueError("only a slow fault takes a `factor`")
        return self


class Run(Section):
    name: Name = "phalanx"
    """With the seed and the model's layout, the run's identity."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For the initial model, the graph, the partition and the batches."""
    steps: int | None = Field(default=None, ge=1, lt=2**40)
    """Local steps at each site, in place of `rounds`. Phalanx then chooses how often to exchange, and the codec."""
    rounds: int = Field(default=ROUNDS, ge=1, lt=2**48)
    """A site that has fewer than its neighbours stays with them, for up to ten times its own."""
    revision: int = Field(default=0, ge=0, lt=2**32)
    """Raise it by one with each change of peers, certificates or edges."""
    task: TaskSection = TaskSection()
    network: Network = Network()
    training: Training = Training()
    aggregation: Aggregation = Aggregation()
    fill_in: FillIn = FillIn()
    privacy: Privacy | None = None
    checkpoint: Checkpoints = Checkpoints()
    telemetry: Telemetry = Telemetry()
    attack: Attack = Attack()
    faults: list[Fault] = []
    peers: list[PeerEntry] = Field(default=[], max_length=MAX_NODES)
    relays: list[RelayEntry] = Field(default=[], max_length=MAX_NODES)

    _on_site: bool = False
    _counted: dict[str, int] | None = None
    _digest: str = ""

    @property
    def digest(self) -> str:
        """Of the settings that shape the model, as they were read. Those that are each site's own do not count."""
        return self._digest

    @property
    def on_site(self) -> bool:
        """Whether this is one site's view of the run, in which a data file is all its own."""
        return self._on_site

    @property
    def length(self) -> int:
        """In steps if the run file gives those, and otherwise in rounds."""
        return self.steps or self.rounds

    @property
    def unit(self) -> str:
        return "step" if self.steps else "round"

    @property
    def rows(self) -> dict[str, int] | None:
        """What each member weighs, or None if all weigh the same, as do the shares of an even split."""
        rows = {peer.name: peer.rows for peer in self.peers if peer.rows} or self._counted
        if not rows or self.aggregation.weights == "equal":
            return None
        return rows if max(rows.values()) > EVEN * min(rows.values()) else None

    def with_counted(self, counts: Mapping[str, int | None]) -> Self:
        """The run with the rows that a launcher found at its honest members. An attacker weighs as their median."""
        known = {name: count for name in self.honest if (count := counts.get(name))}
        run = self.model_copy()
        if len(known) == len(self.honest):
            run._counted = dict.fromkeys(self.members, median_low(known.values())) | known
        return run

    @property
    def refusers(self) -> set[str]:
        """The members that want no agent."""
        return {peer.name for peer in self.peers if not peer.fill_in}

    def with_peers(self, peers: list[PeerEntry]) -> Self:
        """The run as a launcher places it. Members keep their rows, and their refusal of fill-in."""
        terms = {peer.name: {"fill_in": peer.fill_in, "rows": peer.rows} for peer in self.peers}
        return self.model_copy(update={"peers": [peer.model_copy(update=terms.get(peer.name)) for peer in peers]})

    def at_site(self, data: Path | None) -> Self:
        run = self.model_copy(update={"task": self.task.model_copy(update={"data": data})} if data else {})
        run._on_site = True
        return run

    @property
    def members(self) -> list[str]:
        """Every node's name, in the one order that all sites derive: node-2 comes before node-10."""
        if not self.peers:
            return [f"node-{index}" for index in range(self.network.nodes or 4)]
        return sorted((peer.name for peer in self.peers), key=name_order)

    @property
    def honest(self) -> list[str]:
        """The members that hold data: all but the attackers, who come last."""
        attackers = 0 if self.attack.kind == "none" else self.attack.nodes
        return self.members[: max(0, len(self.members) - attackers)]

    @field_validator("privacy")
    @classmethod
    def _spread_over_the_run(cls, privacy: Privacy | None, info: ValidationInfo) -> Privacy | None:
        return privacy and privacy.over(info.data.get("rounds", ROUNDS), info.data.get("steps"))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        members = self.members
        folded = [name.lower() for name in members]
        if twice := [name for name in members if folded.count(name.lower()) > 1]:
            raise ValueError(f"two [[peers]] are named {twice[0]!r}")
        if self.peers and self.network.nodes not in (None, len(members)):
            raise ValueError(f"network.nodes is {self.network.nodes}, but {len(members)} [[peers]] are listed")
        if 0 < len(unweighed := [peer.name for peer in self.peers if not peer.rows]) < len(self.peers):
            raise ValueError(f"give `rows` for all [[peers]] or for none; {unweighed[0]} has none")
        if self.privacy and (
            self.training.algorithm != "dsgd" or self.fill_in.method == "will" or self.aggregation.raise_delta
        ):
            raise ValueError("[privacy] needs the dsgd algorithm, and rules out a will and raise_delta")
        if self.steps and "rounds" in self.model_fields_set:
            raise ValueError("give `steps` or `rounds`, not both")
        if self.training.cadence and not self.steps:
            raise ValueError("training.cadence needs `steps`")
        if not self.honest:
            raise ValueError(f"attack.nodes is {self.attack.nodes}, which leaves no honest node")
        for fault in self.faults:
            if strangers := [name for name in fault.targets if name not in members]:
                raise ValueError(f"a fault names {strangers[0]!r}, but the nodes are {members[0]} to {members[-1]}")
            if fault.round >= self.length:
                raise ValueError(f"a fault at round {fault.round} would never strike: {self.unit}s is {self.length}")
            if fault.kind == "partition" and set(fault.nodes) == set(members):
                raise ValueError("a partition lists the nodes of one side, not all of them")
        self._digest = digest.of(self.model_dump(exclude_defaults=True), members)
        return self


def name_order(name: str) -> tuple[str, str]:
    """A sort key under which digits compare as numbers."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(64), name), name
