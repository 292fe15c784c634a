"""Memory under timeouts and reconnects. ROUNDS=20000 runs the full length."""

import json
import os
import subprocess

import psutil

from tests.support import PHALANX, TASKS, events, fault, wait_for

ROUNDS = int(os.environ.get("ROUNDS", "3500"))
RUN = f"""
rounds = {2 * ROUNDS}
task = {{ name = "{TASKS}:blobs", options = {{ hidden = 400 }} }}
training.evaluate_every = 500
network = {{ nodes = 5, round_timeout = 0.3 }}
"""


def test_memory_is_flat_through_timeouts_and_reconnects(tmp_path):
    faults = [
        fault("restart", round, node="node-4") + fault("freeze", round + 250, node="node-3", seconds=0.4)
        for round in range(100, ROUNDS, 500)
    ]
    (tmp_path / "run.toml").write_text(RUN + "".join(faults))
    metrics = tmp_path / "out" / "node-0" / "metrics.jsonl"
    with subprocess.Popen(
        [*PHALANX, "cluster", "run.toml", "--out", "out"], cwd=tmp_path, stdout=subprocess.DEVNULL
    ) as launcher:
        try:
            wait_for(metrics.exists)
            node = min(psutil.Process(launcher.pid).children(), key=lambda child: (child.create_time(), child.pid))
            sizes = []
            for round in (2000, ROUNDS):
                wait_for(lambda round=round: metrics.read_text().count("\n") >= round // 500, seconds=400)
                sizes.append(node.memory_full_info().uss)
        finally:
            launcher.terminate()
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    seen = [event["peer"] for event in events(summary, "returned") if event["node"] == "node-0"]
    print(f"private memory: {sizes[0] / 1e6:.1f} MB, then {sizes[1] / 1e6:.1f} MB, through {len(seen)} returns")
    assert min(seen.count("node-3"), seen.count("node-4")) >= len(faults) // 2
    assert sizes[1] < 1.05 * sizes[0]
