"""Nodes on the machines of a Ray cluster. Ray places and watches them; models still travel peer to peer."""

import contextlib
import logging
import math
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.run.config import Run
from phalanx.run.roster import PeerEntry
from phalanx.store import files, lock
from phalanx.transport import identity
from phalanx_cluster.pipe_messages import Order, Report
from phalanx_cluster.processes import reserve_port

try:
    import ray
except ImportError:
    raise PhalanxError("--ray needs Ray: install Phalanx with its `ray` extra") from None

PLACING_SECONDS = 120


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

    def results(self) -> tuple[str, dict[str, bytes]]:
        """End the node. Returns where its results are on this machine, and those files. Checkpoints stay behind."""
        if hasattr(self, "_child"):
            self._child.kill()
        out = self._folder / "out"
        found = {path.name: path.read_bytes() for path in out.glob("*") if path.is_file() and _is_result(path.name)}
        return f"{ray.util.get_node_ip_address()}:{out}", found

    def erase(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_result(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*", name)) and name != lock.STATUS


def gpu_share(gpus: float, nodes: int) -> float:
    """What each of a machine's nodes asks for, so that Ray spreads them evenly. A share cannot span two GPUs."""
    return math.floor(10_000 / math.ceil(nodes / int(gpus))) / 10_000 if gpus >= 1 else 0.0


class RayProcesses:
    def __init__(self, run: Run, folder: Path, address: str) -> None:
        if run.training.device not in ("auto", "cpu", "cuda", "cuda:0"):
            raise PhalanxError('Ray gives each node its GPU, so set training.device to "cuda"')
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise PhalanxError(f"cannot reach Ray at {address}: {str(error).splitlines()[0]}") from None
        resources = {machine["NodeID"]: machine["Resources"] for machine in ray.nodes() if machine["Alive"]}
        gpus = {machine: each.get("GPU", 0) * (run.training.device != "cpu") for machine, each in resources.items()}
        needed = "GPU" if run.training.device.startswith("cuda") else "CPU"
        machines = sorted(machine for machine, each in resources.items() if each.get(needed))
        if not machines:
            raise PhalanxError(f"the Ray cluster at {address} has no machine with a {needed}")
        place, remote = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy, ray.remote(NodeActor)
        homes = {name: machines[index % len(machines)] for index, name in enumerate(run.members)}
        crowds = Counter(homes.values())
        self._actors: dict[str, Any] = {
            name: remote.options(
                num_cpus=0, num_gpus=gpu_share(gpus[home], crowds[home]), scheduling_strategy=place(home, soft=False)
            ).remote(name)
            for name, home in homes.items()
        }
        try:
            introductions = [each.introduce.remote() for each in self._actors.values()]
            cards = dict(zip(run.members, ray.get(introductions, timeout=PLACING_SECONDS), strict=True))
        except ray.exceptions.GetTimeoutError:
            raise PhalanxError(
                f"Ray has not started every node in {PLACING_SECONDS} s; if other jobs hold its GPUs, "
                'wait for them or set training.device to "cpu"'
            ) from None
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
        """Copy the results here. A machine's own copy is erased only once ours is on disk."""
        left_behind = []
        for name, actor in self._actors.items():
            with contextlib.suppress(ray.exceptions.RayError):
                place, results = ray.get(actor.results.remote())
                try:
                    for file in filter(_is_result, results):
                        with files.replacing(self._folder / name / file) as scratch:
                            scratch.write_bytes(results[file])
                except (OSError, PhalanxError) as error:
                    left_behind.append(f"{name}'s results are still at {place}: {error}")
                else:
                    ray.get(actor.erase.remote())
        ray.shutdown()
        if left_behind:
            raise PhalanxError("\n".join([f"cannot save everything in {self._folder}", *left_behind]))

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
