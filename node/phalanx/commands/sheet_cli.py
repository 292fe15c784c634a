"""The commands that start a project, and those that read a spreadsheet."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from phalanx.commands.app import Source, app


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the project.")] = Path(),
    csv: Annotated[Path | None, typer.Option(help="A CSV file to learn from. Without it, a Python task.")] = None,
    label: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
) -> None:
    """Write a small project that runs as it is."""
    from phalanx.commands.init import init

    written = init(folder, csv, label)
    print(f"Wrote {' and '.join(map(str, written))}. Next: phalanx cluster {shlex.quote(str(written[0]))}")


@app.command()
def predict(
    source: Source,
    data: Annotated[Path, typer.Argument(metavar="ROWS.csv", help="The rows to score. They need no label.")],
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: standard output.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if the file leaves it in doubt.")] = None,
) -> None:
    """Score a CSV file with a model of the csv task."""
    from phalanx.commands.predict import predict
    from phalanx.store import files

    if out is None:
        print(predict(source, data, decimal), end="")
        return
    files.refuse_to_replace(out)
    with files.replacing(out) as scratch:
        scratch.write_text(predict(source, data, decimal), encoding="utf-8")
