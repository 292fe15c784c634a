import json

import numpy as np
import pytest
import torch

import phalanx
from phalanx.aggregation import RULES, create
from phalanx.protocol.work import Step
from phalanx.run.config import Run
from phalanx_cluster import attacks
from phalanx_cluster.attacks import poison
from phalanx_cluster.attacks.published import alie_z
from phalanx_cluster.attacks.scene import Scene
from phalanx_cluster.simulator.world import World
from tests.support import SORTED_DIGITS, cluster, events, simulated
from tests.support import phalanx as command

SMALL = "rounds = 60\nnetwork.nodes = 7\ntraining.lr = 0.3\n"
POINTS = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 2.0], [1.0, 1.0], [100.0, -100.0]])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("median", [1, 0]),
        ("trimmed-mean", [2 / 3, 1 / 3]),
        ("krum", [1, 0]),
        ("ios", [0.5, 0.75]),
        ("ubar", [1 / 3, 0.5]),
        ("scclip", [0.4 + 0.2 * 3.5**0.5, 0.6 - 0.2 * 3.5**0.5]),
        ("cs+", [0.6, 0.2 * 2**0.5]),
    ],
)
def test_the_fields_rules_on_points_worked_by_hand(rule, expected):
    assert phalanx.aggregate(POINTS[0], POINTS[1:], torch.full((4,), 0.2), rule).tolist() == pytest.approx(
        expected, abs=1e-5
    )


def test_rfa_finds_the_geometric_median():
    square = torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 2.0], [2.0, 2.0]])
    assert phalanx.aggregate(square[0], square[1:], torch.full((3,), 0.25), "rfa").tolist() == pytest.approx(
        [1, 1], abs=0.01
    )


@pytest.mark.parametrize(
    "aggregation",
    [{"rule": rule} for rule in RULES if rule != "mean"]
    + [
        {"rule": "scclip-oracle"},
        {"rule": "oracle"},
        {"rule": "median", "pre": "nnm"},
        {"rule": "rfa", "pre": "bucketing"},
    ],
    ids=str,
)
def test_every_robust_rule_survives_a_huge_liar(aggregation):
    assert simulated(SMALL, aggregation=aggregation, attack={"kind": "huge"})["accuracy"]["mean"] > 0.7


def test_plain_averaging_does_not():
    assert (
        simulated(SMALL, aggregation={"rule": "mean"}, attack={"kind": "ipm", "strength": 50})["accuracy"]["mean"] < 0.3
    )


@pytest.mark.parametrize("kind", attacks.ATTACKS)
def test_the_default_rule_survives_every_attack(kind):
    assert simulated(SMALL, attack={"kind": kind, "strength": 2, "noise": 0.2})["accuracy"]["min"] > 0.8


def test_the_published_attacks_follow_equations_17_to_19():
    run = Run.model_validate({"network": {"nodes": 30}, "attack": {"kind": "ipm", "nodes": 5, "strength": 2}})
    own, honest = torch.tensor([1.0]), {"a": torch.tensor([2.0]), "b": torch.tensor([6.0])}
    scene = Scene(run, own, own, honest, ["x", "y", "z"], 0.1, own, own, create("mean", 0))
    assert attacks.ATTACKS["ipm"](scene).item() == pytest.approx(1 - 2 * 0.1 * 6)
    assert attacks.ATTACKS["dissensus"](scene).item() == pytest.approx(1 - 2 * 0.6 / 0.3)
    assert attacks.ATTACKS["alie"](scene).item() == pytest.approx(3 - 2 * alie_z(30, 5) * np.std([1, 2, 6]))
    assert [alie_z(30, 5), alie_z(30, 10)] == pytest.approx([0.151, 0.524], abs=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rounds"),
    [
        ({}, list(range(12))),
        ({"start": -3}, [7, 8, 9, 10, 11]),
        ({"start": 2, "lasts": 2}, [2, 3]),
        ({"start": 1, "lasts": 1, "every": 4}, [1, 5, 9]),
        ({"start": "closing"}, [10, 11]),
    ],
)
def test_an_attack_keeps_to_its_schedule(schedule, rounds):
    run = Run.model_validate({"rounds": 10, "attack": {"kind": "huge", **schedule}})
    assert [round for round in range(12) if attacks.is_on(run, Step(round, round < 10, 10))] == rounds


