"""Every example, the README's program and the project commands, run as written."""

import csv
import hashlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from phalanx import NodeInfo
from tests.support import cluster, phalanx

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(tmp_path):
    def copy(name):
        shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
        return (tmp_path / "run.toml").read_text()

    return copy


def test_the_spreadsheet_example_and_using_its_model(example, tmp_path):
    text = example("spreadsheet")
    subprocess.run([sys.executable, tmp_path / "make_data.py"], check=True)
    summary = cluster(tmp_path, text)
    assert summary["accuracy"]["min"] > 0.88 and summary["nodes"]["node-0"]["auroc"] > 0.95

    digest = phalanx("export", "out", "--node", "node-2", cwd=tmp_path).stdout.split()[0]
    assert digest == hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert (
        json.loads((tmp_path / "model.origin.json").read_text()).items() >= {"sha256": digest, "node": "node-2"}.items()
    )
    assert "already exists" in phalanx("export", "out", cwd=tmp_path).stderr

    # This site has never seen a malignant case.
    rows = list(csv.DictReader(io.StringIO(phalanx("predict", "model.safetensors", "node-0.csv", cwd=tmp_path).stdout)))
    assert sum(row["prediction"] == row["diagnosis"] for row in rows) > 0.9 * 200


@pytest.mark.parametrize("attack", ['kind = "huge"', 'kind = "ipm"\nstrength = 100'])
def test_the_batchnorm_example_beside_a_member_that_sends_hostile_buffers(example, tmp_path, attack):
    cluster(tmp_path, f"{example('batchnorm')}\n[attack]\n{attack}\n")
    task = runpy.run_path(tmp_path / "task.py")["build"](NodeInfo("any", 0, 1))
    task.model.load_state_dict(load_file(tmp_path / "out" / "node-0" / "model.safetensors"), strict=True)
    images, labels = task.test.tensors
    assert (task.model.eval()(images).argmax(dim=1) == labels).float().mean() > 0.93


def test_the_own_loop_example(example, sites, tmp_path):
    example("own_loop")
    run = sites(["alice", "bob"])
    script = shutil.copy(tmp_path / "train.py", run.folder)
    processes = [
        subprocess.Popen([sys.executable, script, name], stdout=subprocess.PIPE, text=True) for name in run.names
    ]
    try:
        assert min(float(process.communicate(timeout=90)[0].split()[-1]) for process in processes) > 0.9
    finally:
        for process in processes:
            process.kill()


def test_the_text_example_exchanges_only_its_head(example, tmp_path):
    summary = cluster(tmp_path, example("text"))
    assert summary["accuracy"]["min"] > 0.8
    assert summary["nodes"]["node-0"]["bytes_sent"] < 300_000  # The encoder alone is 90 MB.


def test_the_readmes_program(tmp_path):
    readme = (ROOT / "README.md").read_text()
    [program] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    [run_file] = re.findall(r"```toml\n(.*?)```", readme, re.DOTALL)
    (tmp_path / "task.py").write_text(program)
    assert len(program.splitlines()) <= 15
    assert cluster(tmp_path, run_file)["accuracy"]["min"] > 0.9


def test_init_writes_a_regression_project_from_a_csv_file(tmp_path):
    rows = "".join(
        f'{size},"{zone} ""side""",{1000 * size + 20000 * (zone == "west")}\n'
        for size in range(50, 150)
        for zone in ("east", "west")
    )
    (tmp_path / "homes.csv").write_text("size,zone,price\n" + rows)
    assert phalanx("init", "project", "--csv", "homes.csv", "--label", "Price", cwd=tmp_path).returncode == 0
    summary = cluster(tmp_path / "project", (tmp_path / "project" / "run.toml").read_text())
    assert summary["nodes"]["node-0"]["metrics"]["r2"] > 0.99
    first = next(csv.DictReader(io.StringIO(phalanx("predict", "project/out", "homes.csv", cwd=tmp_path).stdout)))
    assert float(first["prediction"]) == pytest.approx(50_000, abs=5000)


def test_the_quick_starts_commands(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "quick-start.md").read_text(), re.DOTALL))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True, timeout=240)
    assert json.loads((tmp_path / "first" / "out" / "summary.json").read_text())["accuracy"]["min"] > 0.9
    assert load_file(tmp_path / "first" / "model.safetensors").keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert "node-5 was distrusted" in (tmp_path / "first" / "both.html").read_text()
