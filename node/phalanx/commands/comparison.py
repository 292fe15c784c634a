"""The sites side by side, as the first table of a multi-centre paper shows them."""

from collections.abc import Iterator, Sequence

from phalanx.commands.card import Card
from phalanx.run.writing import shown
from phalanx.tables.cells import category
from phalanx.tables.reconcile import Joint
from phalanx.tables.summary import Summary

MOST_LINES, MOST_COLUMNS, MOST_CATEGORIES = 40, 100, 6
WIDEST = 32


def lines(sites: Sequence[Card], joint: Joint | None) -> Iterator[str]:
    total = sum(card.rows or 0 for card in sites)
    rows = [["", *(card.name for card in sites)], ["address", *(card.address or "only dials" for card in sites)]]
    if total:
        rows.append(["rows", *(f"{card.rows:,} ({(card.rows or 0) / total:.0%})" for card in sites)])
    told = joint.told if joint else {}
    used = [name for name, held in told.items() if any(each.kind != "unused" for each in held.values())]
    for name in used[:MOST_COLUMNS]:
        rows += _rows(name, [told[name].get(card.name) for card in sites])
    cells = [[shown(cell)[:WIDEST] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
    if len(used) > MOST_COLUMNS:
        yield f"and {len(used) - MOST_COLUMNS:,} more columns"
    yield ""
    for card in sites:
        if 2 * (card.rows or 0) > total:
            yield f"{card.name} claims most of the rows, and so of the weight. Make sure that its count is true."
    if joint and joint.settled:
        yield "Flagged, and settled:"
        yield from (f"  {shown(line)}" for line in joint.settled[:MOST_LINES])
        yield from [f"  and {len(joint.settled) - MOST_LINES:,} more"] * (len(joint.settled) > MOST_LINES)


def _rows(name: str, held: Sequence[Summary | None]) -> Iterator[list[str]]:
    yield [name, *map(_headline, held)]
    shares = [
        {category(key): share for key, share in each.shares.items()} if each and each.kind == "category" else {}
        for each in held
    ]
    names = {category(key): key for each in held if each and each.kind == "category" for key in each.shares}
    for key in sorted(names, key=lambda key: -max(each.get(key, 0) for each in shares))[:MOST_CATEGORIES]:
        yield [f"  {names[key]}", *(_percent(each[key]) if key in each else "-" * bool(each) for each in shares)]
    if any(each and each.missing for each in held):
        yield ["  (missing)", *(_percent(each.missing) if each and each.kind != "unused" else "" for each in held)]


def _headline(each: Summary | None) -> str:
    if each is None or each.kind == "unused":
        return "not in the file" if each is None else "unused"
    if each.kind == "date":
        return " to ".join(f"{year:.0f}" for year in each.range or ())
    return f"{each.mean:g} ± {each.spread:g}" if each.kind == "number" else ""


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
