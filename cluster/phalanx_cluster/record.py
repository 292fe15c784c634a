"""What is known about a run of many nodes, and its summary."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.protocol.statements import Scores
from phalanx.protocol.work import Event
from phalanx.run import topology
from phalanx.run.config import Fault, Run
from phalanx.store import files, results, scores
from phalanx.store.results import Result
from phalanx.store.verdict import Judgement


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
        # Its verdict says whether it has a model.
        state = "stopped" if result.state == "stopped" else "finished"
        self.nodes[node] = NodeRecord(state, result.round, result.score.accuracy, result, result.steps or result.round)

    def holders(self) -> dict[str, Result]:
        """The honest nodes that hold the model that most of them hold."""
        models = [each.model for each in self._finished().values() if each.model]
        commonest = max(models, key=models.count, default="")
        return {name: each for name, each in self._finished().items() if each.model == commonest}

    def judge(self) -> Judgement:
        finished, holders = self._finished(), self.holders()
        if not holders:
            findings = [finding for each in finished.values() for finding in each.findings]
            return Judgement("failed", list(dict.fromkeys(findings)) or ["No honest node reached the end."])
        others = [name for name, each in finished.items() if each.model and name not in holders]
        if len(others) >= len(holders):
            return Judgement(
                "failed", [f"The run split: {', '.join(holders)} hold one model, and {', '.join(others)} another."]
            )
        # The launcher also has the scores that sites keep from each other.
        first = next(iter(holders.values()))
        objection = scores.objection(scores.pool(self.site_scores().values()), first.classes)
        findings = [
            *filter(None, [objection]),
            *max((each.findings[each.useless :] for each in holders.values()), key=len),
        ]
        return Judgement("partial" if findings else "complete", findings)

    def site_scores(self) -> dict[str, Scores]:
        return {name: scores.of(each.score) for name, each in self.holders().items()}

    def exit_status(self) -> int:
        """A run that its attack or its faults have ruined is an experiment's result."""
        return int(self.judge().verdict == "failed" and not self.faults and self.run.honest == self.run.members)

    def _finished(self) -> dict[str, Result]:
        nodes = {name: self.nodes[name] for name in self.run.honest}
        return {name: node.result for name, node in nodes.items() if node.state == "finished" and node.result}

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json, which docs/quick-start.md describes."""
        finished, holders, judgement = self._finished(), self.holders(), self.judge()
        accuracies = [result.score.accuracy for result in finished.values() if result.score.accuracy is not None]
        pooled, whole = (
            scores.pool(scores.of(each.score) for each in finished.values()),
            scores.pool(self.site_scores().values()),
        )
        unjudged = not any(each.verdict for each in finished.values()) and any(
            each.result for each in self.nodes.values()
        )
        faulty = {name for fault in self.run.faults for name in fault.targets}
        paces = [result.rounds_per_second for result in finished.values()]
        longest = [result.longest_round_seconds for name, result in finished.items() if name not in faulty]
        return {
            "verdict": None if unjudged else judgement.verdict,
            "findings": [] if unjudged else judgement.findings,
            "model": next((each.model for each in holders.values()), None),
            "holders": list(holders),
            "accuracy": {"mean": pooled.accuracy, "min": min(accuracies)} if pooled and accuracies else None,
            "overall": whole and whole.model_dump(),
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
        result = results.as_json(node.result)
        del result["sites"], result["overall"]
        score = result.pop("score")
        entry = result | score | {"state": node.state}
    return entry


def claim(folder: Path, resume: bool, resumable: bool = True) -> None:
    """Make sure that `folder` exists, and that a new run would overwrite nothing in it."""
    try:
        used = folder.is_dir() and any(folder.iterdir())
        if used and not resume:
            advice = ", or add --resume to go on with its run" if resumable else ""
            raise PhalanxError(f"{folder} is not empty; choose another --out{advice}")
        if resume and not any(folder.glob("*/checkpoints")):
            raise PhalanxError(f"{folder} holds no checkpoint to resume from")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PhalanxError(f"cannot use {folder} for results: {error.strerror}") from None
