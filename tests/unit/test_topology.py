import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx.errors import PhalanxError
from phalanx.run import topology
from phalanx.run.config import Run


def build(shape, nodes, seed=0, **network):
    return topology.build(Run.model_validate({"seed": seed, "network": {"topology": shape, "nodes": nodes, **network}}))


@pytest.mark.parametrize(
    ("shape", "degrees"),
    [("complete", {11}), ("ring", {2}), ("star", {1, 11}), ("torus", {4}), ("regular", {4}), ("exponential", {6})],
)
def test_each_shape_has_its_degrees_and_the_papers_weight(shape, degrees):
    graph = build(shape, 12)
    assert {len(others) for others in graph.neighbours.values()} == degrees
    assert graph.weight == 1 / (max(degrees) + 1)


@given(
    st.sampled_from(["complete", "ring", "star", "exponential", "erdos-renyi"]), st.integers(1, 12), st.integers(0, 99)
)
def test_graphs_are_connected_undirected_and_repeatable(shape, nodes, seed):
    graph = build(shape, nodes, seed)
    assert graph == build(shape, nodes, seed)
    assert nx.is_connected(nx.from_dict_of_lists(graph.neighbours))
    for node, others in graph.neighbours.items():
        assert node not in others
        assert all(node in graph.neighbours[other] for other in others)


@pytest.mark.parametrize(
    ("shape", "nodes", "edges"), [("complete", 2, 0), ("ring", 6, 0), ("complete", 3, 1), ("complete", 11, 2)]
)
def test_the_default_budget(shape, nodes, edges):
    graph = build(shape, nodes)
    assert graph.budget("node-0") == pytest.approx(edges * graph.weight)


def test_an_edge_list_takes_names_or_numbers():
    assert build([["node-0", "node-1"], [1, 2]], 3).neighbours["node-1"] == ["node-0", "node-2"]


@pytest.mark.parametrize(
    ("arguments", "network", "cause"),
    [
        (([[0, 1], [2, 3]], 4), {}, "disconnected: no path leads from node-0 to node-2, node-3"),
        (([[0, "bob"]], 2), {}, "'bob', which is not a node"),
        (("erdos-renyi", 30), {"p": 0.001}, "raise network.p"),
        (("regular", 5), {"degree": 3}, "no regular graph"),
        (("torus", 7), {}, "torus"),
        (("rnig", 4), {}, "did you mean 'ring'"),
    ],
)
def test_impossible_graphs_are_refused(arguments, network, cause):
    with pytest.raises(PhalanxError, match=cause):
        build(*arguments, **network)
