"""The commands, as users run them."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file

from phalanx.transport import identity
from tests.support import PHALANX, SORTED_DIGITS, TASKS, cluster, events, fault, phalanx, wait_for


def assert_short_error(done, cause):
    assert done.returncode != 0
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) <= 3


def test_the_demo_learns_and_draws_live_progress_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    demo = subprocess.Popen([*PHALANX, "demo", "--out", tmp_path], stdout=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            screen += terminal.read(4096)
    assert demo.wait() == 0
    assert b"\x1b[" in screen and b"node-0" in screen
    assert json.loads((tmp_path / "summary.json").read_text())["accuracy"]["mean"] >= 0.9
    report = (tmp_path / "report.html").read_text()
    assert "node-5 was distrusted by" in report
    assert re.search(r"node-2 was lost at round \d+\. A virtual agent at", report)


def test_the_same_seed_gives_the_same_models(tmp_path):
    text = f'rounds = 100\n{SORTED_DIGITS}[network]\nnodes = 5\ntopology = "ring"\n'
    first, second = (cluster(tmp_path / name, text) for name in ("first", "second"))
    assert first["accuracy"] == second["accuracy"] and first["events"] == []
    assert {(node["state"], node["round"]) for node in first["nodes"].values()} == {("finished", 100)}
    models = [load_file(tmp_path / name / "out" / "node-2" / "model.safetensors") for name in ("first", "second")]
    assert all(models[0][name].equal(tensor) for name, tensor in models[1].items())


def test_a_users_task_runs_with_dataloader_workers(tmp_path):
    text = f'rounds = 50\ntraining.lr = 0.5\nnetwork.nodes = 2\n[task]\nname = "{TASKS}:blobs"\noptions.workers = 1\n'
    assert cluster(tmp_path, text)["accuracy"]["min"] > 0.9


def test_a_bug_in_a_users_task_shows_its_traceback_once(tmp_path):
    (tmp_path / "run.toml").write_text(f'task.name = "{TASKS}:broken"')
    done = phalanx("cluster", "run.toml", cwd=tmp_path)
    assert done.returncode == 1
    assert (done.stdout + done.stderr).count("ZeroDivisionError: the user's own bug") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_node_outlives_the_launcher(tmp_path, number):
    (tmp_path / "run.toml").write_text(
        f'rounds = 1000000\ntask.name = "{TASKS}:blobs"\n' + fault("freeze", 5, node="node-1")
    )
    command = [*PHALANX, "cluster", "run.toml", "--out", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        assert any("injected fault" in line for line in launcher.stdout)
        nodes = psutil.Process(launcher.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)
        assert launcher.wait(30) == {signal.SIGINT: 130, signal.SIGKILL: -9}[number]

    def gone(node):
        try:
            return node.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(nodes) == 4
    wait_for(lambda: all(map(gone, nodes)), seconds=5)


def test_a_used_folder_needs_resume(tmp_path):
    text = f'rounds = 20\ntask.name = "{TASKS}:blobs"\n'
    cluster(tmp_path, text)
    assert_short_error(phalanx("cluster", tmp_path / "run.toml", "--out", tmp_path / "out"), "--resume")
    summary = cluster(tmp_path, text, "--resume", "--set", "rounds=30")
    assert [event["round"] for event in events(summary, "resumed")] == [20] * 4
    assert {node["round"] for node in summary["nodes"].values()} == {30}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[training]\nbatchsize = 3", "did you mean training.batch_size"),
        ("rounds = 0", "rounds = 0"),
        ('[task]\nname = "mnist"\ndata = "nowhere"', "there is no folder"),
    ],
)
def test_a_faulty_run_file_gives_a_short_error_and_leaves_nothing(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    assert_short_error(phalanx("cluster", "run.toml", cwd=tmp_path), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["run.toml"]


def test_a_site_that_cannot_start_says_why(sites):
    run = sites(["alice", "bob"], f'task.name = "{TASKS}:blobs"')
    with socket.create_server(("127.0.0.1", int(run.addresses["alice"].rpartition(":")[2]))):
        assert_short_error(phalanx("run", run.path, "--as", "alice"), f"{run.addresses['alice']}: Address already")
    stranger, _ = identity.generate("alice", run.folder / "other")
    assert_short_error(
        phalanx("run", run.path, "--as", "alice", "--key", stranger), "not the one that the run file lists"
    )
    assert_short_error(phalanx("run", run.path, "--as", "alcie"), "did you mean 'alice'")
    (run.folder / "keys" / "alice.key").unlink()
    assert_short_error(phalanx("run", run.path, "--as", "alice"), "cannot read the key file")


def test_keygen_keeps_the_key_private_and_never_replaces_one(tmp_path):
    assert 'certificate = "keys/alice.crt"' in phalanx("keygen", "alice", cwd=tmp_path).stdout
    key = tmp_path / "keys" / "alice.key"
    before = key.read_bytes()
    assert key.stat().st_mode & 0o077 == 0
    assert_short_error(phalanx("keygen", "alice", cwd=tmp_path), "already exists")
    assert key.read_bytes() == before


def test_help_does_not_load_torch():
    code = "import sys, phalanx_cluster.cli; print({'torch', 'grpc', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
