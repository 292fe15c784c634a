"""Running commands that start many processes, and reading what they cost."""

import contextlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from phalanx.transport import identity

PHALANX = [sys.executable, "-m", "phalanx_cluster"]
Command = Sequence[object]


@dataclass
class Memory:
    """Peak proportional set size (PSS) in MB: of all the processes together, and of the largest."""

    total: float = 0.0
    largest: float = 0.0

    def sample(self, roots: Sequence[psutil.Process]) -> None:
        with contextlib.suppress(psutil.Error):
            processes = [each for root in roots for each in (root, *root.children(recursive=True))]
            sizes = [each.memory_full_info().pss / 1e6 for each in processes]
            self.total, self.largest = max(self.total, sum(sizes)), max(self.largest, *sizes)


def execute(*commands: Command, memory: Memory | None = None) -> str:
    """Run `commands` side by side and return what they printed. Sampling memory costs time, so do not time that."""
    with tempfile.TemporaryFile("a+") as output:
        processes = [psutil.Popen(list(map(str, each)), stdout=output, stderr=output) for each in commands]
        try:
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                if memory:
                    memory.sample([process for process in processes if process.returncode is None])
                time.sleep(0.1 if memory else 0.02)
        finally:
            for process in processes:
                if process.poll() is None:
                    process.kill()
        output.seek(0)
        if any(statuses):
            sys.exit(f"{commands[0]} failed:\n{output.read()}")
        return output.read()


def slowest(output: str) -> float:
    """The least of the `pace ROUNDS_PER_SECOND` lines."""
    return min(map(float, re.findall(r"^pace (\S+)$", output, re.MULTILINE)))


def settings(*overrides: str) -> list[str]:
    return [word for override in overrides for word in ("--set", override)]


def summary(run_file: Path, *overrides: str, command: str = "cluster", memory: Memory | None = None) -> Any:
    """The summary.json of one run."""
    with tempfile.TemporaryDirectory() as out:
        execute([*PHALANX, command, run_file, *settings(*overrides), "--out", out], memory=memory)
        return json.loads((Path(out) / "summary.json").read_text())


def sites(folder: Path, addresses: Sequence[str]) -> str:
    """Make keys in `folder` for node-0, node-1 and so on, and return the override that lists them as peers."""
    peers = [
        {"name": f"node-{index}", "address": address, "certificate": str(folder / f"node-{index}.crt")}
        for index, address in enumerate(addresses)
    ]
    for peer in peers:
        identity.generate(peer["name"], folder)
    return f"peers={_tables(peers)}"


def faults(*each: dict[str, object]) -> str:
    """An override that injects these faults."""
    return f"faults={_tables(each)}"


def _tables(tables: Sequence[dict[str, Any]]) -> str:
    bodies = (", ".join(f"{key} = {json.dumps(value)}" for key, value in table.items()) for table in tables)
    return f"[{', '.join(f'{{{body}}}' for body in bodies)}]"
