"""The commands that one site needs. Each imports what it uses, so that `--help` is instant."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from phalanx.errors import PhalanxError

app = typer.Typer(
    help="Serverless PyTorch training for sites that cannot pool data, where some lie and some vanish.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunFile = Annotated[Path, typer.Argument(metavar="RUN.toml", help="The run file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key of the run file. May be repeated."),
]
SiteName = Annotated[str, typer.Option("--as", metavar="NAME", help="Which of the run's peers this is.")]
KeyFile = Annotated[
    Path | None, typer.Option("--key", help="This site's private key. Default: NAME.key beside its certificate.")
]
SiteFolder = Annotated[
    Path | None, typer.Option("--out", help="Checkpoints and results. Default: runs/RUN/NAME beside the run file.")
]


@app.command()
def keygen(
    name: Annotated[str, typer.Argument(help="The site's name in the run file.")],
    out: Annotated[Path, typer.Option(help="The folder for NAME.key and NAME.crt.")] = Path("keys"),
) -> None:
    """Make a site's private key, and the certificate that it shares."""
    import json

    from phalanx.config import check_name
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
) -> None:
    """Run one site's node. It resumes by itself after a stop or a crash."""
    from phalanx import site

    here = site.load(run_file, name, overrides or [], key, out, listen)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("phalanx").setLevel(logging.INFO)

    from phalanx.daemon import process
    from phalanx.daemon.node import Node

    process.tune_allocator()
    result = process.serve(Node(here.run, here.identity, here.folder), here.listen)
    if result.state == "stranded":
        raise PhalanxError(f"no neighbour is left at round {result.round}; the same command resumes from there")
    if result.state == "stopped":
        print(f"Stopped at round {result.round}. The same command resumes from there.")
    else:
        print(f"Finished {result.round} rounds. The model is {here.folder / 'model.safetensors'}")
