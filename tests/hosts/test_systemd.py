"""The units in deploy/, under a real systemd in a container that has only loopback and shares this machine's /usr."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from phalanx.transport import identity
from tests.support import TASKS

ROOT = Path(__file__).parents[2]
TASK = """
import runpy

def build(node):
    assert open("/srv/rows").read() == "private"
    return runpy.run_path("/etc/phalanx/user_tasks.py")["blobs"](node, workers=1)
"""
LAUNCHER = f"""#!/bin/sh
export LD_LIBRARY_PATH=/opt/python/lib PYTHONHOME=/opt/python PYTHONPATH=/opt/node:/opt/cluster:/opt/packages
export OMP_NUM_THREADS=1
exec /opt/python/bin/python{sysconfig.get_python_version()} -m phalanx_cluster "$@"
"""
SCRIPT = """
exec > /out/log 2>&1
trap 'journalctl -o cat -u "phalanx*"; systemctl poweroff --force' EXIT
set -ex
systemd-sysusers --inline 'u phalanx -'
printf private | install -D -o phalanx -m 600 /dev/stdin /srv/rows
reach() {
    until /opt/phalanx/bin/phalanx status /var/lib/phalanx/alice --json | grep -q "\\"state\\": \\"$1"; do
        [ "$(systemctl show -P NRestarts phalanx@alice phalanx-relay@hub | sort -u | tr -d '\\n')" = 0 ]; sleep 1
    done
}
systemctl start phalanx-relay@hub phalanx@alice phalanx@bob
reach training
systemctl stop phalanx@alice
[ "$(systemctl show -P Result phalanx@alice)" = success ]
systemctl start phalanx@alice
reach training
systemctl stop phalanx@alice phalanx@bob phalanx-relay@hub
touch /out/passed
"""


@contextlib.contextmanager
def control_group():
    """Yields a command that enters a group of its own, in which the container's systemd may make more."""
    mounts = [Path("/sys/fs/cgroup", name) for name in ("", "systemd", "unified")]
    groups = [mount / f"phx{os.getpid()}" for mount in mounts if (mount / "cgroup.procs").exists()]
    for group in groups:
        group.mkdir()
    try:
        yield ["sh", "-c", "".join(f"echo $$ > {group}/cgroup.procs; " for group in groups) + 'exec "$@"', "sh"]
    finally:
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                Path(folder).rmdir()


@pytest.mark.skipif(not shutil.which("systemd-nspawn"), reason="needs systemd-container")
def test_the_units_train_on_private_data_through_a_relay_and_stop_saved(tmp_path):
    site, units, programs, out = (tmp_path / name for name in ("site", "units", "bin", "out"))
    for folder in (site, units, programs, out):
        folder.mkdir()
    text = 'rounds = 1000000\ntask.name = "task.py:build"\n'
    for table, name in (("peers", "alice"), ("peers", "bob"), ("relays", "hub")):
        identity.generate(name, site / "keys")
        text += f'[[{table}]]\nname = "{name}"\ncertificate = "keys/{name}.crt"\n'
    (site / "run.toml").write_text(text + 'address = "127.0.0.1:443"\n')
    (site / "task.py").write_text(TASK)
    shutil.copy(TASKS, site)
    for unit in (ROOT / "deploy").glob("*.service"):
        shutil.copy(unit, units)
    (units / "trial.service").write_text("[Service]\nExecStart=/bin/sh /out/script\nRuntimeMaxSec=120\n")
    (out / "script").write_text(SCRIPT)
    (programs / "phalanx").write_text(LAUNCHER)
    (programs / "phalanx").chmod(0o755)
    shared = {
        site: "/etc/phalanx",
        units: "/etc/systemd/system",
        programs: "/opt/phalanx/bin",
        sys.base_prefix: "/opt/python",
        sysconfig.get_path("purelib"): "/opt/packages",
        ROOT / "node": "/opt/node",
        ROOT / "cluster": "/opt/cluster",
    }
    options = ["--directory=/", "--volatile=yes", "--private-network", "--register=no", "--keep-unit", "--boot"]
    options += ["--link-journal=no", f"--bind={out}:/out", *(f"--bind-ro={a}:{b}" for a, b in shared.items())]
    with control_group() as enter:
        command = [
            *enter,
            "timeout",
            "140",
            "systemd-nspawn",
            *options,
            "systemd.unit=trial.service",
            "systemd.firstboot=0",
        ]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    log = (out / "log").read_text()
    assert (out / "passed").exists() and "Traceback" not in log, log
    stopped_at = log.partition("Stopped at round ")[2].partition(".")[0]
    assert "goes through hub" in log and f"alice: training from round {stopped_at}\n" in log, log
