"""One process of torchft's DiLoCo over gloo, with no TLS. time_to_accuracy.py starts it.

The server's host runs the lighthouse. Frames are float32, because torchft's quantiser needs Triton and a GPU.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

os.environ |= {"TORCHFT_USE_OTEL": "false", "GLOO_SOCKET_IFNAME": "wan", "RUST_LOG": "error"}

import torch
from rival_site import Job, Rival
from torch import nn
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

PORT = 7000
PATIENCE = timedelta(minutes=10)


def outer_optimizer(rival: Rival, parameters: list[nn.Parameter]) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, rival.server_lr, rival.server_momentum, nesterov=rival.server_momentum > 0)


def serve(job: Job) -> None:
    lighthouse = LighthouseServer(bind=f"{job.addresses[-1]}:{PORT}", min_replicas=job.sites, quorum_tick_ms=10)
    job.meet("ready", job.sites)
    job.meet("done", job.sites)
    lighthouse.shutdown()


def train(job: Job, rank: int) -> None:
    site, rival, host = job.site(rank), job.rival, job.addresses[rank]
    store = torch.distributed.TCPStore(host, PORT, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    job.meet("ready", rank)
    manager = Manager(
        ProcessGroupGloo(PATIENCE),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=job.sites,
        use_async_quorum=False,
        timeout=PATIENCE,
        quorum_timeout=PATIENCE,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{job.addresses[-1]}:{PORT}",
        replica_id=f"site{rank}",
        hostname=host,
        init_sync=False,  # Every site builds the same model, so none has to be sent.
        max_retries=0,
    )
    job.note_time(rank)
    shared, outer = nn.ParameterList(site.parameters), outer_optimizer(rival, site.parameters)
    with DiLoCo(manager, [shared], site.optimizer, outer, rival.local_steps, use_bucketization=True):
        site.train(rival.rounds * rival.local_steps)
    job.note_time(rank)
    if rank == 0:
        job.save_model(site.parameters)
    job.meet("done", rank)
    manager.shutdown(wait=False)


if __name__ == "__main__":
    job, rank = Job.load(Path(sys.argv[1])), int(sys.argv[2])
    if rank == job.sites:
        serve(job)
    else:
        train(job, rank)
