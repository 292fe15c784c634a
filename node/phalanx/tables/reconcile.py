"""Bringing the sites' summaries into line: names, spellings, placeholders and units.

What can go wrong only mildly is settled. Where either guess could spoil the model unseen, the user is asked.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from statistics import median
from typing import Any, Self

from phalanx.errors import PhalanxError, unknown
from phalanx.run.task_section import LARGEST, Column, Schema
from phalanx.tables import draft
from phalanx.tables.cells import category
from phalanx.tables.sheet import fold
from phalanx.tables.summary import Summary, Table, is_suspect, rounded

SYNONYMS = (
    ({"yes", "y", "true", "t", "1", "positive", "pos"}, {"no", "n", "false", "f", "0", "negative", "neg"}),
    ({"male", "m", "man"}, {"female", "f", "woman"}),
)
MOST_COMPARED = 50
"""Names are compared for likeness in pairs, and so only this many of them."""
UNUSED = Summary(kind="unused")


@dataclass(frozen=True)
class Answers:
    ignore: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    respell: dict[tuple[str, str], str] = field(default_factory=dict)
    """From a column and a spelling to another spelling."""
    convert: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    """From a site and a column to a factor and an offset."""

    @classmethod
    def given(
        cls, ignore: list[str], keep: list[str], rename: list[str], respell: list[str], convert: list[str]
    ) -> Self:
        """From the command line."""

        def parts(texts: list[str], pattern: str, form: str) -> Iterator[tuple[str, ...]]:
            for text in texts:
                if not (match := re.fullmatch(pattern, text)):
                    raise PhalanxError(f"write {form}, not {text!r}")
                yield match.groups("0")

        number = r"(-?\d*\.?\d+(?:e-?\d+)?)"
        # An offset always follows a factor with a point, so that 0,45 is not taken for both.
        lines = parts(convert, f"(.+?):(.+)=(?!-?\\d+,\\d){number}(?:,{number})?", "--convert SITE:COLUMN=0.5[,OFFSET]")
        return cls(
            ignore,
            keep,
            {pair[0]: pair[1] for pair in parts(rename, "(.+?)=(.+)", "--rename OLD=NEW")},
            {(name, old): new for name, old, new in parts(respell, "(.+?):(.+?)=(.+)", "--respell COLUMN:OLD=NEW")},
            {(site, name): [float(factor), float(offset)] for site, name, factor, offset in lines},
        )


def bare(name: str) -> str:
    """Without the marks that join words. Those that carry meaning, as in A+, <5 or 1.5, stay."""
    return re.sub(r"(?<=[^\W\d_])[ _.-]+(?=[^\W_])|(?<=\d)[ _]+(?=[^\W\d_])", "", category(name))


def spellings(listed: Column, other: Column) -> dict[str, str]:
    """From the ways in which `other` writes the categories of `listed` to those categories."""
    names, key = listed.categories or [], _meanings([*(listed.categories or ()), *(other.categories or ())])
    meant, known = {key[name]: name for name in names}, set(map(category, names))
    written = {name: name for name in other.categories or ()} | other.spellings
    return {old: meant[key[new]] for old, new in written.items() if key[new] in meant and category(old) not in known}


def _meanings(names: Iterable[str]) -> dict[str, str]:
    """For each of a column's categories, a key that its other spellings have too."""
    key = {name: bare(name) for name in names}
    for pair in SYNONYMS:
        if set(key.values()) <= pair[0] | pair[1]:
            return {name: str(folded in pair[0]) for name, folded in key.items()}
    return key


def _option(flag: str, value: str) -> str:
    return f"{flag} {shlex.quote(value)}"


