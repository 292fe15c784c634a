"""A real two-node Ray cluster, in a network namespace that has only loopback."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import PHALANX, SORTED_DIGITS, TASKS, cluster, events, wait_for

RAY = str(Path(sys.executable).with_name("ray"))
ADDRESS = "127.0.0.2:6390"
RUN = f"rounds = 300\nnetwork.nodes = 4\n{SORTED_DIGITS}"


def destroy(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@pytest.fixture
def ray():
    """Yields the words that run a command inside the namespace, and the second Ray node's process."""
    name = f"phxray{os.getpid()}"
    token = ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex()}"]
    inside = ["ip", "netns", "exec", name, "env", "RAY_USAGE_STATS_ENABLED=0", *token]
    with contextlib.ExitStack() as stack:
        subprocess.run(["ip", "netns", "add", name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        head = [
            "--head",
            "--port=6390",
            "--node-ip-address=127.0.0.2",
            "--include-dashboard=false",
            f"--temp-dir={scratch}",
        ]
        for index, words in enumerate([head, [f"--address={ADDRESS}", "--node-ip-address=127.0.0.3"]]):
            log = scratch / f"{index}.log"
            command = [
                *inside,
                "PYTHONUNBUFFERED=1",
                RAY,
                "start",
                "--block",
                "--num-cpus=1",
                "--num-gpus=2",  # Ray deals out the GPUs that it is told of, whether or not they exist.
                "--object-store-memory=100000000",
                *words,
            ]
            process = subprocess.Popen(command, stdout=stack.enter_context(log.open("w")), stderr=subprocess.STDOUT)
            stack.callback(destroy, process)
            wait_for(lambda log=log: "Ray runtime started" in log.read_text())
        yield inside, process


def test_a_ray_run_matches_the_local_one_and_survives_losing_a_machine(ray, tmp_path):
    inside, worker = ray
    local = cluster(tmp_path, RUN)
    command = [*inside, *PHALANX, "cluster", tmp_path / "run.toml", "--ray", ADDRESS, "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True, timeout=200)
    assert json.loads((tmp_path / "whole" / "summary.json").read_text())["accuracy"] == local["accuracy"]
    assert (tmp_path / "whole" / "node-3" / "model.safetensors").exists()

    with subprocess.Popen(
        [*command, tmp_path / "hit", "--set", "rounds=3000"], stdout=subprocess.PIPE, text=True
    ) as launcher:
        assert any("nodes training" in line for line in launcher.stdout)
        destroy(worker)
        print(launcher.communicate(timeout=200)[0])
    summary = json.loads((tmp_path / "hit" / "summary.json").read_text())
    assert launcher.returncode == 0
    assert sorted(node["state"] for node in summary["nodes"].values()) == ["finished"] * 2 + ["killed"] * 2
    assert len(events(summary, "agent-started")) == 2 and summary["accuracy"]["min"] > 0.85


def test_each_node_gets_a_gpu_and_results_that_cannot_be_saved_stay_where_they_are(ray, tmp_path):
    (tmp_path / "task.py").write_text(
        f"import os, pathlib, runpy\n\ndef build(node):\n"
        f"    pathlib.Path('{tmp_path}', node.name + '.gpu').write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        f"    return runpy.run_path('{TASKS}')['blobs'](node)\n"
    )
    (tmp_path / "run.toml").write_text('rounds = 10\ntask.name = "task.py:build"\n')
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "tmpfs", disk], check=True)
    try:
        command = [*ray[0], *PHALANX, "cluster", tmp_path / "run.toml", "--ray", ADDRESS, "--out", disk / "out"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    finally:
        subprocess.run(["umount", disk], check=True)
    assert sorted(path.read_text() for path in tmp_path.glob("*.gpu")) == ["0", "0", "1", "1"]
    kept = [Path(place) for place in re.findall(r"results are still at [\d.]+:(\S+): .*No space", done.stderr)]
    assert done.returncode == 1 and len(kept) == 4, done.stderr
    for place in kept:
        assert (place / "model.safetensors").exists()
        shutil.rmtree(place.parent)
