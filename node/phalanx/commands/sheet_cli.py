"""The commands that start a project or a consortium, and those that read a spreadsheet."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from phalanx.commands.app import Overrides, RunFile, Source, app
from phalanx.errors import PhalanxError

if TYPE_CHECKING:
    from phalanx.commands import columns
    from phalanx.run.task_section import Reading


def _repeated(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} May be repeated.")


Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")]
Time = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="For survival: the time to the event, which the label then marks.")
]
Event = Annotated[
    str | None, typer.Option(metavar="VALUE", help="With --time: the label's value for the event, if it is not plain.")
]
Ignore = Annotated[list[str] | None, _repeated("COLUMN", "Leave a column out.")]
Number = Annotated[list[str] | None, _repeated("COLUMN", "Take a column, or the label, as a number.")]
Category = Annotated[list[str] | None, _repeated("COLUMN", "Take a column, or the label, as categories.")]
Date = Annotated[list[str] | None, _repeated("COLUMN", "Take a column as a date.")]
Missing = Annotated[list[str] | None, _repeated("TEXT", "A cell that stands for a missing value.")]
Encoding = Annotated[str | None, typer.Option(help="Such as windows-1252, for a text file that is not UTF-8.")]
Decimal = Annotated[Literal[".", ","] | None, typer.Option(help="The decimal mark, if the file leaves it in doubt.")]
Dates = Annotated[
    Literal["dmy", "mdy"] | None, typer.Option(help="Whether the day or the month is first, if that is in doubt.")
]
Header = Annotated[str | None, typer.Option(metavar="A,B,C", help="The columns' names, for a file with no header.")]
NoHeader = Annotated[bool, typer.Option("--no-header", help='Call the columns "column 1", "column 2" and so on.')]
Worksheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook, if several would do.")]
WhoseFile = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="Read the file with this site's names, units and options.")
]
Threshold = Annotated[
    float | None, typer.Option(help="The probability above which a rare class, or else the second, is predicted.")
]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the project.")] = Path(),
    csv: Annotated[
        Path | None, typer.Option(help="A CSV, xlsx or Parquet file to learn from. Without it, a Python task.")
    ] = None,
    label: Label = None,
    time: Time = None,
    event: Event = None,
    ignore: Ignore = None,
    number: Number = None,
    category: Category = None,
    date: Date = None,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    header: Header = None,
    no_header: NoHeader = False,
    worksheet: Worksheet = None,
) -> None:
    """Write a small project that runs as it is."""
    options = locals()

    from phalanx.commands.init import init

    written = init(folder, _source("--csv", csv, options))
    print(f"Wrote {' and '.join(map(str, written))}. Next: phalanx cluster {shlex.quote(str(written[0]))}")


@app.command()
def card(
    name: Annotated[str, typer.Argument(help="The site's name in the run file.")],
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where others reach it. Left out, it only dials.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="The site's CSV, xlsx or Parquet file.")] = None,
    label: Label = None,
    time: Time = None,
    event: Event = None,
    rows: Annotated[int | None, typer.Option(help="How many rows it has, for a task of your own.")] = None,
    relay: Annotated[bool, typer.Option("--relay", help="This machine carries links, and does not train.")] = False,
    ignore: Ignore = None,
    number: Number = None,
    category: Category = None,
    date: Date = None,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    header: Header = None,
    no_header: NoHeader = False,
    worksheet: Worksheet = None,
) -> None:
    """Write NAME.card, which tells the others of this site, and keys/NAME.key unless there is one."""
    options = locals()

    from phalanx.commands.card import write

    path = write(name, address, relay, rows, _source("--data", data, options), Path())
    print(f"Wrote {path}. Read it, and send it to whoever runs `phalanx assemble`. Keep keys/{name}.key secret.")


@app.command()
def assemble(
    cards: Annotated[list[Path], typer.Argument(metavar="CARD...", help="The cards of all sites and relays.")],
    out: Annotated[Path, typer.Option(help="The run file. If it exists, this makes its next revision.")],
    overrides: Overrides = None,
    ignore: Ignore = None,
    keep: Annotated[list[str] | None, _repeated("COLUMN", "Use a column as the sites have it.")] = None,
    rename: Annotated[list[str] | None, _repeated("OLD=NEW", "Two names mean the same column.")] = None,
    respell: Annotated[list[str] | None, _repeated("COLUMN:OLD=NEW", "Two spellings mean the same category.")] = None,
    convert: Annotated[
        list[str] | None, _repeated("SITE:COLUMN=FACTOR[,OFFSET]", "Bring a site's column to the others' units.")
    ] = None,
    redraft: Annotated[
        bool, typer.Option("--redraft", help="Give the next revision a new schema. Training then starts afresh.")
    ] = False,
) -> None:
    """Turn the cards into one self-contained run file, and show the sites side by side."""
    from phalanx.commands.assemble import assemble
    from phalanx.tables.reconcile import Answers

    answers = Answers.given(ignore or [], keep or [], rename or [], respell or [], convert or [])
    assemble(cards, out, overrides or [], answers, redraft)


@app.command()
def fingerprint(run_file: RunFile) -> None:
    """Print a run file's fingerprint, which sites can compare by phone."""
    from phalanx.commands.assemble import fingerprint

    print(fingerprint(run_file))


