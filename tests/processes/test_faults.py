"""Real processes, really killed. benchmarks/faults.py measures what these cost in time."""

import json
import signal

import pytest

from tests.support import SORTED_DIGITS, TASKS, cluster, events, fault, wait_for

DIGITS = f'rounds = 600\nnetwork.nodes = 6\nfill_in.method = "drop"\n{SORTED_DIGITS}'
BLOBS = f'rounds = 100\ntask.name = "{TASKS}:blobs"\ntraining.lr = 0.5\nfill_in.method = "drop"\n'


def states(summary):
    return [node["state"] for node in summary["nodes"].values()]


def observed(summary, kind):
    return {event["peer"] for event in events(summary, kind)}


def test_a_death_in_any_phase_ends_the_wait_and_half_the_nodes_can_die(tmp_path):
    plan = [(10, "step"), (10, "send"), (30, "wait"), (50, "mix")]
    faults = "".join(fault("kill", round, node=f"node-{i}", phase=phase) for i, (round, phase) in enumerate(plan))
    summary = cluster(tmp_path, BLOBS + "network = { nodes = 8, round_timeout = 60 }\n" + faults)
    assert sorted((each["round"], each["phase"]) for each in summary["faults"]) == sorted(plan)
    assert states(summary) == ["killed"] * 4 + ["finished"] * 4
    assert observed(summary, "lost") == {"node-0", "node-1", "node-2", "node-3"}
    assert summary["longest_round_seconds"] < 30
    assert summary["accuracy"]["min"] > 0.9


def test_on_a_ring_only_the_frozen_node_is_suspected(tmp_path):
    summary = cluster(
        tmp_path, BLOBS + 'network = { nodes = 6, topology = "ring" }\n' + fault("freeze", 20, node="node-2")
    )
    assert states(summary) == ["finished"] * 2 + ["killed"] + ["finished"] * 3
    assert observed(summary, "suspected") | observed(summary, "late") == {"node-2"}
    assert len(events(summary, "suspected")) == 2


def test_to_keep_the_pace_a_slow_node_is_not_waited_for_and_its_classes_are_still_learned(tmp_path):
    summary = cluster(tmp_path, DIGITS + fault("slow", 20, node="node-0", factor=10), "--set", "network.wait=adaptive")
    assert "node-0" in observed(summary, "late") and not observed(summary, "suspected")
    assert states(summary) == ["finished"] * 6
    assert summary["nodes"]["node-3"]["recall"]["0"] > 0.8 and summary["accuracy"]["min"] > 0.9


@pytest.mark.parametrize(
    "injected",
    [
        fault("partition", 50, nodes=["node-0", "node-1"], rounds=100),
        fault("partition", 50, nodes=["node-0"], rounds=100),
        fault("restart", 50, node="node-0", rounds=50),
        fault("freeze", 50, node="node-0", rounds=100),
    ],
    ids=["partition", "cut-off", "restart", "thaw"],
)
def test_a_node_that_comes_back_catches_up(tmp_path, injected):
    summary = cluster(tmp_path, DIGITS + injected)
    assert [each["round"] for each in summary["faults"]] == [50]
    assert "node-0" in observed(summary, "lost") & observed(summary, "returned")
    assert {node["round"] for node in summary["nodes"].values()} == {600}
    assert summary["accuracy"]["min"] > 0.9


def test_the_last_survivor_stops_with_the_model_that_it_had(tmp_path):
    summary = cluster(tmp_path, BLOBS + "network.nodes = 2\n" + fault("kill", 60, node="node-0"))
    assert [event["node"] for event in events(summary, "stranded")] == ["node-1"]
    assert summary["nodes"]["node-1"]["round"] <= 60 and summary["accuracy"]["min"] > 0.9


def test_sigterm_saves_and_the_same_command_resumes(sites):
    run = sites(["alice", "bob"], BLOBS + "training.evaluate_every = 50\n")
    alice, bob = (run.spawn(name, "--set", "rounds=1000000") for name in run.names)
    wait_for((run.out("bob") / "metrics.jsonl").exists)
    stopped = []
    for process in (alice, bob):
        process.send_signal(signal.SIGTERM)
        stopped.append(int(process.communicate(timeout=30)[0].rpartition("Stopped at round ")[2].partition(".")[0]))
        assert process.returncode == 0
    last = max(stopped) + 20
    for process, round in zip([run.spawn(name, "--set", f"rounds={last}") for name in run.names], stopped, strict=True):
        assert f"round {round}: resumed" in process.communicate(timeout=60)[0] and process.returncode == 0
    assert json.loads((run.out("alice") / "result.json").read_text())["round"] == last
