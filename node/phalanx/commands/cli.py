"""The commands that run one site, and that hand on its model."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from phalanx.commands.app import DataFile, KeyFile, Overrides, RunFile, SiteFolder, SiteName, Source, app
from phalanx.errors import PhalanxError


@app.command()
def keygen(
    name: Annotated[str, typer.Argument(help="The site's name in the run file.")],
    out: Annotated[Path, typer.Option(help="The folder for NAME.key and NAME.crt.")] = Path("keys"),
) -> None:
    """Make a site's private key, and the certificate that it shares."""
    import json

    from phalanx.run.fields import check_name
    from phalanx.transport import identity

    try:
        check_name(name)
    except ValueError as error:
        raise PhalanxError(f"{name!r}: {error}") from None
    key, certificate = identity.generate(name, out)
    print(f"Keep {key} secret. Share {certificate}, and list it in the run file:\n")
    print(f'[[peers]]\nname = "{name}"\ncertificate = {json.dumps(str(certificate), ensure_ascii=False)}')
    print('address = "HOST:PORT"  # leave it out if this site can only dial')


@app.command()
def run(
    run_file: RunFile,
    name: SiteName,
    overrides: Overrides = None,
    key: KeyFile = None,
    out: SiteFolder = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not at the advertised address.")
    ] = None,
    data: DataFile = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback unless a host is given."),
    ] = None,
    stay: Annotated[bool, typer.Option("--stay", help="Idle after finishing, for supervisors that restart.")] = False,
) -> None:
    """Run one site's node. It resumes by itself after a stop or a crash."""
    from phalanx.daemon import site
    from phalanx.store import lock

    here = site.load(run_file, name, overrides or [], key, out, listen, data)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("phalanx").setLevel(logging.INFO)

    from phalanx.daemon import process
    from phalanx.daemon.node import Node

    process.tune_allocator()
    result = process.serve(lambda: Node(here.run, here.identity, here.folder), here.listen, metrics)
    if result.state == "stranded":
        raise PhalanxError(f"no neighbour is left at round {result.round}; the same command resumes from there")
    if result.epsilon is not None:
        print(f"Privacy spent so far: ε = {result.epsilon:.3g}")
    if result.budget_spent_at is not None:
        print(f"The budget ran out, so this site's rows were not trained on from round {result.budget_spent_at}.")
    if lock.has_left(here.folder):
        print(f"Left the run at round {result.round}.")
    elif result.state == "stopped":
        print(f"Stopped at round {result.round}. The same command resumes from there.")
    else:
        length = f"{result.steps} steps in {result.round} rounds" if result.steps else f"{result.round} rounds"
        print(f"Finished {length}. The model is {here.folder / 'model.safetensors'}", flush=True)
        if stay:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            signal.pause()


@app.command()
def status(
    place: Annotated[Path, typer.Argument(metavar="RUN.toml|FOLDER", help="A site's run file, or an --out folder.")],
    name: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Show this site alone.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Print once instead of following.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print once, as JSON.")] = False,
) -> None:
    """Show a node's progress, and what it makes of each neighbour."""
    from phalanx.commands.status import show
    from phalanx.store import lock

    raise typer.Exit(show((lock.home(place) if place.is_file() else place) / (name or ""), as_json, once))


@app.command()
def leave(
    run_file: RunFile, name: SiteName, overrides: Overrides = None, key: KeyFile = None, out: SiteFolder = None
) -> None:
    """Withdraw a site for good: no agent replaces it, and its neighbours erase what they remember of it."""
    from phalanx.commands.leave import leave
    from phalanx.daemon import site

    was_running, unreached = leave(site.load(run_file, name, overrides or [], key, out))
    if unreached:
        causes = "; ".join(f"{member}: {cause}" for member, cause in unreached.items())
        told = " Any that had a link with its node heard from the node." if was_running else ""
        raise PhalanxError(
            f"{name} has left, but not every neighbour confirmed it ({causes}).{told} "
            f"Run this again later, or have them set fill_in = false in {name}'s [[peers]] entry"
        )
    print(f"{name} has left, and every neighbour has been told.")


@app.command()
def export(
    source: Source,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("model.safetensors"),
    node: Annotated[str | None, typer.Option(help="Whose model to take from a cluster. Default: the first.")] = None,
    trained: Annotated[bool, typer.Option("--trained", help="Leave out the frozen parameters.")] = False,
    adapter: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write a peft model's adapter there, and no model.")
    ] = None,
) -> None:
    """Write a run's model, with its hash and where it came from."""
    from phalanx.commands import models

    if adapter:
        print(*models.export_adapter(source, node, adapter), sep="  ")
    else:
        print(models.export(source, node, out, trained), out, sep="  ")
