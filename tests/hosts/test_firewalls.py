"""Four hosts with 50 ms between them, three of which accept no connection."""

import contextlib
import json
import subprocess

import torch
from safetensors.torch import load_file
from wan import Wan

from phalanx.transport import identity
from tests.support import PHALANX, SORTED_DIGITS, cluster

NAMES = ["alice", "bob", "carol", "dave"]
RUN = f"rounds = 150\n{SORTED_DIGITS}"


def prepare(folder, wan, reachable):
    """Each site's folder holds its own key and the one run file, which holds every certificate."""
    text = RUN
    for name, address in zip(NAMES, wan.addresses, strict=True):
        _, certificate = identity.generate(name, folder / name / "keys")
        text += f'[[peers]]\nname = "{name}"\ncertificate = """\n{certificate.read_text()}"""\n'
        text += f'address = "{address}:7000"\n' if name in reachable else ""
        certificate.unlink()
    for name in NAMES:
        (folder / name / "run.toml").write_text(text)


def everyone(folder, wan, *words, meanwhile=None):
    """Each site's exit status and output."""
    with contextlib.ExitStack() as held:
        children = []
        for host, name in enumerate(NAMES):
            command = wan.on(host, "env", "OMP_NUM_THREADS=1", *PHALANX, *words, "run.toml", "--as", name)
            options = {"cwd": folder / name, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            children.append(held.enter_context(subprocess.Popen(command, **options)))
            held.callback(children[-1].kill)
        if meanwhile:
            meanwhile(children)
        outputs = [child.communicate(timeout=120)[0] for child in children]
    assert not any("Traceback" in output for output in outputs), outputs
    return [child.returncode for child in children], outputs


def test_three_sites_behind_firewalls_check_and_train_through_the_fourth(tmp_path):
    cluster(tmp_path / "local", RUN)
    with Wan(4, delay=0.025, loss=0.005) as wan:
        wan.firewalled = {0, 1, 3}
        prepare(tmp_path, wan, reachable=["carol"])
        # A check ends as soon as all have answered, so this wait would outlast the test.
        statuses, outputs = everyone(tmp_path, wan, "check", "--wait", "600")
        assert statuses == [0] * 4 and "dave: ok: through carol" in outputs[0]
        assert everyone(tmp_path, wan, "run")[0] == [0] * 4
    for index, name in enumerate(NAMES):
        out = tmp_path / name / "runs" / "run" / name
        kinds = {
            json.loads(line)["kind"] for path in out.glob("events.jsonl") for line in path.read_text().splitlines()
        }
        assert not kinds & {"suspected", "lost", "refused"}
        local = load_file(tmp_path / "local" / "out" / f"node-{index}" / "model.safetensors")
        torch.testing.assert_close(load_file(out / "model.safetensors"), local, rtol=0, atol=0)


def test_the_others_go_on_and_exit_when_the_member_that_relays_is_destroyed(tmp_path):
    def destroy(children):
        via = next(line.split()[-1] for line in children[0].stdout if "the link to bob goes through" in line)
        next(line for line in children[0].stdout if "round 32" in line)
        wan.cut_off = {NAMES.index(via)}
        children[NAMES.index(via)].kill()

    with Wan(4, delay=0.01) as wan:
        wan.firewalled = {0, 1}
        prepare(tmp_path, wan, reachable=["carol", "dave"])
        statuses, outputs = everyone(tmp_path, wan, "run", meanwhile=destroy)
    assert sorted(statuses) == [-9, 0, 0, 0] and "the link to bob now goes through" in outputs[0]
    assert "bob suspected" not in outputs[0] and "alice suspected" not in outputs[1]


def test_check_finds_the_firewall_of_a_site_that_lists_an_address(tmp_path):
    with Wan(4, delay=0.0) as wan:
        wan.firewalled = {0, 1, 3}
        prepare(tmp_path, wan, reachable=["carol", "dave"])
        statuses, outputs = everyone(tmp_path, wan, "check", "--wait", "10")
    assert statuses == [1] * 4
    assert "dave: FAILED: 10.77.0.4:7000: no answer" in outputs[0] and "bob: ok: through carol" in outputs[0]
    assert "alice: FAILED: it only dials, and has not reached this site" in outputs[3]
