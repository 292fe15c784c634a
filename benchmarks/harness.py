"""Running a command that starts many processes, and reading what they cost."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Memory:
    """Peak proportional set size (PSS) in MB: of all the processes together, and of the largest."""

    total: float = 0.0
    largest: float = 0.0


def execute(command: Sequence[object], memory: Memory | None = None) -> str:
    """Run `command` and return what it printed. Sampling memory costs time, so do not time such a run."""
    with tempfile.TemporaryFile("w+") as output, psutil.Popen(list(map(str, command)), stdout=output) as process:
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [each.memory_full_info().pss / 1e6 for each in (process, *process.children(recursive=True))]
                memory.total, memory.largest = max(memory.total, sum(sizes)), max(memory.largest, *sizes)
            time.sleep(0.2)
        if status := process.wait():
            raise subprocess.CalledProcessError(status, str(command))
        output.seek(0)
        return output.read()


def summary(run_file: Path, *overrides: str, command: str = "cluster", memory: Memory | None = None) -> Any:
    """The summary.json of one run."""
    settings = [word for override in overrides for word in ("--set", override)]
    with tempfile.TemporaryDirectory() as out:
        execute([sys.executable, "-m", "phalanx_cluster", command, run_file, *settings, "--out", out], memory)
        return json.loads((Path(out) / "summary.json").read_text())


def faults(*each: dict[str, object]) -> str:
    """An override that injects these faults."""
    tables = (", ".join(f"{key} = {json.dumps(value)}" for key, value in fault.items()) for fault in each)
    return f"faults=[{', '.join(f'{{{table}}}' for table in tables)}]"
