import pytest
import safetensors.torch
import torch

from phalanx import tasks
from phalanx.fillin import will
from phalanx.fillin.evidence import Unfit
from phalanx.fillin.memory import Memory
from phalanx.learning import algorithms
from phalanx.learning.batches import Batch
from phalanx.protocol import hosts
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx_cluster.simulator.world import World
from tests.support import SORTED_DIGITS, TASKS, events, fault, simulated

DIGITS = f"rounds = 300\nnetwork.nodes = 5\n{SORTED_DIGITS}"
WINE = 'rounds = 120\nnetwork.nodes = 3\ntask = { name = "wine", partition = "sorted" }\n'
KILL = fault("kill", 8, node="node-2")


def method(name):
    return {"fill_in": {"method": name}}


@pytest.mark.parametrize("name", ["prototype", "will"])
def test_an_agent_wins_back_what_the_lost_peer_knew(name):
    reference, drop, filled = (
        each["accuracy"]["mean"]
        for each in (
            simulated(DIGITS),
            simulated(DIGITS + KILL, **method("drop")),
            simulated(DIGITS + KILL, **method(name)),
        )
    )
    assert reference - drop > 0.1
    assert (filled - drop) / (reference - drop) > 0.85


@pytest.mark.parametrize("algorithm", algorithms.ALGORITHMS)
@pytest.mark.parametrize("name", ["last", "random", "ibe", "dlg", "cpl", "prototype", "will"])
def test_every_method_works_with_every_algorithm(algorithm, name):
    training = {"algorithm": algorithm, "lr": 0.03, "local_steps": 1}
    summary = simulated(WINE + KILL, rounds=60, training=training, **method(name))
    assert [event["peer"] for event in events(summary, "agent-started")] == ["node-2"]
    assert name == "last" or summary["accuracy"]["min"] > 0.5  # That one holds everyone at an untrained model.


@pytest.mark.parametrize("algorithm", algorithms.ALGORITHMS)
def test_every_algorithm_learns_and_bounds_one_liar(algorithm):
    training = {"algorithm": algorithm, "lr": 0.05}
    assert simulated(WINE, training=training)["accuracy"]["mean"] > 0.9
    # On a ring no neighbour is removed, so only the bound stands between the liar and the model.
    run = Run.model_validate(
        {"rounds": 50, "training": training, "network": {"topology": "ring"}, "attack": {"kind": "huge"}}
    )
    world = World(run, lambda *_: None)
    for _ in range(run.rounds):
        world.play()
    assert world.seats["node-0"].trainer.learner.x.norm() < 2000


@pytest.mark.parametrize("options", [{}, {"form": "dict"}, {"form": "loader"}, {"dtype": "bfloat16"}], ids=str)
def test_it_works_for_a_users_own_classifier(options):
    document = {"rounds": 150, "network": {"nodes": 3}, "task": {"name": f"{TASKS}:corners", "options": options}}
    assert simulated(KILL, **document)["accuracy"]["min"] > 0.95
    assert simulated(KILL, **document, **method("drop"))["accuracy"]["mean"] < 0.8


@pytest.mark.parametrize("adam", [False, True])
def test_it_works_for_tokens_through_a_frozen_encoder(adam):
    document = {"rounds": 200, "task": {"name": f"{TASKS}:topics", "options": {"adam": adam}}}
    reference, drop, filled = (
        simulated(text, **document, **method(name))["accuracy"]["mean"]
        for text, name in (("", "drop"), (KILL, "drop"), (KILL, "prototype"))
    )
    assert reference - drop > 0.15 and filled - drop > 0.7 * (reference - drop)


def test_it_works_for_a_member_that_joined_late():
    text = DIGITS + fault("freeze", 0, node="node-2", rounds=60)
    kill = fault("kill", 90, node="node-2")
    reference, drop, filled = (
        simulated(text + more, **method(name))["accuracy"]["mean"]
        for more, name in (("", "drop"), (kill, "drop"), (kill, "prototype"))
    )
    assert reference - drop > 0.1 and filled - drop > 0.7 * (reference - drop)


def test_one_of_two_sites_goes_on_beside_the_others_agent():
    text = f"rounds = 300\nnetwork.nodes = 2\n{SORTED_DIGITS}" + fault("kill", 8, node="node-1")
    filled = simulated(text)
    assert filled["verdict"] == "partial" and "filled in for" in filled["findings"][0]
    assert filled["accuracy"]["mean"] > 0.8  # Its own classes are half.
    assert simulated(text, **method("drop"))["verdict"] == "failed"


