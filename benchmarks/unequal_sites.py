"""Slow, paused, short and returning sites, each beside a control: `python benchmarks/unequal_sites.py SEED [CASE...]`.

Every site is a process of its own, on default settings. The cases with slow links need root, for network namespaces.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from harness import PHALANX, settings, sites
from safetensors.torch import load_file
from wan import Wan

from phalanx_cluster.processes import reserve_port

TASK = Path(__file__).with_name("unequal_task.py").resolve()
SEED = int(sys.argv[1])
HALF_A_MILLION, MILLION = "task.options.hidden=6667", "task.options.hidden=13334"


class Consortium:
    def __init__(self, folder: Path, addresses: Sequence[str], wan: Wan | None) -> None:
        self.folder, self.count, self._wan = folder, len(addresses), wan
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.run_file = folder / "run.toml"
        task = f'task = {{ name = "{TASK}:build", options = {{ seed = {SEED} }} }}'
        self.run_file.write_text(f"seed = {SEED}\nrounds = 400\n{task}\ntraining.lr = 0.3\n{sites(folder, addresses)}")

    def run(self, site: int, *overrides: str) -> None:
        place = "--as", f"node-{site}", "--out", self.folder / str(site)
        self._start(site, *PHALANX, "run", self.run_file, *place, *settings(*overrides))

    def join(self, site: int, rows: int, epochs: int, steps: int, pause: float = 0.0) -> None:
        place = f"node-{site}", self.folder / str(site)
        self._start(site, sys.executable, TASK, self.run_file, *place, rows, epochs, steps, pause)

    def reach(self, site: int, round: int) -> None:
        """Wait for that site's first evaluation at or after `round`."""
        path = self.folder / str(site) / "metrics.jsonl"
        while not path.exists() or json.loads(path.read_text().splitlines()[-1])["round"] < round:
            time.sleep(0.005)

    def row(self) -> str:
        statuses = {process.wait() for process in self.processes.values()}
        folders = [self.folder / str(site) for site in range(self.count)]
        scores = [json.loads((each / "result.json").read_text())["score"]["accuracy"] for each in folders]
        models = [load_file(each / "model.safetensors").values() for each in folders]
        vectors = torch.stack([torch.cat([tensor.flatten() for tensor in model]) for model in models])
        apart = float((vectors - vectors[0]).norm(dim=1).max() / vectors[0].norm())
        lines = (line for path in self.folder.glob("*/events.jsonl") for line in path.read_text().splitlines())
        events = ", ".join(f"{n} {kind}" for kind, n in Counter(json.loads(line)["kind"] for line in lines).items())
        return f"{min(scores):.1%} to {max(scores):.1%} | {apart:.0e} | {statuses} | {events}"

    def _start(self, site: int, *words: object) -> None:
        command = ["env", "OMP_NUM_THREADS=1", "GRPC_VERBOSITY=NONE", *map(str, words)]
        with (self.folder / f"{site}.log").open("a") as log:
            placed = self._wan.on(site, *command) if self._wan else command
            self.processes[site] = subprocess.Popen(placed, stdout=log, stderr=log)


@contextlib.contextmanager
def consortium(count: int, megabits: Sequence[float | None] | None) -> Iterator[Consortium]:
    with contextlib.ExitStack() as stack:
        wan = stack.enter_context(Wan(count, 0.01, megabits=megabits)) if megabits else None
        ports = (stack.enter_context(reserve_port()).getsockname()[1] for _ in range(count))
        addresses = [f"{host}:7000" for host in wan.addresses] if wan else [f"127.0.0.1:{port}" for port in ports]
        group = Consortium(Path(stack.enter_context(tempfile.TemporaryDirectory())), addresses, wan)
        try:
            yield group
        finally:
            for process in group.processes.values():
                process.kill()


def alike(group: Consortium, faulty: bool, common: Sequence[str] = (), last: Sequence[str] = ()) -> None:
    for site in range(group.count):
        group.run(site, *common, *(last if faulty and site == group.count - 1 else ()))


def pause(group: Consortium, faulty: bool) -> None:
    for site in range(3):
        group.join(site, 1000, 100, 400, 12.0 * (faulty and site == 2))


def equal_epochs(group: Consortium, faulty: bool) -> None:
    for site, rows in enumerate((560, 96, 96)):
        group.join(site, rows, 15 if faulty else 100, 270)


def late_return(group: Consortium, faulty: bool, dies: int, returns: int, wiped: bool) -> None:
    """The last site is killed, and comes back wiped or with its first checkpoint. The rest are held at `returns`."""
    last, common = group.count - 1, ["training.evaluate_every=4"]
    if not faulty:
        alike(group, faulty, common)
        return
    gate = group.folder / "gate"
    for site in range(last):
        group.run(site, *common, f"task.options.gate=['{gate}', {returns}]")
    group.run(last, *common, "checkpoint.every=1000")
    group.reach(last, dies)
    group.processes[last].kill()
    group.processes[last].wait()
    if wiped:
        shutil.rmtree(group.folder / str(last))
    group.reach(0, returns - 4)
    group.run(last, *common, f"task.options.opens='{gate}'")


Case = tuple[int, Callable[[Consortium, bool], None], Sequence[float | None] | None]
CASES: dict[str, Case] = {
    "evaluations": (3, partial(alike, last=["task.options.evaluation=3"]), None),
    "uplink": (3, partial(alike, common=[HALF_A_MILLION, "task.options.step=0.1", "rounds=100"]), [None, None, 10]),
    "uplinks": (3, partial(alike, common=[MILLION, "rounds=60"]), [10] * 3),
    "megabit": (3, partial(alike, common=[MILLION, "rounds=3"]), [1] * 3),
    "pause": (3, pause, None),
    "epochs": (3, equal_epochs, None),
    "rounds": (3, partial(alike, last=["rounds=100"]), None),
    "wiped": (4, partial(late_return, dies=200, returns=396, wiped=True), None),
    "checkpoint": (4, partial(late_return, dies=200, returns=396, wiped=False), None),
    "pair": (2, partial(late_return, dies=380, returns=380, wiped=True), None),
}

if __name__ == "__main__":
    print("| Case | Run | Accuracy | Models apart | Exit | Events | Seconds |\n|---|---|---|---|---|---|---|")
    for name in sys.argv[2:] or CASES:
        count, start, megabits = CASES[name]
        for faulty in (False, True):
            began = time.monotonic()
            with consortium(count, megabits if faulty else None) as group:
                start(group, faulty)
                row = group.row()
            print(
                f"| {name} | {'fault' if faulty else 'control'} | {row} | {time.monotonic() - began:.0f} |", flush=True
            )
