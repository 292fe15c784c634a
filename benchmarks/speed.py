"""Phalanx beside other systems, in interleaved runs: `python benchmarks/speed.py SPEED.toml`.

Another system is a command. It is started once per node, with `SIZE ROUNDS RANK ADDRESS...` appended, and one of
its processes prints `pace ROUNDS_PER_SECOND`. gloo.py is an example.
"""

import argparse
import contextlib
import json
import shlex
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from harness import PHALANX, Command, Memory, execute, settings, sites, slowest, summary
from wan import Wan
from workload import NODES

from phalanx_cluster.processes import reserve_port

HERE = Path(__file__).parent
ROUNDS = {"S": 1000, "M": 200, "L": 16}
SLOW_LINK_ROUNDS = {"S": 100, "M": 10, "L": 8}
Contender = Callable[[str, int, Memory | None], float]


class Network:
    """Where the nodes run: on loopback, or each on a host of `wan`. The last host is for a server."""

    def __init__(self, wan: Wan | None) -> None:
        self.wan = wan

    def addresses(self) -> list[str]:
        if self.wan:
            return [f"{address}:7000" for address in self.wan.addresses]
        with contextlib.ExitStack() as held:
            return [f"127.0.0.1:{held.enter_context(reserve_port()).getsockname()[1]}" for _ in range(NODES + 1)]

    def on(self, host: int, *command: object) -> Command:
        return self.wan.on(host, *command) if self.wan else command

    def bytes_carried(self) -> int:
        """With every header, down to IP."""
        return self.wan.carried if self.wan else psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def phalanx(network: Network, run_file: Path, codec: str, size: str, rounds: int, memory: Memory | None) -> float:
    overrides = [f"task.options.size={size}", f"rounds={rounds}", f"network.codec={codec}"]
    if not network.wan:
        return float(summary(run_file, *overrides, memory=memory)["rounds_per_second"])
    return separately(network, run_file, overrides, memory)


def separately(network: Network, run_file: Path, overrides: list[str], memory: Memory | None = None) -> float:
    """The pace of `phalanx run`, with one thread a node as the other systems have."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peers = sites(folder, network.addresses()[:NODES])
        words = ["env", "OMP_NUM_THREADS=1", *PHALANX, "run", run_file, *settings(*overrides, peers)]
        nodes = [network.on(i, *words, "--as", f"node-{i}", "--out", folder / str(i)) for i in range(NODES)]
        execute(*nodes, memory=memory)
        return min(float(json.loads(path.read_text())["rounds_per_second"]) for path in folder.glob("*/result.json"))


def other(network: Network, command: Command, hosts: int, size: str, rounds: int, memory: Memory | None) -> float:
    addresses = network.addresses()[:hosts]
    nodes = [network.on(rank, *command, size, rounds, rank, *addresses) for rank in range(hosts)]
    return slowest(execute(*nodes, memory=memory))


def compare(network: Network, contenders: dict[str, Contender], size: str, repeats: int) -> None:
    rounds = (SLOW_LINK_ROUNDS if network.wan else ROUNDS)[size]
    paces: dict[str, list[float]] = {name: [] for name in contenders}
    carried = {}
    for _ in range(repeats):
        for name, run in contenders.items():
            before = network.bytes_carried()
            paces[name].append(run(size, rounds, None))
            carried[name] = network.bytes_carried() - before
    for name, each in paces.items():
        # A run half as long gives the memory, and by subtraction the bytes of a round in the steady state.
        memory, before = Memory(), network.bytes_carried()
        contenders[name](size, rounds // 2, memory)
        kilobytes = (carried[name] - (network.bytes_carried() - before)) / (rounds // 2) / 1000
        print(
            f"| {size} | {name} | {median(each):.3g} | {min(each):.3g} to {max(each):.3g} "
            f"| {median(paces['Phalanx']) / median(each):.2f}× | {kilobytes:,.0f} | {memory.largest:,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--sizes", default="SML")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--flower", metavar="PYTHON", help="An interpreter that has flwr and torch.")
    parser.add_argument("--other", nargs=2, metavar=("NAME", "COMMAND"), action="append", default=[])
    parser.add_argument("--float32", action="store_true", help="Also run Phalanx with its exact codec.")
    parser.add_argument("--link", nargs=2, type=float, metavar=("MBIT/S", "SECONDS"), help="Uplink and delay, as root.")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        wan = (
            Wan(NODES + 1, options.link[1], megabits=options.link[:1] * (NODES + 1), mtu=9000) if options.link else None
        )
        network = Network(wan and stack.enter_context(wan))
        contenders: dict[str, Contender] = {"Phalanx": partial(phalanx, network, options.run_file, "int8")}
        if options.float32:
            contenders["Phalanx, float32"] = partial(phalanx, network, options.run_file, "float32")
        contenders["gloo"] = partial(other, network, [sys.executable, HERE / "gloo.py"], NODES)
        if options.flower:
            contenders["Flower"] = partial(other, network, [options.flower, HERE / "flower.py"], NODES + 1)
        contenders |= {name: partial(other, network, shlex.split(command), NODES) for name, command in options.other}
        print("| Size | System | Rounds/s | Range | Phalanx is | kB a round | Largest process, MB |")
        print("|---|---|---|---|---|---|---|")
        for size in options.sizes:
            compare(network, contenders, size, options.repeats)


if __name__ == "__main__":
    main()
