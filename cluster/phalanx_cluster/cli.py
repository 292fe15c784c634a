"""The `phalanx` command: a site's commands, plus those that run many nodes."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli import Overrides, RunFile, app
from phalanx.errors import PhalanxError

Out = Annotated[Path | None, typer.Option(help="The folder for results. Default: a new one under runs/.")]


@app.command()
def demo(out: Out = None) -> None:
    """Train on bundled data with real nodes on this machine. Needs no download."""
    cluster(Path(__file__).with_name("demo.toml"), out=out)


@app.command()
def cluster(
    run_file: RunFile,
    overrides: Overrides = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Run every node as a process on this machine."""
    from phalanx import runfile

    run = runfile.load(run_file, overrides or [])
    if resume and not out:
        raise PhalanxError("--resume needs the --out of the run to resume")
    folder = out or _new_folder(run_file)

    from phalanx_cluster import launcher

    raise typer.Exit(launcher.launch(run, folder, resume))


@app.command()
def simulate(run_file: RunFile, overrides: Overrides = None, out: Out = None) -> None:
    """Play the same run in one process, deterministically."""
    from phalanx import runfile

    run = runfile.load(run_file, overrides or [])

    from phalanx_cluster.simulator import runner

    runner.main(run, out or _new_folder(run_file))


def _new_folder(run_file: Path) -> Path:
    stem = Path("runs") / f"{run_file.stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Path(f"{stem}-{os.getpid()}") if stem.exists() else stem


def main() -> None:
    # gRPC would print a line for every failed handshake, and stall DataLoader workers with its fork handlers.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        app(prog_name="phalanx")
    except PhalanxError as error:
        sys.exit(f"error: {error}")
