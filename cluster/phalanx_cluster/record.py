"""What is known about a run of many nodes, and its summary."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.protocol.work import Event
from phalanx.run import topology
from phalanx.run.config import Fault, Run
from phalanx.store import files
from phalanx.store.results import Result


@dataclass
class NodeRecord:
    state: str = "starting"
    """Then "training", "waiting" or "frozen"; and at last "finished", "stopped", "killed" or "failed"."""
    round: int = 0
    accuracy: float | None = None
    result: Result | None = None
    done: int = 0
    """In the unit of `Run.length`."""


@dataclass
class Record:
    run: Run
    nodes: dict[str, NodeRecord] = field(init=False)
    events: list[dict[str, Any]] = field(default_factory=list)
    faults: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    startup_seconds: float | None = None
    seconds_left: float | None = None

    def __post_init__(self) -> None:
        self.nodes = {name: NodeRecord() for name in self.run.members}

    def add_event(self, node: str, event: Event) -> None:
        self.events.append({"round": event.round, "node": node, **asdict(event)})

    def add_metrics(self, node: str, values: dict[str, Any]) -> None:
        self.nodes[node].accuracy = values["accuracy"]
        self.metrics.append({"node": node, **values})

    def write(self, folder: Path) -> None:
        files.write_json(folder / "summary.json", self.summary())

    def add_fault(self, fault: Fault, round: int) -> None:
        self.faults.append({"kind": fault.kind, "nodes": fault.targets, "round": round, "phase": fault.phase})

    def add_result(self, node: str, result: Result) -> None:
        # A stranded node has a sound model, and nothing but the faults around it cut its run short.
        state = "stopped" if result.state == "stopped" else "finished"
        self.nodes[node] = NodeRecord(state, result.round, result.score.accuracy, result, result.steps or result.round)

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json, which docs/quick-start.md describes."""
        finished = {
            name: node.result
            for name in self.run.honest
            if (node := self.nodes[name]).state == "finished" and node.result
        }
        accuracies = [result.score.accuracy for result in finished.values() if result.score.accuracy is not None]
        faulty = {name for fault in self.run.faults for name in fault.targets}
        paces = [result.rounds_per_second for result in finished.values()]
        longest = [result.longest_round_seconds for name, result in finished.items() if name not in faulty]
        return {
            "accuracy": {"mean": fmean(accuracies), "min": min(accuracies)} if accuracies else None,
            "rounds_per_second": min(filter(None, paces), default=None),
            "longest_round_seconds": max(filter(None, longest), default=None),
            "startup_seconds": self.startup_seconds,
            "nodes": {name: _describe(node) for name, node in self.nodes.items()},
            "events": sorted(self.events, key=lambda event: event["round"]),
            "faults": self.faults,
            "disagreement": max(filter(None, (result.disagreement for result in finished.values())), default=None),
            "rounds": max(node.round for node in self.nodes.values()) if self.run.steps else self.run.rounds,
            "steps": self.run.steps,
            "seconds": max(filter(None, (result.seconds for result in finished.values())), default=None),
            "cadence": next((result.cadence for result in finished.values()), []),
            "attackers": self.run.members[len(self.run.honest) :],
            "graph": topology.build(self.run).neighbours,
        }


def _describe(node: NodeRecord) -> dict[str, Any]:
    entry = {"state": node.state, "round": node.round, "accuracy": None}
    if node.result:
        result = asdict(node.result)
        score = result.pop("score")
        entry = result | score | {"state": node.state}
    return entry


def claim(folder: Path, resume: bool) -> None:
    """Make sure that `folder` exists, and that a new run would overwrite nothing in it."""
    try:
        used = folder.is_dir() and any(folder.iterdir())
        if used and not resume:
            raise PhalanxError(f"{folder} is not empty; choose another --out, or add --resume to go on with its run")
        if resume and not any(folder.glob("*/checkpoints")):
            raise PhalanxError(f"{folder} holds no checkpoint to resume from")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PhalanxError(f"cannot use {folder} for results: {error.strerror}") from None
