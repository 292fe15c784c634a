"""What happened in a run, gathered from the files in its folder."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from phalanx.errors import PhalanxError
from phalanx_cluster.report import answers

Line = dict[str, Any]


@dataclass
class Story:
    name: str
    summary: Line
    """Empty for a single site's folder."""
    metrics: list[Line]
    events: list[Line]
    outcome: answers.Outcome

    @property
    def last_round(self) -> int:
        return int(max([1, *(line["round"] for line in self.metrics)]))

    @property
    def final(self) -> dict[str, Line]:
        """Each honest node's last evaluation."""
        return {line["node"]: line for line in self.metrics}

    @property
    def graph(self) -> dict[str, list[str]]:
        edges: dict[str, list[str]] = self.summary.get("graph") or {
            node: list(line["say"]) for node, line in self.final.items()
        }
        return edges

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys([*self.graph, *(name for others in self.graph.values() for name in others)]))

    def curve(self, key: str) -> list[tuple[int, float, float, float]]:
        """By round: the mean, the least and the greatest over the honest nodes."""
        by_round = defaultdict(list)
        for line in self.metrics:
            if line.get(key) is not None:
                by_round[line["round"]].append(line[key])
        return [(round, fmean(each), min(each), max(each)) for round, each in sorted(by_round.items())]

    def spans(self, peer: str, begins: str, ends: str) -> list[tuple[int, int]]:
        """The stretches of rounds in which at least one node held this view of `peer`."""
        holders: set[str] = set()
        spans: list[tuple[int, int]] = []
        for event in self.events:
            if event["peer"] == peer and event["kind"] == begins:
                spans += [(event["round"], self.last_round)] * (not holders)
                holders.add(event["node"])
            elif event["peer"] == peer and event["kind"] == ends and event["node"] in holders:
                holders.remove(event["node"])
                if not holders:
                    spans[-1] = spans[-1][0], event["round"]
        return spans

    def holders(self, begins: str, ends: str) -> dict[str, list[Line]]:
        """For each peer, the events of the nodes that held this view of it at the end."""
        latest = {(event["peer"], event["node"]): event for event in self.events if event["kind"] in (begins, ends)}
        held = defaultdict(list)
        for (peer, _), event in latest.items():
            if event["kind"] == begins:
                held[peer].append(event)
        return held

    @property
    def findings(self) -> list[tuple[str, str]]:
        """What a reader should see first, each with its kind."""
        found = [
            ("liar", f"{peer} was distrusted by {len(events)} of its neighbours, from round {events[0]['round']}.")
            for peer, events in self.holders("distrusted", "trusted").items()
        ]
        agents = self.holders("agent-started", "agent-retired")
        for peer, events in self.holders("lost", "returned").items():
            agent = agents[peer][-1] if peer in agents else None
            sequel = (
                f"A virtual agent at {agent['node']} stood in from round {agent['round']}."
                if agent
                else "It was dropped."
            )
            found.append(("death", f"{peer} was lost at round {events[0]['round']}. {sequel}"))
        return found


def read(folder: Path) -> Story:
    """`folder` is a cluster's, a simulation's or one site's."""
    path = folder / "summary.json"
    try:
        summary = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise PhalanxError(f"{path} is damaged") from None
    liars = set(summary.get("attackers", ()))
    metrics = [line for line in _lines(folder, "metrics.jsonl") if line["node"] not in liars]
    events = [line for line in summary.get("events") or _lines(folder, "events.jsonl") if line["node"] not in liars]
    if not metrics:
        raise PhalanxError(f"{folder} holds no run's metrics")
    return Story(folder.resolve().name, summary, metrics, events, answers.read(folder, summary))


def _lines(folder: Path, name: str) -> list[Line]:
    lines = []
    for path in [*folder.glob(name), *sorted(folder.glob(f"*/{name}"))]:
        for text in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                lines.append(json.loads(text))
    return sorted(lines, key=lambda line: line["round"])
