"""`phalanx status`: what the nodes in a folder are doing. It reads their status files, and needs no key."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from phalanx.errors import PhalanxError
from phalanx.protocol.statements import Scores
from phalanx.store import lock, scores, wording
from phalanx.store.telemetry import duration

STALE_SECONDS = 10.0
RUNNING = ("starting", "training", "alone", "closing")
COLOURS = {"alive": "green", "suspected": "yellow", "lost": "red", "stalled": "red"}
COLOURS |= {"complete": "green", "partial": "yellow", "failed": "red"}


def read(folder: Path) -> list[dict[str, Any]]:
    nodes = []
    for path in [*folder.glob(lock.STATUS), *sorted(folder.glob(f"*/{lock.STATUS}"))]:
        # A power cut can leave the file empty, because it is never synced.
        with contextlib.suppress(ValueError):
            nodes.append(json.loads(path.read_bytes()))
            if nodes[-1]["state"] in RUNNING and time.time() - path.stat().st_mtime > STALE_SECONDS:
                nodes[-1]["state"] = "not running"
    if not nodes:
        raise PhalanxError(f"no node has run in {folder}")
    return nodes


def show(folder: Path, as_json: bool, once: bool) -> int:
    """Returns the exit status: 0 if every node is running or has finished with a model."""
    console, nodes = Console(highlight=False), read(folder)
    if as_json:
        print(json.dumps(nodes, indent=2))
    elif once or not console.is_terminal:
        console.print(_draw(nodes))
    else:
        with contextlib.suppress(KeyboardInterrupt), Live(_draw(nodes), console=console, auto_refresh=False) as live:
            while any(node["state"] in RUNNING for node in nodes):
                time.sleep(1)
                live.update(_draw(nodes := read(folder)), refresh=True)
    return int(any(node["state"] not in (*RUNNING, "finished") or node.get("verdict") == "failed" for node in nodes))


def _draw(nodes: list[dict[str, Any]]) -> Group:
    return Group(*(Group(_headline(node), _neighbours(node), *_outcome(node)) for node in nodes))


def _outcome(node: dict[str, Any]) -> list[Text]:
    if not (verdict := node.get("verdict")):
        return []
    sites = {name: Scores.model_validate(each) for name, each in node["sites"].items()}
    lines = wording.score_lines(sites, scores.pool(sites.values()), node["classes"])
    last = wording.last_line(verdict, node["findings"], node["model"])
    return [*(Text(line, no_wrap=True) for line in lines), Text(last, f"bold {COLOURS[verdict]}")]


def _headline(node: dict[str, Any]) -> Text:
    parts = [
        f"{node['node']}: {node['state']}",
        f"round {node['round']}" + (f" of {node['rounds']}" if node["rounds"] else ""),
    ]
    if node.get("steps"):
        parts.append(f"step {node['step']} of {node['steps']}")
    if node["state"] in RUNNING and node.get("seconds_left"):
        parts.append(f"{duration(node['seconds_left'])} left")
    for key, form in (
        ("accuracy", "accuracy {:.1%}"),
        ("loss", "loss {:.4g}"),
        ("rounds_per_second", "{:.3g} rounds/s"),
    ):
        if node[key] is not None:
            parts.append(form.format(node[key]))
    if node["state"] in RUNNING and node.get("waiting_for"):
        parts.append(f"waiting for {' and '.join(node['waiting_for'])}")
    return Text(", ".join(parts), "bold")


def _neighbours(node: dict[str, Any]) -> Table:
    table = Table("neighbour", "state", "lag", "waited", "clipped", "removed", "", box=None)
    for name, each in node["neighbours"].items():
        rounds = max(1, each["mixed"] + each["clipped"] + each["removed"])
        notes = ["DISTRUSTED"] * each["distrusted"] + [f"agent at {each['agent_at']}"] * bool(each["agent_at"])
        table.add_row(
            Text(name),
            Text(each["state"], COLOURS.get(each["state"], "")),
            "" if each["lag"] is None else str(each["lag"]),
            f"{each.get('waited_seconds', 0):.0f} s",
            f"{each['clipped'] / rounds:.0%}",
            f"{each['removed'] / rounds:.0%}",
            Text(", ".join(notes) or each["trouble"] or "", "red" if each["distrusted"] else ""),
        )
    return table
