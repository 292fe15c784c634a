"""The commands that run one site, and that hand on its model."""

import logging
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
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep running after the end, and hand the model to sites that missed it.")
    ] = False,
    copied: Annotated[
        Path | None,
        typer.Option("--from", metavar="FOLDER", help="Take the finished model from a copy of another site's folder."),
    ] = None,
) -> None:
    """Run one site's node. It resumes by itself after a stop or a crash."""
    from phalanx.daemon import site

    here = site.load(run_file, name, overrides or [], key, out, listen, data)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("phalanx").setLevel(logging.INFO)

    from phalanx.commands.models import locate
    from phalanx.commands.outcome import Announcer
    from phalanx.daemon import process
    from phalanx.daemon.node import Node

    process.tune_allocator()
    hooks, copy = Announcer(here.folder, stay), copied and locate(copied)
    result = process.serve(lambda: Node(here.run, here.identity, here.folder, hooks, copy=copy), here.listen, metrics)
    raise typer.Exit(int(result.verdict == "failed"))


@app.command()
def verify(
    source: Source,
    run_file: Annotated[Path, typer.Option("--run", metavar="RUN.toml", help="The run file.")],
    overrides: Overrides = None,
) -> None:
    """Check that a model is the one that the sites signed, and say who took part. It needs no key and no network."""
    from phalanx.commands.verify import verify
    from phalanx.run import runfile

    print(*verify(source, runfile.load(run_file, overrides or [])), sep="\n")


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

    was_running, unreached, over = leave(site.load(run_file, name, overrides or [], key, out))
    if unreached:
        causes = "; ".join(f"{member}: {cause}" for member, cause in unreached.items())
        told = " Any that had a link with its node heard from the node." if was_running else ""
        raise PhalanxError(
            f"{name} has left, but not every neighbour confirmed it ({causes}).{told} "
            "Run this again while they run, or have them run `phalanx forget`, which erases what they remember"
        )
    sequel = f"signed the final model ({', '.join(over)}), and erased what it remembered then" if over else ""
    print(f"{name} has left, and every neighbour has been told{sequel and f', or has {sequel}'}.")


@app.command()
def forget(
    place: Annotated[Path, typer.Argument(metavar="RUN.toml|FOLDER", help="A site's run file, or an --out folder.")],
    name: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Do it for this site alone.")] = None,
) -> None:
    """Erase all that a node that is not running remembers of its neighbours. Its model and checkpoints stay."""
    from phalanx.commands.leave import forget
    from phalanx.store import lock

    for folder in forget((lock.home(place) if place.is_file() else place) / (name or "")):
        print(f"{folder} now holds nothing about its neighbours' data.")


@app.command()
def export(
    source: Source,
    out: Annotated[Path, typer.Option(help="The file to write: .safetensors or .onnx.")] = Path("model.safetensors"),
    node: Annotated[str | None, typer.Option(help="Whose folder to take it from, in a cluster.")] = None,
    trained: Annotated[bool, typer.Option("--trained", help="Leave out the frozen parameters.")] = False,
    with_local: Annotated[
        bool, typer.Option("--with-local", help="Put in the parts that are this site's own.")
    ] = False,
    adapter: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write a peft model's adapter there, and no model.")
    ] = None,
    run_file: Annotated[
        Path | None, typer.Option("--run", metavar="RUN.toml", help="For ONNX: the run file, to build your own model.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write a run's model, with its hash, its receipt and where it came from."""
    from phalanx.commands import models
    from phalanx.run import runfile

    if adapter:
        print(*models.export_adapter(source, node, adapter), sep="  ")
    else:
        run = runfile.load(run_file, overrides or []) if run_file else None
        print(models.export(source, node, out, trained, with_local, run), out, sep="  ")
