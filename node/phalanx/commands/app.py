"""The command line, and the options that its commands share.

Each command imports what it uses only when it is called, so that `--help` is instant.
"""

from pathlib import Path
from typing import Annotated

import typer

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
    Path | None,
    typer.Option(
        "--key", help="This site's private key. Default: beside its certificate, or keys/NAME.key beside the run file."
    ),
]
Listen = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to listen, if not at the port that the run file lists."),
]
DataFile = Annotated[Path | None, typer.Option("--data", help="This site's own data, in place of task.data.")]
Source = Annotated[Path, typer.Argument(metavar="MODEL", help="A model's file, or the folder of a node or a run.")]
SiteFolder = Annotated[
    Path | None, typer.Option("--out", help="Checkpoints and results. Default: runs/RUN/NAME beside the run file.")
]


LinkOption = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="MBIT/S MS", help="Say how long the run takes with this uplink at each site, and this delay."),
]
