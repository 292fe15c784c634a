"""The `phalanx` command: a site's commands, plus those that run many nodes."""

import errno
import io
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from phalanx.commands import cli, sheet_cli  # noqa: F401  Importing them adds their commands.
from phalanx.commands.app import LinkOption, Overrides, RunFile, app
from phalanx.errors import PhalanxError
from phalanx_cluster import check_cli  # noqa: F401

DISK_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
Out = Annotated[Path | None, typer.Option(help="The folder for results. Default: a new one under runs/.")]


@app.command()
def demo(out: Out = None) -> None:
    """Train with real nodes on this machine, through one liar and one death. Needs no download."""
    run_file = Path(__file__).with_name("demo.toml")
    cluster(run_file, out=(folder := out or _new_folder(run_file)))
    report([folder])


@app.command()
def cluster(
    run_file: RunFile,
    overrides: Overrides = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Place the nodes on this Ray cluster.")] = None,
) -> None:
    """Run every node as a process of its own, on this machine or on Ray."""
    from phalanx.run import runfile

    run = runfile.load(run_file, overrides or [])
    if resume and not out:
        raise PhalanxError("--resume needs the --out of the run to resume")
    if resume and ray:
        raise PhalanxError("--resume does not work with --ray, whose checkpoints last only as long as the run")
    folder = out or _new_folder(run_file)

    from phalanx_cluster import launcher

    if status := launcher.launch(run, folder, resume, ray):
        raise typer.Exit(status)


@app.command()
def simulate(run_file: RunFile, overrides: Overrides = None, out: Out = None, link: LinkOption = None) -> None:
    """Play the same run in one process, deterministically."""
    from phalanx.run import runfile

    run = runfile.load(run_file, overrides or [])

    from phalanx.protocol.forecast import Link
    from phalanx_cluster.simulator import runner

    raise typer.Exit(runner.main(run, out or _new_folder(run_file), link and Link.given(*link)))


@app.command()
def reproduce(
    experiment: Annotated[Literal["rtc", "fill-in"], typer.Argument(help="Which paper's experiments.")],
    out: Annotated[Path | None, typer.Option(help="Where to write, and resume from. Default: runs/EXPERIMENT.")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder of MNIST's IDX files. Default: fetch them.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to average over.")] = 3,
    quick: Annotated[bool, typer.Option("--quick", help="A small version with one seed, and no download.")] = False,
) -> None:
    """Run a paper's experiments in the simulator, and write its table and plots."""
    from phalanx_cluster.experiments import fill_in_poster, rtc_paper

    folder, paper = out or Path("runs") / experiment, rtc_paper if experiment == "rtc" else fill_in_poster
    table = paper.reproduce(folder, data and data.resolve(), range(11, 12 if quick else 11 + seeds), quick)
    (folder / "table.md").write_text(table, encoding="utf-8")
    print(f"Test accuracy in percent.\n\n{table}\nThe table and plots are in {folder}")


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="The runs to show, or to compare.")],
    out: Annotated[
        Path | None, typer.Option(help="The file to write. Default: report.html in the first folder.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from phalanx_cluster.report import write

    write(folders, out := out or folders[0] / "report.html")
    print(f"The report is {out}")


def _new_folder(run_file: Path) -> Path:
    stem = Path("runs") / f"{run_file.stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Path(f"{stem}-{os.getpid()}") if stem.exists() else stem


def main() -> None:
    # gRPC would print a line for every failed handshake, and stall DataLoader workers with its fork handlers.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's text need not fit the terminal's encoding.
    try:
        app(prog_name="phalanx")
    except PhalanxError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        sys.exit(f"error: {error.filename or 'cannot write'}: {error.strerror}")
