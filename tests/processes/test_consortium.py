"""From each site's own file to one model, with `card`, `assemble` and `run` alone."""

import json
import os
import shutil
import subprocess

import polars as pl
from sklearn.linear_model import LogisticRegression

from phalanx_cluster.processes import reserve_port
from tests.sheets import card, command, patients
from tests.support import PHALANX, phalanx


def test_three_sites_of_which_two_only_dial(tmp_path, monkeypatch):
    frames = {"alba": patients(500, 1), "brno": patients(300, 2), "cork": patients(100, 3)}
    slips = pl.when(pl.int_range(300) < 3).then(9999).otherwise("weight").alias("weight")
    own = frames | {"brno": frames["brno"].with_columns(slips), "cork": frames["cork"].with_columns(chol=0)}
    with reserve_port() as holder:
        for name, frame in own.items():
            (tmp_path / name).mkdir(), monkeypatch.chdir(tmp_path / name)
            card(name, frame, *["--address", f"127.0.0.1:{holder.getsockname()[1]}"] * (name == "alba"))
        monkeypatch.chdir(tmp_path)
        command("assemble", *tmp_path.glob("*/*.card"), "--out", "run.toml", "--set", "steps=300")
        nodes = {}
        try:
            for name in own:
                shutil.copy("run.toml", name)
                line = [*PHALANX, "run", "run.toml", "--as", name, "--data", f"{name}.csv"]
                nodes[name] = subprocess.Popen(
                    line, cwd=name, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
                )
            said = {name: node.communicate(timeout=120)[0] for name, node in nodes.items()}
        finally:
            for node in nodes.values():
                node.kill()
    assert [node.returncode for node in nodes.values()] == [0, 0, 0], said
    assert "'9999.0' lies far outside" in said["brno"] and "distrusted" not in str(said)

    def numbers(frame):
        return frame.drop("ill").with_columns(pl.col("smoker") == "yes").to_numpy(), frame["ill"].to_numpy()

    (new := patients(5000, 9)).write_csv("new.csv")
    pooled = LogisticRegression(max_iter=1000).fit(*numbers(pl.concat(frames.values()))).score(*numbers(new))
    assert json.loads(command("evaluate", "cork/runs/run/cork", "new.csv", "--json"))["accuracy"] > pooled - 0.01

    (tmp_path / "few.csv").write_text("who,age,weight,chol,smoker\nZoë,80,95,300,pipe\nTotal,80,95,300,\n", "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = phalanx("predict", "cork/runs/run/cork", "few.csv", env=ascii_only, encoding="utf-8")
    assert done.stdout.splitlines()[1].startswith("Zoë,80,95,300,pipe,yes,") and done.stdout.endswith("300,,,,\n")
    assert "row 3 is a total" in done.stderr
    patients(50, 4).rename({"age": "âge"}).write_csv("accents.csv")
    assert "\\xe2ge" in phalanx("init", "accents", "--csv", "accents.csv", "--label", "ill", env=ascii_only).stdout
