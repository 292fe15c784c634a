"""The manual's commands on five hosts, over a slow and lossy network."""

import json
import subprocess
import time
from statistics import fmean

from wan import Wan

from tests.support import PHALANX, SORTED_DIGITS, cluster, fault, phalanx, wait_for

NAMES = ["alice", "bob", "carol", "dave", "erin"]
RUN = f"rounds = 600\n{SORTED_DIGITS}"


def prepare(folder, wan):
    """One folder per site, each with its own key and everyone's certificate. Erin only dials."""
    peers = ""
    for name, address in zip(NAMES, wan.addresses, strict=True):
        (folder / name).mkdir()
        entry = phalanx("keygen", name, cwd=folder / name).stdout.partition("[[peers]]")[2].rpartition("address")[0]
        peers += f"[[peers]]{entry}" + (f'address = "{address}:7000"\n' if name != "erin" else "")
    for name in NAMES:
        (folder / name / "run.toml").write_text(RUN + peers)
        for other in NAMES:
            (folder / name / "keys" / f"{other}.crt").write_bytes(
                (folder / other / "keys" / f"{other}.crt").read_bytes()
            )


def test_five_hosts_train_through_delay_loss_a_partition_and_a_destroyed_host(tmp_path):
    whole, local = (
        cluster(tmp_path / name, f"network.nodes = 5\n{RUN}{death}")["accuracy"]["mean"]
        for name, death in (("whole", ""), ("local", fault("kill", 300, node="node-2")))
    )
    with Wan(5, delay=0.05, loss=0.01) as wan:
        prepare(tmp_path, wan)

        def command(host, *words):
            return {
                "args": wan.on(host, *PHALANX, *words, "run.toml", "--as", NAMES[host]),
                "cwd": tmp_path / NAMES[host],
            }

        def status(host=0):
            return json.loads(
                subprocess.run(**command(host, "status", "--json"), capture_output=True).stdout or "[{}]"
            )[0]

        def reached(round):
            time.sleep(0.5)
            return status().get("round", 0) >= round

        nodes = [
            subprocess.Popen(**command(host, "run", "--listen", "0.0.0.0:7000") if host < 4 else command(host, "run"))
            for host in range(5)
        ]
        try:
            wait_for(lambda: reached(20), 120)
            assert subprocess.run(**command(4, "check")).returncode == 0
            wan.cut_off = {0, 1}
            wait_for(lambda: status()["neighbours"]["dave"]["state"] == "lost")
            wan.cut_off = set()
            wait_for(lambda: reached(300), 200)
            wan.cut_off = {2}  # A destroyed host does not even close its connections.
            nodes[2].kill()
            wait_for(lambda: status()["neighbours"]["carol"]["agent_at"])
            began = time.monotonic()
            check = subprocess.run(**command(4, "check", "--wait", "0"), capture_output=True, text=True)
            assert "carol: FAILED: 10.77.0.3:7000: no answer" in check.stdout
            print(f"check took {time.monotonic() - began:.1f} s")
            assert [node.wait(200) for node in nodes] == [0, 0, -9, 0, 0]
        finally:
            for node in nodes:
                node.kill()
    folders = [tmp_path / name / "runs" / "run" / name for name in NAMES if name != "carol"]
    assert any('"agent-started", "peer": "carol"' in (folder / "events.jsonl").read_text() for folder in folders)
    accuracy = fmean(json.loads((folder / "result.json").read_text())["score"]["accuracy"] for folder in folders)
    print(f"accuracy {accuracy:.2%}, against {local:.2%} on one machine, or {whole:.2%} with no death")
    assert accuracy > local - 0.01


def test_check_names_a_failed_lookup(tmp_path):
    with Wan(5, delay=0.0) as wan:  # In here there is no name server to ask.
        prepare(tmp_path, wan)
        path = tmp_path / "alice" / "run.toml"
        path.write_text(path.read_text().replace(wan.addresses[1], "bob.invalid"))
        began = time.monotonic()
        check = subprocess.run(
            wan.on(0, *PHALANX, "check", path, "--as", "alice", "--wait", 0), capture_output=True, text=True
        )
    print(f"check took {time.monotonic() - began:.1f} s")
    assert "bob: FAILED: bob.invalid:7000: the name lookup failed" in check.stdout