class Joint:
    """`columns` has each site's summary of each column, under the names and in the units that all will use."""

    def __init__(self, tables: Mapping[str, Table], rows: Mapping[str, int], answers: Answers) -> None:
        self.settled: list[str] = []
        self.questions: list[str] = []
        self.columns: dict[str, dict[str, Summary]] = defaultdict(dict)
        self.sites: dict[str, dict[str, Any]] = {site: {"names": {}, "lacks": [], "convert": {}} for site in tables}
        """What each site's entry of task.sites must say."""
        self._rows, self._answers = rows, answers
        self._spellings: dict[str, dict[str, str]] = defaultdict(dict)
        self._common: dict[str, str] = {}
        self._align(tables)
        self._kept = {self._known(name) for name in answers.keep}
        for name in {self._known(name) for name in answers.ignore}:
            if name == self.label:
                raise PhalanxError(f"{name!r} is the label, and cannot be left out")
            self._leave_out(name)
        for (site, name), line in answers.convert.items():
            self._convert(site, self._known(name), line)
        self._respelt = {(self._known(name), category(old)): new for (name, old), new in answers.respell.items()}
        self.told = {name: dict(held) for name, held in self.columns.items()}
        """The same, before anything was settled."""
        self._review_absences()
        for name in list(self.columns):
            self._review(name)

    def schema(self) -> Schema:
        """Only once there are no questions."""
        parts = {
            name: [(rows, held.get(site, UNUSED)) for site, rows in self._rows.items()]
            for name, held in self.columns.items()
        }
        made = draft.schema(parts, self.label, sum(self._rows.values()))
        specs = {self.label: made.label, **made.columns}
        for name, spec in specs.items():
            listed = {category(each): each for each in spec.categories or ()}
            others = {old: listed.get(category(new)) for old, new in self._spellings[name].items()}
            specs[name] = spec.model_copy(update={"spellings": {old: new for old, new in others.items() if new}})
        return made.model_copy(update={"label": specs.pop(self.label), "columns": specs})

    def lacks(self, site: str, names: Iterable[str]) -> list[str]:
        """A column that a site has left out stays out there, even if its file has it."""
        return [name for name in names if self.columns.get(name, {}).get(site, UNUSED).kind == "unused"]

    def _shared_name(self, site: str, own: str) -> str:
        renamed = next((new for old, new in self._answers.rename.items() if fold(old) == fold(own)), own)
        name = self._common.setdefault(bare(renamed), renamed)
        if site in self.columns.get(name, ()):
            name = own  # Two of one site's columns are never the same one.
        if fold(name) != fold(own):
            self.sites[site]["names"][name] = own
            self.settled.append(f"{site} calls {name!r} {own!r}.")
        return name

    def _align(self, tables: Mapping[str, Table]) -> None:
        for name in self._answers.rename.values():
            self._common.setdefault(bare(name), name)
        labels, times = {}, {}
        for site, table in tables.items():
            names: dict[str, str] = {}
            for own, each in sorted(table.columns.items(), key=lambda pair: bool(pair[1].between)):
                if each.between:
                    first, second = (names[end] for end in each.between)
                    name = f"days from {first} to {second}"
                    self.columns[name][site] = each.model_copy(update={"between": [first, second]})
                else:
                    names[own] = self._shared_name(site, own)
                    self.columns[names[own]][site] = each
            labels[site], times[site] = names[table.label], table.time and self._shared_name(site, table.time)
        self.label: str = Counter(labels.values()).most_common(1)[0][0]
        self.time: str | None = Counter(times.values()).most_common(1)[0][0]
        for what, usual, given in ("label", self.label, labels), ("time", self.time, times):
            for site, told in given.items():
                if told != usual:
                    same = _option("--rename", f"{told}={usual}")
                    way = f"If they are the same, add {same}" if told and usual else "All cards need --time, or none"
                    raise PhalanxError(f"{site}'s {what} is {told!r}, and the others' is {usual!r}. {way}")
        if len(events := {category(each.event): each.event for each in tables.values() if each.event}) > 1:
            raise PhalanxError(f"the cards name different events, {sorted(events)}; the sites must code it alike")
        self.event = next(iter(events.values()), None)
        # Which of two dates comes first may differ by site, but each site that has both can work out the span.
        for held in self.columns.values():
            if (span := next(iter(held.values()))).between:
                ends = [self.columns[end] for end in span.between]
                held |= {site: span for site in tables if site not in held and all(site in end for end in ends)}

    def _known(self, name: str) -> str:
        if (found := self._common.get(bare(name), name)) not in self.columns:
            raise unknown("column", name, list(self.columns)[:MOST_COMPARED])
        return found

    def _leave_out(self, name: str) -> None:
        for other, held in list(self.columns.items()):
            if other == name or name in (next(iter(held.values())).between or ()):
                del self.columns[other]

    def _convert(self, site: str, name: str, line: list[float]) -> None:
        if site not in self.sites:
            raise unknown("site", site, self.sites)
        each, (factor, offset) = self.columns[name].get(site, UNUSED), line
        if each.kind != "number" or not each.range or each.between:
            raise PhalanxError(f"{name!r} is not a number in {site}'s file, so it cannot be converted")
        spread = abs(factor) * each.spread
        if not abs(factor) * max(*map(abs, each.range), each.spread) + abs(offset) < LARGEST or not factor:
            raise PhalanxError(f"{factor:g} and {offset:g} are no factor and offset for {name!r}")

        def converted(values: Iterable[float]) -> list[float]:
            return sorted(rounded(factor * value + offset, spread / 10) for value in values)

        changes = {"mean": converted([each.mean])[0], "spread": rounded(spread, spread), "range": converted(each.range)}
        changes |= {"groups": converted(each.groups or map(float, each.shares)), "shares": {}}
        self.columns[name][site], self.sites[site]["convert"][name] = each.model_copy(update=changes), line

    def _review_absences(self) -> None:
        partial = [name for name, held in self.columns.items() if len(held) < len(self.sites)]
        for name in partial[:MOST_COMPARED]:
            held = self.columns[name]
            apart = {bare(each): each for each in partial[:MOST_COMPARED] if held.keys().isdisjoint(self.columns[each])}
            alike = get_close_matches(bare(name), apart, 1, 0.8) or [
                each for each in apart if bare(name)[:4] == each[:4]
            ]
            other = apart[alike[0]] if alike else name
            if not {name, other} & self._kept and (len(held), name) < (len(self.columns[other]), other):
                self.questions.append(
                    f"Is {name!r} at {', '.join(held)} the same as {other!r}? If so, add "
                    f"{_option('--rename', f'{name}={other}')}. If not, add {_option('--keep', other)}."
                )
        for name in partial:
            if held := self.columns.get(name, {}):
                absent = ", ".join(site for site in self.sites if site not in held)
                if 2 * len(held) > len(self.sites) or name in self._kept:
                    self.settled.append(f"{name!r} is not in the file of {absent}, where it counts as missing.")
                else:
                    self.settled.append(f"{name!r} is left out, since {absent} lack it; --keep would use it.")
                    self._leave_out(name)

    def _review(self, name: str) -> None:
        held = self.columns[name]
        used = {site: each for site, each in held.items() if each.kind != "unused"}
        if used and (idle := [site for site in held if site not in used]):
            self.settled.append(
                f"{name!r} is nearly empty or left out at {', '.join(idle)}, where it counts as missing."
            )
        if len({each.kind for each in used.values()}) > 1:
            used = _one_kind(used, name == self.label)
        if len(kinds := {each.kind for each in used.values()}) > 1:
            sides = "; ".join(f"a {each.kind} at {site}" for site, each in used.items())
            self.questions.append(
                f"{name!r} is {sides}. Have the cards made again with --number, --category or --date for it, "
                f"or add {_option('--ignore', name)}."
            )
        elif kinds == {"category"}:
            used = self._review_spellings(name, used)
        elif kinds == {"number"}:
            used = self._review_placeholders(name, used)
            self._review_units(name, {site: each for site, each in used.items() if each.kind == "number"})
        held |= used

    def _review_spellings(self, name: str, used: dict[str, Summary]) -> dict[str, Summary]:
        wanted = {old: new for (column, old), new in self._respelt.items() if column == name}
        own = {site: [wanted.get(category(each), each) for each in summary.shares] for site, summary in used.items()}
        key = _meanings(each for names in own.values() for each in names)
        # Two spellings that one site tells apart are two categories.
        for names in own.values():
            counts = Counter(key[each] for each in set(names))
            key |= {each: category(each) for each in names if counts[key[each]] > 1}
        first = {key[each]: each for names in reversed(own.values()) for each in names}
        for site, summary in used.items():
            shares: dict[str, float] = defaultdict(float)
            for (old, share), each in zip(summary.shares.items(), own[site], strict=True):
                shares[new := first[key[each]]] += share
                if category(old) != category(new):
                    self._spellings[name][old] = new
                    self.settled.append(f"{name!r}: {old!r} at {site} is read as {new!r}.")
            used[site] = summary.model_copy(update={"shares": dict(shares)})
        if name not in self._kept:
            self._ask_about_strangers(name, {site: set(map(category, each.shares)) for site, each in used.items()})
        return used

    def _ask_about_strangers(self, name: str, held: dict[str, set[str]]) -> None:
        for site, own in held.items():
            others = set().union(*(each for other, each in held.items() if other != site))
            only, lacked = sorted(own - others)[:MOST_COMPARED], sorted(others - own)[:MOST_COMPARED]
            if not only or not lacked:
                continue
            worded = [each for each in only if not re.search(r"\d", each)]
            alike = [(each, near) for each in worded for near in get_close_matches(each, lacked, 1, 0.85)]
            foreign = own.isdisjoint(others) and 1 < len(own) <= 4 and len(others) <= 4 + 4 * (name == self.label)
            two_ways = name == self.label and all(len(each) == 2 for each in held.values())
            if alike or foreign or two_ways:
                example = _option("--respell", "{}:{}={}".format(name, *(alike or [(only[0], lacked[0])])[0]))
                self.questions.append(
                    f"{name!r} has {only[:6]} only at {site}, which lacks {lacked[:6]}. If some mean the same, say so "
                    f"as in {example}. If not, add {_option('--keep', name)}."
                )
                return

    def _review_placeholders(self, name: str, used: dict[str, Summary]) -> dict[str, Summary]:
        varied = [each for each in used.values() if each.groups]
        for site, each in used.items():
            constant = not each.spread and is_suspect(each.mean, name == self.label)
            if constant and varied and name not in self._kept and _never(each.mean, varied):
                self.settled.append(f"{name!r} is always {each.mean:g} at {site}, which counts as missing.")
                used[site] = Summary(kind="unused", placeholders=[each.mean])
                continue
            if not each.spread and varied:
                self.settled.append(f"{name!r} is always {each.mean:g} at {site}, which is taken as true.")
            real = [value for value in each.placeholders if name in self._kept or _is_usual(value, used.values())]
            numbers = [value for value in each.placeholders if not isinstance(value, str)]
            used[site] = each.model_copy(update={"placeholders": [v for v in each.placeholders if v not in real]})
            for value in numbers:
                fate = "is taken as true" if value in real else "is a placeholder, and counts as missing"
                self.settled.append(f"{name!r}: {value:g} at {site} lies apart from its other values. It {fate}.")
        return used

    def _review_units(self, name: str, used: dict[str, Summary]) -> None:
        if name in self._kept or len(used) < 2:
            return
        # The site in the middle stands for all, so that one odd card cannot make the others look odd.
        ranked = sorted(used, key=lambda site: (abs(used[site].mean) + used[site].spread, site))
        middle = ranked[len(ranked) // 2] if len(ranked) > 2 else max(used, key=self._rows.__getitem__)
        for site, each in used.items():
            if site != middle and _other_units(each, usual := used[middle]):
                guess = f"{usual.mean / each.mean:.2g}" if each.mean * usual.mean > 0 else "FACTOR"
                self.questions.append(
                    f"{name!r} is {each.mean:g} ± {each.spread:g} at {site}, and {usual.mean:g} ± {usual.spread:g} at "
                    f"{middle}. If the units differ, give the exact factor, as in "
                    f"{_option('--convert', f'{site}:{name}={guess}')}. If the sites really differ so, add "
                    f"{_option('--keep', name)}."
                )


def _one_kind(used: dict[str, Summary], label: bool) -> dict[str, Summary]:
    """A number with few values may be a category elsewhere, and a label with few may be a number."""
    numbers = [each for each in used.values() if each.kind == "number"]
    if not label and all(each.shares and not each.groups for each in numbers):
        return {
            site: each.model_copy(update={"kind": "category"}) if each.kind == "number" else each
            for site, each in used.items()
        }
    for site, each in used.items():
        if label and each.kind == "category" and all(re.fullmatch(r"-?\d{1,15}", name) for name in each.shares):
            values = list(map(float, each.shares)) or [0.0]
            low, high = min(values), max(values)
            used[site] = Summary(kind="number", mean=median(values), spread=(high - low) / 3, range=[low, high])
    return used


def _never(value: float, varied: list[Summary]) -> bool:
    return all(each.range and not each.range[0] <= value <= each.range[1] for each in varied)


def _is_usual(value: float | str, summaries: Iterable[Summary]) -> bool:
    return not isinstance(value, str) and not _never(value, [each for each in summaries if each.spread])


def _other_units(one: Summary, other: Summary) -> bool:
    wider, narrower = max(one.spread, other.spread), min(one.spread, other.spread)
    gap = abs(one.mean - other.mean)
    if narrower and wider > 100 * narrower:
        return True
    if not (one.groups and other.groups):
        return gap > 10 * wider > 0 or (not wider and gap > 1e6)
    small, large = sorted(abs(median(each.groups)) for each in (one, other))
    ratio = large / small if small else 1.0
    # Other units scale the spread as they do the values. Another population seldom does.
    alike = narrower > 0 and (one.spread > other.spread) == (abs(one.mean) > abs(other.mean))
    alike = alike and 0.5 < wider / narrower / ratio < 2
    return gap > 6 * wider or (alike and (ratio > 6 or (ratio > 1.8 and gap > 1.5 * wider)))
