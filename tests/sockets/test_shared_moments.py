"""Second moments and few bits on real links."""

from concurrent.futures import ThreadPoolExecutor

import torch

import phalanx
from tests import plain
from tests.support import TASKS
from tests.user_tasks import adaptive_digits

NAMES = list("abcde")


def test_loops_of_their_own_with_adamw_match_pooled_training_on_sorted_digits(sites):
    run, tasks = sites(NAMES, ""), []
    for index, name in enumerate(NAMES):
        torch.manual_seed(0)
        tasks.append(adaptive_digits(phalanx.NodeInfo(name, index, len(NAMES)), lr=3e-3))

    def loop(name, task):
        optimizer = task.optimizer(task.model.parameters())
        with phalanx.join(run.path, name, task.model) as peer:
            for _ in range(300):
                plain.step_on_rows(task, optimizer)
                peer.exchange()
        return plain.accuracy(task)

    with ThreadPoolExecutor(len(NAMES)) as pool:
        reached = min(pool.map(loop, NAMES, tasks, timeout=90))
    assert reached > plain.pooled_accuracy(lambda node: adaptive_digits(node, lr=3e-3), 300) - 0.02


async def test_sites_that_send_two_bits_never_send_a_whole_model_and_end_with_one(sites):
    text = f'rounds = 10\ntask.name = "{TASKS}:adaptive_digits"\nnetwork.codec = "int2"\ntraining.local_steps = 10\n'
    run = sites(NAMES[:3], text)
    nodes = [run.node(name) for name in NAMES[:3]]
    results = await run.train(*nodes)
    sizes, (first, *others) = nodes[0].feeds.sizes, (node.trainer.learner.model for node in nodes)
    frames = 2 * 12 * (sum(sizes.codecs["int2"]) + sizes.moments)
    assert all(result.bytes_sent < frames + sum(sizes.full) for result in results)
    assert all(node.trainer.learner.moment.factors is not None for node in nodes)
    assert max(first.dist(other) for other in others) < 1e-5 * first.norm()
