"""Runs that once passed for good, on real processes. None may end `complete` with a bad model."""

import csv
import hashlib
import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.commands import phalanx
from tests.support import SORTED_DIGITS, TASKS, events, fault

ENDINGS = Path(__file__).parents[1] / "ending_tasks.py"
BLOBS = f'rounds = 40\ntask.name = "{TASKS}:blobs"\ntraining.lr = 0.5\n'


def cluster(folder, text, *arguments, status=0, command="cluster"):
    folder.mkdir(exist_ok=True)
    (folder / "run.toml").write_text(text)
    done = phalanx(command, folder / "run.toml", "--out", folder / "out", *arguments)
    summary = json.loads((folder / "out" / "summary.json").read_text())
    assert done.status == status and done.last_line.startswith(f"Verdict: {summary['verdict']}."), done.output
    return summary


def hashes(folder):
    paths = sorted(folder.glob("out/*/model.safetensors"))
    return {path.parent.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.mark.parametrize(
    ("shape", "doomed"), [("complete", [0, 2, 3]), ("ring", [3, 4, 5]), ("star", [2, 3, 4])], ids=lambda each: each
)
def test_the_honest_hold_one_model_through_a_liar_and_a_kill_in_each_step(tmp_path, shape, doomed):
    plan = dict(zip(["vote", "sign", "score"], doomed, strict=True)) | ({} if shape == "complete" else {"lend": 0})
    faults = "".join(fault("kill", 0, node=f"node-{index}", phase=phase) for phase, index in plan.items())
    text = f'{BLOBS}network = {{ nodes = 8, topology = "{shape}" }}\nattack.kind = "two-faced"\n{faults}'
    summary = cluster(tmp_path, text)
    assert {each["phase"] for each in summary["faults"]} == plan.keys()
    survivors = [f"node-{index}" for index in range(7) if index not in plan.values()]
    assert {hashes(tmp_path)[name] for name in survivors} == {summary["model"]}
    assert summary["verdict"] == "partial" and summary["overall"]["accuracy"] > 0.9
    assert f"node-{plan['vote']} did not sign the model." in summary["findings"]
    assert phalanx("verify", tmp_path / "out", "--run", tmp_path / "run.toml").status == 0


def test_frozen_layers_that_differ_in_the_last_bit_give_one_file(tmp_path):
    summary = cluster(tmp_path, f'rounds = 30\ntask.name = "{ENDINGS}:last_bits"\nnetwork.nodes = 3\n')
    assert summary["verdict"] == "complete" and set(hashes(tmp_path).values()) == {summary["model"]}


@pytest.mark.parametrize("slip", ["9999", "grams"])
def test_a_site_whose_sheet_blows_up_its_steps_ends_with_the_others_model(tmp_path, slip):
    rng = np.random.default_rng(0)
    for index in range(4):
        weight, height = rng.normal(75, 12, 300), rng.normal(170, 9, 300)
        pulse = 90 + 0.8 * (weight - 75) - 0.3 * (height - 170) + rng.normal(0, 1, 300)
        if index == 1:
            weight = weight * 1000 if slip == "grams" else np.where(np.arange(300) % 100 == 7, 9999, weight)
        np.savetxt(
            tmp_path / f"node-{index}.csv", np.c_[weight, height, pulse], "%.2f", ",", header="w,h,y", comments=""
        )
    (tmp_path / "new.csv").write_text("w,h\n75,170\n")
    schema = "label = { mean = 90.0, scale = 10.0 }\ncolumns.w = { mean = 75.0, scale = 12.0 }\n"
    schema += "columns.h = { mean = 170.0, scale = 9.0 }\n"
    text = f'rounds = 150\n[task]\nname = "csv"\ndata = "{{name}}.csv"\nlabel = "y"\n[task.schema]\n{schema}'
    summary = cluster(tmp_path, text)
    [row] = csv.DictReader(io.StringIO(phalanx("predict", tmp_path / "out" / "node-1", tmp_path / "new.csv").output))
    assert float(row["prediction"]) == pytest.approx(90, abs=1.5)
    assert summary["nodes"]["node-0"]["metrics"]["r2"] > 0.95
    said = [each for each in summary["events"] if each["kind"] in ("blew-up", "diverged")]
    assert {each["node"] for each in said} <= {"node-1"} and all("9999, other units" in each["reason"] for each in said)
    assert summary["verdict"] == "partial" or not said


def test_a_site_with_a_column_of_nan_follows_the_healthy_ones(tmp_path):
    summary = cluster(tmp_path, f'rounds = 80\ntask.name = "{ENDINGS}:spoiled"\n')
    assert summary["accuracy"]["min"] > 0.95 and len(set(hashes(tmp_path).values())) == 1
    [said] = events(summary, "diverged")
    assert said["node"] == "node-3" and "NaN" in said["reason"] and not events(summary, "distrusted")
    assert summary["findings"] == ["node-3 diverged, and its data did not count from round 2."]


@pytest.mark.parametrize("command", ["cluster", "simulate"])
def test_when_all_diverge_the_run_stops_early_and_says_what_to_change(tmp_path, command):
    summary = cluster(tmp_path, f'rounds = 5000\ntask.name = "{ENDINGS}:correlated"\n', status=1, command=command)
    assert summary["verdict"] == "failed" and "training.lr" in summary["findings"][0]
    assert max(node["round"] for node in summary["nodes"].values()) < 30 and not hashes(tmp_path)
    for source in "out", "out/node-0", "out/node-0/unfinished.safetensors":
        assert phalanx("export", tmp_path / source, "--out", tmp_path / "taken.safetensors").status == 1


def test_a_run_that_is_split_for_good_says_so(tmp_path):
    text = f"rounds = 60\n{SORTED_DIGITS}" + fault("partition", 10, nodes=["node-0", "node-1"])
    summary = cluster(tmp_path, text, "--set", "network.round_timeout=1")
    assert summary["verdict"] == "failed" and "split" in summary["findings"][0]
    assert {node["verdict"] for node in summary["nodes"].values()} == {"partial"}
    assert "node-2 was missing from round 10" in " ".join(summary["nodes"]["node-0"]["findings"])
    assert phalanx("export", tmp_path / "out", "--out", tmp_path / "any.safetensors").status == 1
    phalanx("export", tmp_path / "out" / "node-0", "--out", tmp_path / "half.safetensors")
    assert json.loads((tmp_path / "half.origin.json").read_text())["members"] == "node-0 node-1"


@pytest.mark.parametrize(("partition", "verdict"), [("sorted", "partial"), ("iid", "failed")])
def test_one_of_two_sites_finishes_only_if_an_agent_can_stand_in(tmp_path, partition, verdict):
    text = f'rounds = 300\nnetwork.nodes = 2\ntask.partition = "{partition}"\ntraining.lr = 0.3\n'
    summary = cluster(tmp_path, text + fault("kill", 20, node="node-1"))
    assert summary["verdict"] == verdict
    if verdict == "partial":
        assert summary["accuracy"]["mean"] > 0.8 and "filled in for" in summary["findings"][0]
        assert "1 of 2" in phalanx("verify", tmp_path / "out" / "node-0", "--run", tmp_path / "run.toml").output


def test_a_death_two_rounds_before_the_end_costs_only_those_rounds(tmp_path):
    text = f"network.nodes = 3\n{SORTED_DIGITS}"
    control = cluster(tmp_path / "control", f"rounds = 58\n{text}")
    summary = cluster(tmp_path / "death", f"rounds = 60\n{text}" + fault("kill", 58, node="node-1"))
    assert control["verdict"] == "complete" and set(hashes(tmp_path / "control").values()) == {control["model"]}
    assert summary["verdict"] == "partial" and len(events(summary, "cut-short")) == 2
    assert summary["overall"]["loss"] == pytest.approx(control["overall"]["loss"], rel=0.005)


def test_a_model_that_flags_none_of_a_rare_class_is_called_out(tmp_path):
    summary = cluster(tmp_path, f'rounds = 60\nnetwork.nodes = 2\ntask.name = "{ENDINGS}:rare"\n')
    assert summary["accuracy"]["mean"] == 0.99 and summary["verdict"] == "partial"
    assert "one class only" in summary["findings"][0] and "none of the 40" in summary["findings"][0]
    phalanx("report", tmp_path / "out" / "node-0")
    page = (tmp_path / "out" / "node-0" / "report.html").read_text()
    assert "Do not use this model" in page and page.index("average precision") < page.index("accuracy")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000, "nests"),
        ("[task.options." + "a." * 5000 + "b]", "nests"),
        ("rounds = " + "9" * 5000, "thousands of digits"),
        ("rounds = 0x" + "f" * 5000, "rounds: should be less than"),
        ("training.lr = 1e300", "training.lr = 1e+300: should be less than"),
        ("# Nothing yet\n", "has no settings"),
    ],
    ids=["lists", "tables", "digits", "hex", "lr", "empty"],
)
def test_a_monstrous_or_empty_run_file_gets_one_line(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    done = phalanx("check", tmp_path / "run.toml")
    assert done.status == 1 and cause in done.output and len(done.output.splitlines()) == 1


def test_a_private_site_signs_its_epsilon_and_keeps_its_scores(tmp_path):
    summary = cluster(tmp_path, BLOBS + "network.nodes = 2\nprivacy.noise_multiplier = 1.0\n")
    result = json.loads((tmp_path / "out" / "node-0" / "result.json").read_text())
    assert [each["rows"] for each in result["sites"].values()] == [256, 0]
    said = phalanx("verify", tmp_path / "out", "--run", tmp_path / "run.toml").output
    assert f"node-1: signed after 40 rounds, with ε = {summary['nodes']['node-1']['epsilon']:.3g}" in said
