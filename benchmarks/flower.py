"""One process of Flower's FedAvg, with no TLS and no evaluation. speed.py starts it; the last rank is the server."""

import os
import socket
import sys
import time
from typing import Any

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_LOG_LEVEL": "ERROR"}

import flwr
import torch
from workload import NODES, WARM_UP, build


def serve(rounds: int, address: str) -> None:
    ends = {}

    def note_end(round: int, *_: object) -> None:
        ends[round] = time.perf_counter()

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0.0, min_fit_clients=NODES, min_available_clients=NODES, evaluate_fn=note_end
    )
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(rounds), strategy=strategy)
    print("pace", (rounds - WARM_UP) / (ends[rounds] - ends[WARM_UP]))


def train(size: str, rank: int, address: str) -> None:
    model, step = build(size, rank)
    tensors = [parameter.data for parameter in model.parameters()]

    class Client(flwr.client.NumPyClient):  # type: ignore[misc]
        def get_parameters(self, config: Any) -> Any:
            return [tensor.numpy() for tensor in tensors]

        def fit(self, parameters: Any, config: Any) -> Any:
            for tensor, values in zip(tensors, parameters, strict=True):
                tensor.copy_(torch.from_numpy(values))
            step()
            return self.get_parameters(config), 32, {}

    host, port = address.split(":")
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex((host, int(port))):
                break
        time.sleep(0.1)
    flwr.client.start_client(server_address=address, client=Client().to_client(), insecure=True)


if __name__ == "__main__":
    if int(sys.argv[3]) == NODES:
        serve(int(sys.argv[2]), sys.argv[-1])
    else:
        train(sys.argv[1], int(sys.argv[3]), sys.argv[-1])
