"""Nodes on the machines of a Ray cluster. Ray places and watches them; models still travel peer to peer."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.run.config import Run
from phalanx.run.roster import PeerEntry
from phalanx.store import files
from phalanx.transport import identity
from phalanx_cluster.pipe_messages import Order, Report
from phalanx_cluster.processes import reserve_port

try:
    import ray
except ImportError:
    raise PhalanxError("--ray needs Ray: install Phalanx with its `ray` extra") from None

RESULTS = ("model.safetensors", "result.json", "metrics.jsonl", "events.jsonl", "privacy.json")


class NodeActor:
    """The Ray actor beside one node. It makes the node's key, so no key ever passes through Ray."""

    def __init__(self, name: str) -> None:
        self._name, self._folder = name, Path(tempfile.mkdtemp(prefix="phalanx-"))
        host = ray.util.get_node_ip_address()
        self._holder = reserve_port(host)
        self._address = f"{host}:{self._holder.getsockname()[1]}"
        key, certificate = identity.generate(name, self._folder)
        self._key, self._certificate = key.read_bytes(), certificate.read_bytes()
        key.unlink()

    def introduce(self) -> tuple[str, bytes]:
        return self._address, self._certificate

    def start(self, run: Run, certificates: dict[str, bytes], over: set[int]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "phalanx_cluster.member", str(theirs.fileno()), str(os.getpid())]
        self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        theirs.close()
        self._pipe.send((run, identity.Identity(self._name, self._key, certificates), self._folder / "out", over))

    def trade(self, orders: list[Order]) -> tuple[list[Report], int | None]:
        """Pass on orders. Returns the node's reports, and its exit status once it has ended."""
        reports: list[Report] = []
        with contextlib.suppress(OSError):
            for order in orders:
                self._pipe.send(order)
        try:
            while self._pipe.poll(0 if reports else 0.1):
                reports.append(self._pipe.recv())
        except (EOFError, OSError):
            return reports, self._child.wait()
        return reports, None

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def close(self) -> dict[str, bytes]:
        """End the node, and hand over its results."""
        if hasattr(self, "_child"):
            self._child.kill()
        results = {name: path.read_bytes() for name in RESULTS if (path := self._folder / "out" / name).exists()}
        shutil.rmtree(self._folder, ignore_errors=True)
        return results


class RayProcesses:
    def __init__(self, run: Run, folder: Path, address: str) -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise PhalanxError(f"cannot reach Ray at {address}: {str(error).splitlines()[0]}") from None
        machines = sorted(
            machine["NodeID"] for machine in ray.nodes() if machine["Alive"] and machine["Resources"].get("CPU")
        )
        if not machines:
            raise PhalanxError(f"the Ray cluster at {address} has no machine with a CPU")
        place, remote = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy, ray.remote(NodeActor)
        self._actors: dict[str, Any] = {
            name: remote.options(
                num_cpus=0, scheduling_strategy=place(machines[index % len(machines)], soft=False)
            ).remote(name)
            for index, name in enumerate(run.members)
        }
        try:
            cards = dict(
                zip(run.members, ray.get([each.introduce.remote() for each in self._actors.values()]), strict=True)
            )
        except ray.exceptions.RayError as error:
            raise PhalanxError(f"Ray could not start a node; is Phalanx installed on every machine? {error}") from None
        peers = [PeerEntry(name=name, certificate=Path(name), address=address) for name, (address, _) in cards.items()]
        self._run, self._folder = run.with_peers(peers), folder
        self._certificates = {name: certificate for name, (_, certificate) in cards.items()}
        self._statuses: dict[str, int | None] = {}

    def start(self, name: str, over: set[int]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        threading.Thread(target=self._relay, args=(name, over, theirs), daemon=True).start()
        return ours

    def signal(self, name: str, number: signal.Signals) -> None:
        self._actors[name].signal.remote(int(number))

    def reap(self, name: str) -> int | None:
        return self._statuses[name]

    def close(self) -> None:
        for name, actor in self._actors.items():
            with contextlib.suppress(ray.exceptions.RayError):
                results = ray.get(actor.close.remote())
                for file in results.keys() & set(RESULTS):
                    with files.replacing(self._folder / name / file) as scratch:
                        scratch.write_bytes(results[file])
        ray.shutdown()

    def _relay(self, name: str, over: set[int], pipe: Connection) -> None:
        actor, self._statuses[name] = self._actors[name], None
        with pipe, contextlib.suppress(ray.exceptions.RayError, EOFError, OSError):
            ray.get(actor.start.remote(self._run, self._certificates, over))
            while self._statuses[name] is None:
                orders = []
                while pipe.poll():
                    orders.append(pipe.recv())
                reports, self._statuses[name] = ray.get(actor.trade.remote(orders))
                for report in reports:
                    pipe.send(report)
