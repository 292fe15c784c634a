"""Run files that give `steps`, as users run them."""

import re

import torch
from safetensors.torch import load_file

from tests.support import SORTED_DIGITS, cluster, events, fault, phalanx

RUN = f"steps = 600\nnetwork.nodes = 5\n{SORTED_DIGITS}"


def models(folder):
    return [load_file(path) for path in sorted(folder.glob("out/*/model.safetensors"))]


def test_the_choices_are_recorded_and_the_simulator_repeats_them(tmp_path):
    real = cluster(tmp_path / "real", RUN)
    assert {node["steps"] for node in real["nodes"].values()} == {600} and real["accuracy"]["min"] > 0.94
    assert real["cadence"] and len(events(real, "cadence")) >= 5
    entry = '[[training.cadence]]\nround = {round}\nlocal_steps = {local_steps}\ncodec = "{codec}"\n'
    script = "".join(entry.format(**each) for each in real["cadence"])
    again, simulated = (cluster(tmp_path / each, RUN + script, command=each) for each in ("cluster", "simulate"))
    assert again["cadence"] == simulated["cadence"] == real["cadence"] and again["rounds"] == simulated["rounds"]
    torch.testing.assert_close(models(tmp_path / "cluster"), models(tmp_path / "simulate"), atol=0.02, rtol=0)


def test_a_finished_run_goes_on_from_its_last_step_when_given_more(tmp_path):
    first = cluster(tmp_path, RUN + "local_steps = 20\n", "--set", "steps=208")
    second = cluster(tmp_path, RUN + "local_steps = 20\n", "--resume")
    assert (first["rounds"], first["nodes"]["node-0"]["steps"]) == (18, 208)
    assert second["nodes"]["node-0"]["steps"] == 600 and second["rounds"] < 18 + 30


def test_a_site_that_dies_gets_an_agent(tmp_path):
    summary = cluster(tmp_path, RUN + "local_steps = 5\n" + fault("kill", 10, node="node-2"))
    assert events(summary, "agent-started") and summary["accuracy"]["min"] > 0.9


def test_check_and_the_simulator_agree_on_the_time_that_a_slow_link_takes(tmp_path):
    summary = cluster(tmp_path, RUN, "--link", 0.1, 100, command="simulate")
    line = phalanx("check", tmp_path / "run.toml", "--link", 0.1, 100).stdout.splitlines()[-1]
    seconds, local_steps = re.search(r"about (\d+) s, with (\d+) steps", line).groups()
    # Each of 34 rounds sends 4,810 values to four neighbours.
    assert 34 * 4 * 4810 / 12_500 < summary["seconds"] < 65 and abs(int(seconds) - summary["seconds"]) < 5
    assert int(local_steps) == summary["cadence"][-1]["local_steps"] == 25


def test_steps_and_rounds_together_are_refused(tmp_path):
    (tmp_path / "run.toml").write_text("steps = 10\nrounds = 10\n")
    assert "give `steps` or `rounds`, not both" in phalanx("check", tmp_path / "run.toml").stderr