@app.command()
def predict(
    source: Source,
    data: Annotated[Path, typer.Argument(metavar="ROWS.csv", help="The rows to score. They need no label.")],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write. Default: standard output.")] = None,
    threshold: Threshold = None,
    site: WhoseFile = None,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    header: Header = None,
    no_header: NoHeader = False,
    worksheet: Worksheet = None,
) -> None:
    """Score a CSV, xlsx or Parquet file with a model of the csv task."""
    reading = _reading(locals())

    from phalanx.commands.predict import load
    from phalanx.store import files
    from phalanx.tasks.predictions import predict

    if out is None:
        sys.stdout.buffer.write(predict(load(source, threshold), data, reading, site).encode())
        return
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise PhalanxError(f"predictions are written as CSV, so name the file {out.with_suffix('.csv')}")
    files.refuse_to_replace(out)
    with files.replacing(out) as scratch:
        scratch.write_text(predict(load(source, threshold), data, reading, site), encoding="utf-8")


@app.command()
def evaluate(
    source: Source,
    data: Annotated[Path, typer.Argument(metavar="ROWS.csv", help="The rows to score, with their labels.")],
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The label, if it has another name here.")] = None,
    threshold: Threshold = None,
    site: WhoseFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    header: Header = None,
    no_header: NoHeader = False,
    worksheet: Worksheet = None,
) -> None:
    """Say how good a model of the csv task is on a labelled file, and which columns matter."""
    reading = _reading(locals())

    from phalanx.commands.predict import evaluate, load

    sys.stdout.buffer.write(f"{evaluate(load(source, threshold), data, reading, site, label, as_json)}\n".encode())


def _reading(options: dict[str, Any]) -> "Reading":
    from phalanx.run.task_section import Reading

    header = options["header"].split(",") if options["header"] else [] if options["no_header"] else None
    given = {key: options[key] for key in Reading.model_fields} | {"header": header}
    return Reading.model_validate({key: value for key, value in given.items() if value is not None})


def _source(flag: str, path: Path | None, options: dict[str, Any]) -> "columns.Source | None":
    from phalanx.commands import columns
    from phalanx.tables.kinds import Kind
    from phalanx.tables.summary import Wishes

    if bool(path) != bool(options["label"]) or (options["time"] and not path):
        raise PhalanxError(f"{flag} and --label go together: the file, and the column to predict")
    if options["event"] and not options["time"]:
        raise PhalanxError("--event is for a survival model, which needs --time")
    flags: dict[str, Kind] = {"number": "number", "category": "category", "date": "date", "ignore": "unused"}
    kinds = {name: kind for option, kind in flags.items() for name in options[option] or ()}
    wishes = Wishes(options["label"], options["time"], options["event"], kinds)
    return columns.Source(path, wishes, _reading(options)) if path else None
