"""A run's outcome in words, for the console and `status`."""

from collections.abc import Mapping, Sequence

from phalanx.protocol.statements import Scores
from phalanx.store import scores

SITES_ACROSS = 6


def last_line(verdict: str, findings: Sequence[str], model: str | None) -> str:
    whole = f"Every site's data counted to the end, and all hold the model {(model or '')[:12]}."
    return f"Verdict: {verdict}. {' '.join(findings) or whole}"


def score_lines(sites: Mapping[str, Scores], whole: Scores | None, names: Sequence[str]) -> list[str]:
    """A plain table. Many sites go down the page, with only the leading figures."""
    rows = scores.table(sites, whole, names)
    if len(sites) > SITES_ACROSS:
        rows = [list(row) for row in zip(*rows[:5], strict=True)]
    rows = [["".join(filter(str.isprintable, cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for title, *cells in rows]
