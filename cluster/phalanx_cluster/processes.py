"""Nodes as processes on this machine, with free ports and throwaway keys."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

import torch

from phalanx.daemon import process
from phalanx.run.config import Run
from phalanx.run.roster import PeerEntry
from phalanx.transport import identity
from phalanx_cluster import member

FORKS = sys.platform == "linux"
"""Elsewhere, system libraries start threads of their own, which a fork would leave holding locks."""


def enrol(run: Run, addresses: dict[str, str]) -> tuple[Run, dict[str, identity.Identity]]:
    """`run` with these addresses and fresh keys, which outlive this call only in memory."""
    with tempfile.TemporaryDirectory() as folder:
        files = {name: identity.generate(name, Path(folder)) for name in run.members}
        certificates = {name: certificate.read_bytes() for name, (_, certificate) in files.items()}
        identities = {name: identity.Identity(name, key.read_bytes(), certificates) for name, (key, _) in files.items()}
    peers = [PeerEntry(name=name, certificate=files[name][1], address=addresses[name]) for name in run.members]
    return run.with_peers(peers), identities


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def reserve_port(host: str = "127.0.0.1") -> socket.socket:
    """A bound socket that is not listening.

    On Linux a node can still listen on its port, but no outgoing connection can take it meanwhile.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


class Processes(Protocol):
    """Where a launcher's nodes run."""

    def start(self, name: str, over: set[int]) -> Connection:
        """Start a node and return its pipe, which closes when the node ends. `over` is as in Injector."""

    def signal(self, name: str, number: signal.Signals) -> None: ...

    def reap(self, name: str) -> int | None:
        """The exit status of a node whose pipe has closed, or None if its machine is gone."""

    def close(self) -> None: ...


class LocalProcesses:
    """On Linux it forks nodes from the launcher, so that they share its torch and data and start in milliseconds.

    That is safe because the launcher itself never starts gRPC, a thread or a parallel torch operation.
    """

    def __init__(self, run: Run, folder: Path) -> None:
        self._holders = {name: reserve_port() for name in run.members}
        addresses = {name: f"127.0.0.1:{holder.getsockname()[1]}" for name, holder in self._holders.items()}
        if sys.platform != "linux":
            for holder in self._holders.values():
                holder.close()
        self._run, self._identities = enrol(run, addresses)
        self._folder = folder
        self._processes: dict[str, BaseProcess] = {}
        self._pipes: list[Connection] = []
        process.tune_allocator()
        gc.freeze()  # Otherwise each node's collector would touch, and so copy, the pages that they share.

    def start(self, name: str, over: set[int]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        self._pipes.append(ours)
        threads = max(1, usable_cores() // len(self._identities))
        work = (self._run, self._identities[name], self._folder / name, over, theirs, os.getpid(), threads)
        child: BaseProcess
        if FORKS:
            child = multiprocessing.get_context("fork").Process(target=_child, args=(*work, self._pipes), name=name)
        else:
            child = multiprocessing.get_context("spawn").Process(target=_child, args=(*work, []), name=name)
        child.start()
        theirs.close()
        self._processes[name] = child
        return ours

    def signal(self, name: str, number: signal.Signals) -> None:
        child = self._processes[name]
        if child.pid and child.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def reap(self, name: str) -> int | None:
        child = self._processes[name]
        child.join(5)
        child.kill()
        child.join()
        return child.exitcode

    def close(self) -> None:
        for child in self._processes.values():
            child.kill()
            child.join()
        for holder in self._holders.values():
            holder.close()


def _child(
    run: Run,
    own: identity.Identity,
    folder: Path,
    over: set[int],
    pipe: Connection,
    launcher: int,
    threads: int,
    inherited: list[Connection],
) -> None:
    member.die_with(launcher)
    for other in inherited:
        other.close()
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)  # A DataLoader's workers must not keep it open.
    process.tune_allocator()
    torch.set_num_threads(threads)
    member.main(run, own, folder, over, pipe)
