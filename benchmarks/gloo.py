"""One node of the baseline with no TLS, no robust rule and no fault tolerance. speed.py starts it."""

import os
import sys
import time

import torch
import torch.distributed as dist
from workload import NODES, WARM_UP, build

from phalanx.daemon.process import tune_allocator


def node(size: str, rounds: int, rank: int, first: str) -> None:
    tune_allocator()
    model, step = build(size, rank)
    vector = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(vector, model.parameters())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if first.startswith("127.") else "wan"
    dist.init_process_group("gloo", init_method=f"tcp://{first}", rank=rank, world_size=NODES)
    inboxes = {peer: torch.empty_like(vector) for peer in range(NODES) if peer != rank}
    for round in range(rounds):
        if round == WARM_UP:
            began = time.perf_counter()
        step()
        requests = [dist.irecv(inbox, peer) for peer, inbox in inboxes.items()]
        for request in requests + [dist.isend(vector, peer) for peer in inboxes]:
            assert request
            request.wait()
        for inbox in inboxes.values():
            vector.add_(inbox)
        vector.div_(NODES)
    if rank == 0:
        print("pace", (rounds - WARM_UP) / (time.perf_counter() - began))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    node(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
