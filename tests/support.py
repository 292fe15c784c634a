"""Run files, keys, nodes and commands for tests."""

import asyncio
import json
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from phalanx.daemon import site
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.node import Node
from phalanx.run.config import Run
from phalanx.transport import identity
from phalanx_cluster.processes import reserve_port
from phalanx_cluster.simulator.runner import simulate

PHALANX = [str(Path(sys.executable).with_name("phalanx"))]
TASKS = Path(__file__).with_name("user_tasks.py")
SORTED_DIGITS = '[task]\nname = "digits"\nmodel = "mlp"\npartition = "sorted"\n[training]\nlr = 0.3\n'


def phalanx(*arguments, cwd=None, **options):
    command = [*PHALANX, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240, **options)


def cluster(folder, text, *arguments, command="cluster"):
    """Run `text` as a run file, expect success, and return the summary."""
    folder.mkdir(exist_ok=True)
    (folder / "run.toml").write_text(text)
    done = phalanx(command, folder / "run.toml", "--out", folder / "out", *arguments)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return json.loads((folder / "out" / "summary.json").read_text())


def fault(kind, round, **keys):
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"kind": kind, "round": round, **keys}.items()]
    return "\n".join(["[[faults]]", *lines, ""])


def events(summary, kind):
    return [event for event in summary["events"] if event["kind"] == kind]


def wait_for(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return outcome


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


class Watcher(Hooks):
    def __init__(self, on_phase=None):
        self.events = []
        self.on_phase = on_phase

    def event(self, event):
        self.events.append(event)

    def phase(self, round, phase):
        if self.on_phase:
            self.on_phase(round, phase)

    def saw(self, kind):
        return [event for event in self.events if event.kind == kind]


class Sites:
    """A run file whose [[peers]] are on loopback."""

    def __init__(self, folder, names, text, dial_only=(), host="127.0.0.1"):
        self.folder, self.names, self.path = folder, list(names), folder / "run.toml"
        self._holders = {name: reserve_port() for name in names if name not in dial_only}
        self.addresses = {name: f"{host}:{holder.getsockname()[1]}" for name, holder in self._holders.items()}
        self.peers = ""
        for name in names:
            identity.generate(name, folder / "keys")
            self.peers += f'\n[[peers]]\nname = "{name}"\ncertificate = "keys/{name}.crt"\n'
            self.peers += f'address = "{self.addresses[name]}"\n' if name in self.addresses else ""
        self.path.write_text(text + self.peers)
        self.watchers = {}
        self._children, self.nodes, self._workers = [], [], ThreadPoolExecutor(16)

    def node(self, name, *overrides, on_phase=None, path=None):
        here = site.load(path or self.path, name, overrides)
        self.watchers[name] = Watcher(on_phase)
        self.nodes.append(
            Node(here.run, here.identity, here.folder, self.watchers[name], loop=asyncio.get_running_loop())
        )
        return self.nodes[-1]

    def start(self, node):
        return asyncio.get_running_loop().run_in_executor(self._workers, node.run, self.addresses.get(node.name))

    async def train(self, *nodes):
        async with asyncio.timeout(90):
            return await asyncio.gather(*map(self.start, nodes))

    def spawn(self, name, *arguments):
        command = [*PHALANX, "run", str(self.path), "--as", name, *map(str, arguments)]
        self._children.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return self._children[-1]

    def out(self, name):
        return self.folder / "runs" / "run" / name

    def close(self):
        for node in self.nodes:
            node.stop()
        self._workers.shutdown(wait=False)
        for child in self._children:
            child.kill()
            child.wait()
            child.stdout.close()
        for holder in self._holders.values():
            holder.close()


def simulated(text="", **document):
    """The summary of a run in the simulator. Keyword arguments replace whole sections of `text`."""
    document = tomllib.loads(text) | document
    document["training"] = {"evaluate_every": 10**6} | document.get("training", {})
    return simulate(Run.model_validate(document)).summary()