def test_it_works_for_regression():
    def loss(text, **sections):
        return simulated(text, task={"name": f"{TASKS}:hills"}, training={"lr": 0.05}, **sections)["nodes"]["node-0"][
            "loss"
        ]

    kill = fault("kill", 8, node="node-3")
    assert loss(kill) - loss("") < 0.25 * (loss(kill, **method("drop")) - loss(""))


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"task": {"name": f"{TASKS}:tokens"}}, "one floating-point tensor"),
        ({"task": {"partition": "iid"}}, "no class that the survivors lack"),
        ({"task": {"partition": "sorted"}, "fill_in": {"memory_mb": 0.001}}, "nothing is remembered"),
    ],
)
def test_where_inversion_cannot_help_the_peer_is_dropped_with_the_reason(sections, reason):
    summary = simulated(KILL, rounds=50, **sections)
    [refusal] = events(summary, "no-agent")
    assert reason in refusal["reason"] and not events(summary, "agent-started")


def test_a_class_that_the_survivors_hold_between_them_is_left_to_their_real_rows():
    summary = simulated(KILL, rounds=50, task={"name": f"{TASKS}:shared_class"}, network={"nodes": 7})
    [refusal] = events(summary, "no-agent")
    assert "no class that the survivors lack" in refusal["reason"]


def test_the_next_host_takes_over_and_the_agent_retires_when_the_peer_returns():
    first, second, *_ = hosts.order(topology.build(Run.model_validate({"network": {"nodes": 5}})), "node-2")
    summary = simulated(DIGITS + fault("kill", 8, node="node-2", rounds=200) + fault("kill", 80, node=first))
    story = [
        (event["node"], event["kind"])
        for event in summary["events"]
        if "agent" in event["kind"] and event["peer"] == "node-2"
    ]
    assert story == [(first, "agent-started"), (second, "agent-started"), (second, "agent-retired")]


@pytest.mark.parametrize("kind", ["huge", "nan", "ascent", "label-flip"])
def test_an_attacker_that_dies_to_be_replaced_gains_nothing(kind):
    text = DIGITS + fault("kill", 8, node="node-4")
    filled, dropped = (
        simulated(text, attack={"kind": kind, "strength": 3}, **method(name)) for name in ("prototype", "drop")
    )
    assert filled["accuracy"]["mean"] > dropped["accuracy"]["mean"] - 0.02


def test_a_hostile_host_within_budget_does_no_more_harm_than_dropping():
    graph = topology.build(Run.model_validate({"network": {"nodes": 8}}))
    victim = next(name for name in graph.neighbours if hosts.order(graph, name)[0] == "node-7")
    sections = {
        "network": {"nodes": 8},
        "attack": {"kind": "centred-ascent", "strength": 2},
        "aggregation": {"delta_max": 0.25},
    }
    filled, dropped = (
        simulated(DIGITS + fault("kill", 8, node=victim), **sections, **method(name)) for name in ("prototype", "drop")
    )
    assert [event["node"] for event in events(filled, "agent-started")] == ["node-7"]
    assert filled["accuracy"]["mean"] > dropped["accuracy"]["mean"] - 0.01


@pytest.mark.parametrize("vectors", [0, 1, 3, 7, 12, 100])
@pytest.mark.parametrize("latest", [False, True])
def test_memory_keeps_to_its_budget_however_long_the_run(vectors, latest):
    run = Run()
    learner = algorithms.create(tasks.build(run, "node-0"), run.training, [0])
    memory = Memory(learner, list("abc"), vectors * learner.x.nbytes, latest, lambda _: 1.0)
    for round in range(30):
        if memory.recording:
            memory.record(round, {name: torch.randn_like(learner.x) for name in "abc"})
        assert sum(1 + len(window.gradients) for window in memory.windows) + len(memory._momenta) <= vectors
    assert bool(memory.windows) == (vectors > 1)


def test_a_will_holds_only_means_of_five_rows_or_more():
    labels = torch.tensor([0] * 200 + [1] * 4)
    tensors = safetensors.torch.load(will.write(Batch([torch.randn(204, 3)], labels)))
    assert tensors["counts"].min() >= 5 and 1 < len(tensors["counts"]) <= 10
    assert set(tensors["targets"].tolist()) == {0}


@pytest.mark.parametrize(
    "change", [{"inputs": torch.ones(1, 3)}, {"targets": torch.tensor([99])}, {"counts": torch.tensor([-1])}, None]
)
def test_a_malformed_will_is_refused(change):
    world = World(
        Run.model_validate({**method("will"), "faults": [{"kind": "kill", "node": "node-1", "round": 1}]}), print
    )
    tensors = {"inputs": torch.ones(1, 1, 8, 8), "targets": torch.tensor([0]), "counts": torch.tensor([5])}
    factory = world.seats["node-0"].trainer.factory
    factory.inherit("node-1", safetensors.torch.save(tensors | change) if change else b"junk")
    with pytest.raises(Unfit, match="will"):
        factory.prepare("node-1")()
