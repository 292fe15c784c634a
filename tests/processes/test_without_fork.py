import json
import subprocess
import sys

PROGRAM = "from phalanx_cluster import cli, processes; processes.FORKS = False; cli.main()"


def test_a_cluster_runs_where_forking_is_unsafe(tmp_path):
    (tmp_path / "run.toml").write_text("rounds = 30\nnetwork.nodes = 2")
    command = [sys.executable, "-c", PROGRAM, "cluster", "run.toml", "--out", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    nodes = json.loads((tmp_path / "out" / "summary.json").read_text())["nodes"]
    assert [node["state"] for node in nodes.values()] == ["finished"] * 2
