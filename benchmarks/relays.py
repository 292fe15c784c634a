"""What a relay costs two sites: `python benchmarks/relays.py rate|failover`. Needs root and iproute2."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wan import Wan

from phalanx.transport import identity

PHALANX = Path(sys.executable).with_name("phalanx")
TASK = Path(__file__).with_name("unequal_task.py").absolute()
SITES, RELAYS = ["alice", "bob"], ["east", "west"]
MACHINES = SITES + RELAYS
Strike = Callable[[Wan, int, subprocess.Popen[str]], object]


def train(wan: Wan, top: str, relayed: bool, strike: Strike | None = None) -> dict[str, Any]:
    """Alice's result, with her events. `strike` is given the relay in use, two seconds into the run."""
    wan.cut_off, wan.firewalled = set(), {0, 1} if relayed else set()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as held:
        folder, text = Path(scratch), f'task.name = "{TASK}:build"\ntraining.evaluate_every = 1000000\n{top}\n'
        machines = MACHINES if relayed else SITES
        for host, name in enumerate(machines):
            identity.generate(name, folder / "keys")
            text += f'[[{"peers" if name in SITES else "relays"}]]\nname = "{name}"\ncertificate = "keys/{name}.crt"\n'
            text += "" if host in wan.firewalled else f'address = "{wan.addresses[host]}:7000"\n'
        (folder / "run.toml").write_text(text)
        children = []
        for host, name in enumerate(machines):
            words = ("env", "OMP_NUM_THREADS=1", PHALANX, "run" if name in SITES else "relay", "run.toml", "--as", name)
            child = subprocess.Popen(
                wan.on(host, *words), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            children.append(held.enter_context(child))
            held.callback(child.kill)
        if strike:
            assert children[0].stdout
            via = next(found[1] for line in children[0].stdout if (found := re.search(r"goes through (\w+)", line)))
            time.sleep(2)
            strike(wan, host := MACHINES.index(via), children[host])
        for child in children[:2]:
            output = child.communicate(timeout=120)[0]
            assert child.returncode == 0 and "Traceback" not in output, output
        out = folder / "runs" / "run" / "alice"
        events = (out / "events.jsonl").read_text().splitlines() if (out / "events.jsonl").exists() else []
        return {**json.loads((out / "result.json").read_text()), "events": events}


def rate(megabits: float, rounds: int) -> None:
    """Float32 frames of 2M parameters and a step that costs next to nothing, so that the link is all that counts."""
    top = f'rounds = {rounds}\nnetwork.codec = "float32"\ntask.options = {{ hidden = 26667, step = 0 }}\n'
    top += "training.batch_size = 1\ntraining.lr = 1e-4"
    for label, relay_uplink in (("direct", None), ("relay with twice the uplink", 2), ("relay with the same", 1)):
        uplinks = [megabits] * 2 + [megabits * (relay_uplink or 1)] * 2
        with Wan(4, delay=0.01, megabits=uplinks, mtu=9000) as wan:
            result = train(wan, top, relayed=bool(relay_uplink))
        print(f"{label}: {8e-6 * result['bytes_sent'] / result['seconds']:.1f} Mbit/s each way", *result["events"])


def failover(megabits: float, rounds: int) -> None:
    strikes: dict[str, Strike | None] = {
        "nothing": None,
        "killed": lambda wan, host, child: child.kill(),
        "cut off": lambda wan, host, child: wan.cut_off.add(host),
    }
    for label, strike in strikes.items():
        with Wan(4, delay=0.025, megabits=[megabits] * 4) as wan:
            result = train(wan, f"rounds = {rounds}\ntraining.lr = 0.3", True, strike)
        longest, accuracy = result["longest_round_seconds"], result["score"]["accuracy"]
        print(f"{label}: {result['seconds']:.1f} s, longest round {longest:.2f} s, {accuracy:.2%}", *result["events"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["rate", "failover"])
    parser.add_argument("--megabits", type=float, default=100.0, help="each site's uplink")
    parser.add_argument("--rounds", type=int)
    given = parser.parse_args()
    if given.measure == "rate":
        rate(given.megabits, given.rounds or 12)
    else:
        failover(given.megabits, given.rounds or 150)
