"""One process of Flower's FedAvg, FedAvgM or FedAdam, with no TLS. time_to_accuracy.py starts it.

The clock stops when the server has the final model, before any site has it.
"""

import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_LOG_LEVEL": "ERROR"}

import flwr
import numpy as np
from flwr.client import start_client
from rival_site import Job, Rival, Site, assign

PORT = 7000


def arrays(site: Site) -> list[Any]:
    return [each.detach().numpy() for each in site.parameters]


def strategy(rival: Rival, start: list[Any], **common: Any) -> Any:
    kinds = flwr.server.strategy
    common |= {"initial_parameters": flwr.common.ndarrays_to_parameters(start), "accept_failures": False}
    if rival.system == "FedAvgM":
        return kinds.FedAvgM(server_learning_rate=rival.server_lr, server_momentum=rival.server_momentum, **common)
    if rival.system == "FedAdam":
        # With Python's floats, FedAdam's bias correction would turn the model into float64 and double its size.
        first, second = np.float32(rival.server_momentum), np.float32(0.99)
        return kinds.FedAdam(eta=rival.server_lr, beta_1=first, beta_2=second, tau=rival.tau, **common)
    return kinds.FedAvg(**common)


def serve(job: Job) -> None:
    def keep_last(round: int, model: list[Any], _: object) -> None:
        if round == job.rival.rounds:
            job.note_time(job.sites)
            job.save_model(model)

    everyone = {"min_fit_clients": job.sites, "min_available_clients": job.sites}
    chosen = strategy(job.rival, arrays(job.site(0)), fraction_evaluate=0.0, evaluate_fn=keep_last, **everyone)
    job.meet("ready", job.sites)
    config = flwr.server.ServerConfig(job.rival.rounds)
    flwr.server.start_server(server_address=f"{job.addresses[-1]}:{PORT}", config=config, strategy=chosen)


def train(job: Job, rank: int) -> None:
    site = job.site(rank)

    class Client(flwr.client.NumPyClient):  # type: ignore[misc]
        def fit(self, parameters: Any, config: Any) -> Any:
            assign(site.parameters, parameters)
            site.train(job.rival.local_steps)
            return arrays(site), site.weight, {}

    job.meet("ready", rank)
    while not listening(job.addresses[-1]):
        time.sleep(0.01)
    job.note_time(rank)
    start_client(server_address=f"{job.addresses[-1]}:{PORT}", client=Client().to_client(), insecure=True)


def listening(host: str) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((host, PORT))


if __name__ == "__main__":
    job, rank = Job.load(Path(sys.argv[1])), int(sys.argv[2])
    if rank == job.sites:
        serve(job)
    else:
        train(job, rank)
