"""What a run comes to: complete, partial or failed, and the sentences that say why."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from phalanx.protocol.statements import Gap, GapKind, Seal

Verdict = Literal["complete", "partial", "failed"]

PHRASES: dict[GapKind, str] = {
    "missing": "was missing",
    "filled-in": "was filled in for by a virtual agent",
    "left-out": "was left out for updates at odds with the rest",
    "withdrew": "had withdrawn",
    "diverged": "diverged, and its data did not count",
    "rested": "only mixed, and its data did not count",
}
ALL_DIVERGED = (
    "Training diverged at every site. Divide training.lr by ten, and look for unscaled or strongly correlated inputs, "
    "outliers and NaN."
)


class Judgement(NamedTuple):
    verdict: Verdict
    findings: list[str]
    """Sentences on all that keeps the run from being complete."""


def are_enough(members: Sequence[str], seals: Mapping[str, Seal]) -> bool:
    """A model needs two signers, unless there is one member, or one of two has finished beside the other's agent."""
    beside_agent = len(members) == 2 and any(_lasting(seal, "filled-in") for seal in seals.values())
    return len(seals) >= (1 if beside_agent else min(2, len(members)))


def judge(members: Sequence[str], seals: Mapping[str, Seal], viewer: str | None = None) -> Judgement:
    """From the seals of one model. A `viewer` does not take the word of those that it has left out."""
    if not are_enough(members, seals):
        return Judgement("failed", ["No other site holds this site's model: it ended alone, or apart from the others."])
    gaps = {gap.site: gap for seal in seals.values() for gap in _lasting(seal) if gap.kind == "diverged"}
    if all(any(gap.site == site for gap in _lasting(seal, "diverged")) for site, seal in seals.items()):
        return Judgement("failed", [ALL_DIVERGED])
    doubted = {gap.site for gap in _lasting(seals[viewer], "left-out")} if viewer and viewer in seals else set()
    findings = []
    for site in members:
        # Those who saw a diverged site's steps distrust it, and its own word is the better explanation.
        kinds = [kind for kind in PHRASES if not (kind == "left-out" and site in gaps)]
        clauses = [clause for kind in kinds if (clause := _clause(site, kind, seals, doubted))]
        if site not in seals:
            clauses.append("did not sign the model")
        if clauses:
            findings.append(f"{site} {_listed(clauses)}.")
    return Judgement("partial" if findings else "complete", findings)


def interruptions(seals: Mapping[str, Seal]) -> list[str]:
    """Sentences on the gaps that were over before the end."""
    spans: dict[tuple[str, GapKind], tuple[int, int, str]] = {}
    for seal in seals.values():
        for gap in seal.gaps:
            if gap.until is not None:
                since, until, _ = spans.get((gap.site, gap.kind), (gap.since, gap.until, ""))
                spans[gap.site, gap.kind] = min(since, gap.since), max(until, gap.until), _unit(seal)
    return [
        f"{site} {PHRASES[kind]} for a time between {unit}s {since} and {until}."
        for (site, kind), (since, until, unit) in spans.items()
    ]


def other_settings(seals: Mapping[str, Seal], digest: str) -> list[str]:
    return [f"{site} ran a run file with other settings." for site, seal in seals.items() if seal.run_file != digest]


def _clause(site: str, kind: GapKind, seals: Mapping[str, Seal], doubted: set[str]) -> str | None:
    claims = {
        witness: gap.since
        for witness, seal in seals.items()
        for gap in _lasting(seal, kind)
        if gap.site == site and (witness == site or (witness not in doubted and kind not in ("diverged", "rested")))
    }
    if not claims:
        return None
    first = min(claims, key=claims.__getitem__)
    source = f" at {first}" if kind == "filled-in" else ""
    if kind == "left-out" or (site in seals and site not in claims):
        source = f" according to {_listed(list(claims))}"
    return f"{PHRASES[kind]}{source} from {_unit(seals[first])} {claims[first]}"


def _lasting(seal: Seal, kind: GapKind | None = None) -> list[Gap]:
    return [gap for gap in seal.gaps if gap.until is None and kind in (None, gap.kind)]


def _unit(seal: Seal) -> str:
    return "round" if seal.steps is None else "step"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
