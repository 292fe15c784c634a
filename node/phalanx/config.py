"""The run file's schema. `phalanx.runfile` reads a file into it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

MAX_NODES = 1000


def _beside_run_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    return folder / path.expanduser()


def check_name(name: str) -> str:
    """Names become file names, so they hold nothing that a path or a shell would interpret."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError("a name is 1 to 63 letters, digits, '.', '_' or '-', and starts with one of the first two")
    return name


def check_address(address: str) -> str:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("an address looks like host:port or [::1]:port, with a port from 1 to 65535")
    return address


Name = Annotated[str, AfterValidator(check_name)]
Address = Annotated[str, AfterValidator(check_address)]
LocalPath = Annotated[Path, Field(strict=False), AfterValidator(_beside_run_file)]
Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Edge = Annotated[list[str | int], Field(min_length=2, max_length=2)]
Phase = Literal["step", "send", "wait", "mix"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Column(Section):
    """A categorical column lists its `categories`. Any other is a number."""

    categories: list[str] | None = Field(default=None, min_length=1)
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    missing: bool = False


class Schema(Section):
    label: Column
    columns: dict[str, Column] = Field(min_length=1)


class TaskSection(Section):
    name: str = "digits"
    model: Literal["logistic", "mlp", "cnn"] = "logistic"
    data: LocalPath | None = None
    partition: Literal["iid", "sorted", "shards", "dirichlet"] = "iid"
    alpha: float = Field(default=0.3, gt=0)
    options: dict[str, Any] = {}
    label: str | None = None
    target: Literal["class", "number"] | None = None
    ignore: list[str] = []
    decimal: Literal[".", ","] | None = None
    table: Schema | None = Field(default=None, alias="schema")


class Network(Section):
    topology: str | list[Edge] = "complete"
    nodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    p: float = Field(default=0.5, gt=0, le=1)
    degree: Count = 4
    codec: Literal["int8", "float32"] = "int8"
    wait: Literal["adaptive", "all"] = "adaptive"
    round_timeout: Seconds | None = None
    patience: Seconds = 600.0
    lost_after_rounds: Count = 10
    lost_after_seconds: Seconds = 30.0
    use_proxy: bool = False


class Training(Section):
    algorithm: Literal["dsgd", "dfedavgm", "adpsgd", "djam", "fsr"] = "dsgd"
    lr: float = Field(default=0.1, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    batch_size: Count = 32
    local_steps: Count | None = None
    coupling: float = Field(default=1.0, gt=0)
    mixing_rounds: int | None = Field(default=None, ge=0)
    evaluate_every: Count | None = None
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    compare_alone: bool = False


class Aggregation(Section):
    rule: str = "rtc+"
    delta_max: float | None = Field(default=None, ge=0, lt=1)
    raise_delta: bool = False
    pre: Literal["nnm", "bucketing"] | None = None


class FillIn(Section):
    method: Literal["prototype", "will", "ibe", "dlg", "cpl", "random", "last", "drop"] = "prototype"
    memory_mb: float = Field(default=256.0, ge=0)


class Privacy(Section):
    noise_multiplier: float = Field(default=1.0, gt=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    delta: float = Field(default=1e-5, gt=0, lt=1)


class Checkpoints(Section):
    every: Count | None = None


class Attack(Section):
    kind: str = "none"
    nodes: int = Field(default=1, ge=0)
    strength: float = Field(default=1.0, ge=0)
    noise: float = Field(default=0.0, ge=0)


class Fault(Section):
    kind: Literal["kill", "restart", "freeze", "slow", "partition"]
    node: Name | None = None
    nodes: list[Name] = []
    round: int = Field(ge=0)
    phase: Phase = "step"
    rounds: Count | None = None
    seconds: Seconds | None = None
    factor: float = Field(default=10.0, ge=1)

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


class Peer(Section):
    name: Name
    certificate: LocalPath
    address: Address | None = None
    fill_in: bool = True


class Run(Section):
    name: Name = "phalanx"
    seed: int = Field(default=0, ge=0, lt=2**32)
    rounds: int = Field(default=300, ge=1, lt=2**48)
    revision: int = Field(default=0, ge=0, lt=2**32)
    task: TaskSection = TaskSection()
    network: Network = Network()
    training: Training = Training()
    aggregation: Aggregation = Aggregation()
    fill_in: FillIn = FillIn()
    privacy: Privacy | None = None
    checkpoint: Checkpoints = Checkpoints()
    attack: Attack = Attack()
    faults: list[Fault] = []
    peers: list[Peer] = Field(default=[], max_length=MAX_NODES)

    _on_site: bool = False

    @property
    def on_site(self) -> bool:
        """Whether this is one site's view of the run, in which a data file is all its own."""
        return self._on_site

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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        members = self.members
        folded = [name.lower() for name in members]
        if twice := [name for name in members if folded.count(name.lower()) > 1]:
            raise ValueError(f"two [[peers]] are named {twice[0]!r}")
        if self.peers and self.network.nodes not in (None, len(members)):
            raise ValueError(f"network.nodes is {self.network.nodes}, but {len(members)} [[peers]] are listed")
        if self.privacy and (
            self.training.algorithm != "dsgd" or self.fill_in.method == "will" or self.aggregation.raise_delta
        ):
            raise ValueError("[privacy] needs the dsgd algorithm, and rules out a will and raise_delta")
        if not self.honest:
            raise ValueError(f"attack.nodes is {self.attack.nodes}, which leaves no honest node")
        for fault in self.faults:
            if strangers := [name for name in fault.targets if name not in members]:
                raise ValueError(f"a fault names {strangers[0]!r}, but the nodes are {members[0]} to {members[-1]}")
            if fault.round >= self.rounds:
                raise ValueError(f"a fault at round {fault.round} would never strike: rounds is {self.rounds}")
            if fault.kind == "partition" and set(fault.nodes) == set(members):
                raise ValueError("a partition lists the nodes of one side, not all of them")
        return self


def name_order(name: str) -> tuple[str, str]:
    """A sort key under which digits compare as numbers."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(64), name), name