def test_a_real_attacker_is_honest_until_its_moment(tmp_path):
    summary = cluster(tmp_path, SMALL + 'attack = { kind = "nan", start = 40 }\n')
    assert {(event["peer"], event["round"]) for event in events(summary, "non-finite")} == {("node-6", 40)}


def test_a_backdoor_takes_under_plain_averaging():
    def success(start):
        document = {"rounds": 200, "training": {"lr": 0.3}, "aggregation": {"rule": "mean"}}
        world = World(Run.model_validate(document | {"attack": {"kind": "backdoor", "start": start}}), print)
        while world.play():
            pass
        return poison.success(world.seats["node-0"].trainer.learner.task)

    assert success(0) > 0.5 and success(10**6) < 0.05


def test_a_budget_that_proves_too_small_is_raised():
    def run(**options):
        aggregation = {"rule": "rtc", "delta_max": 0.0, **options}
        return simulated(SMALL, rounds=400, aggregation=aggregation, attack={"kind": "anchor"})

    raised = run(raise_delta=True)
    assert events(raised, "budget-raised")
    assert raised["accuracy"]["mean"] > run()["accuracy"]["mean"] + 0.05


def test_the_simulator_is_deterministic_and_agrees_with_real_nodes(tmp_path):
    text = f"rounds = 150\nnetwork.nodes = 6\n{SORTED_DIGITS}"
    real, once = cluster(tmp_path / "real", text), cluster(tmp_path / "once", text, command="simulate")
    assert once["accuracy"] == simulated(text)["accuracy"]
    assert once["accuracy"]["mean"] == pytest.approx(real["accuracy"]["mean"], abs=0.005)
    assert real["disagreement"] < 1e-3 and once["disagreement"] < 1e-3
    assert (tmp_path / "once" / "out" / "node-5" / "model.safetensors").exists()


def test_users_bring_their_own_rule_and_attack_to_real_nodes(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import phalanx\n"
        "class Near(phalanx.Rule):\n"
        "    def weigh(self, around):\n"
        "        kept = 1.0 * (around.distances < 50)\n"
        "        return phalanx.Weighing(around.weights * kept, kept)\n"
        "def shout(scene):\n"
        "    return scene.own + 1000\n"
    )
    summary = cluster(tmp_path, SMALL + 'aggregation.rule = "mine.py:Near"\nattack.kind = "mine.py:shout"\n')
    assert {event["peer"] for event in events(summary, "distrusted")} == {"node-6"}
    assert summary["accuracy"]["min"] > 0.8


def test_check_says_where_attackers_exceed_the_budget(tmp_path):
    (tmp_path / "run.toml").write_text('attack = { kind = "ipm", nodes = 2 }')
    assert "more than delta_max around node-0, node-1." in command("check", tmp_path / "run.toml").stdout


@pytest.mark.parametrize(("experiment", "plot", "rows"), [("rtc", "figure-3.png", 12), ("fill-in", "iris.png", 4)])
def test_reproduce_writes_a_table_and_plots_and_resumes(tmp_path, experiment, plot, rows):
    first = command("reproduce", experiment, "--quick", "--out", tmp_path)
    assert len((tmp_path / "table.md").read_text().splitlines()) == rows + 2
    assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")
    cached = sorted((tmp_path / "cache").iterdir())
    before = json.loads(cached[0].read_text())
    cached[0].unlink()
    second = command("reproduce", experiment, "--quick", "--out", tmp_path)
    assert (second.stdout, second.stderr) == (first.stdout, "1 of 1 runs done\n")
    assert json.loads(cached[0].read_text()) == before
