"""`phalanx report`: one HTML file that needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from phalanx.errors import PhalanxError
from phalanx.store import files
from phalanx_cluster.report import charts, story

MARK = '<meta name="generator" content="phalanx">'


def write(folders: Sequence[Path], out: Path) -> None:
    if out.exists() and MARK.encode() not in out.read_bytes()[:200]:
        raise PhalanxError(f"{out} already exists, and is not a report; choose another --out")
    runs = [story.read(folder) for folder in folders]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("phalanx_cluster.report", "."), autoescape=True)
    page = environment.get_template("page.html").render(runs=runs, charts=charts)
    with files.replacing(out) as scratch:
        scratch.write_text(page, encoding="utf-8")
