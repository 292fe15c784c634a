"""The top of the report: whether to trust the model, as questions that a partner would ask."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from phalanx.errors import PhalanxError
from phalanx.protocol.statements import Scores
from phalanx.store import receipt, results, scores
from phalanx.store.results import Result

HEADLINES = {
    "complete": "Every site took part to the end, and all hold the same model.",
    "partial": "There is a shared model, but not every site's data counted to the end.",
    "useless": "Do not use this model. The sites share it, but it has not learned the task.",
    "failed": "Do not use this run. It has no finished model.",
    "unfinished": "This run has not ended, so there is no model to judge yet.",
    "unjudged": "This run is from a release that gave no verdict.",
    "altered": "Do not use this model. Its file is not the one that the sites signed.",
}


class Answer(NamedTuple):
    question: str
    mark: Literal["good", "mixed", "bad", "unknown"]
    lines: list[str]


@dataclass
class Outcome:
    kind: str
    """A key of HEADLINES."""
    verdict: str | None
    answers: list[Answer]
    table: list[list[str]]
    model: str | None = None

    @property
    def headline(self) -> str:
        return HEADLINES[self.kind]


def read(folder: Path, summary: Mapping[str, Any]) -> Outcome:
    """`folder` is one site's, or else a cluster's with this `summary`."""
    places = [folder / name for name in summary.get("holders", ())] if summary else [folder]
    found = {place: result for place in places if (result := results.read(place))}
    place, first = next(iter(found.items()), (folder, None))
    verdict = summary.get("verdict") if summary else first and first.verdict
    findings = summary.get("findings", []) if summary else first.findings if first else []
    if not verdict:
        return Outcome("unjudged" if first or (summary and "verdict" not in summary) else "unfinished", None, [], [])
    if verdict == "failed" or not first:
        return Outcome("failed", verdict, [Answer("What went wrong?", "bad", findings)], [])
    sites = {each.site or "": scores.of(each.score) for each in found.values()} if summary else first.sites
    sites = dict(sorted(sites.items(), key=lambda pair: pair[0] != first.site))  # A phone shows only the first few.
    whole, model = scores.pool(sites.values()), place / results.MODEL
    objection = scores.objection(whole, first.classes)
    gaps = [finding for finding in findings if finding != objection]
    same = _same_model(first, model)
    answers = [
        _quality(whole, sites, objection, first),
        _gain(list(found.values()), several=bool(summary)),
        Answer(
            "Did every site's data count?", "mixed" if gaps else "good", (gaps or ["Yes, to the end."]) + first.remarks
        ),
        same,
        _privacy(list(found.values())),
    ]
    kind = "altered" if same.mark == "bad" else "useless" if objection else verdict
    return Outcome(kind, verdict, answers, scores.table(sites, whole, first.classes, recalls=100), first.model)


def _quality(whole: Scores | None, sites: Mapping[str, Scores], objection: str | None, first: Result) -> Answer:
    question = "How good is the model?"
    if not whole:
        return Answer(
            question, "unknown", ["Nobody knows: this site has no test rows, and no other shared its scores."]
        )
    rare, names = scores.rare_class(whole), first.classes
    shown = scores.figures(whole, names, rare, recalls=0)
    leading = [each for each in shown.items() if each[0] != "loss" or len(shown) == 1][:3]
    scored = [name for name, each in sites.items() if each.rows]
    where = f"at {len(scored)} sites" if len(scored) > 1 else f"at {scored[0]} alone"
    figures = ", ".join(f"{title} {value}" for title, value in leading)
    lines = [f"On {whole.rows:,} test rows {where}, which it was not trained on: {figures}."]
    shares = {label: each.rows / max(1, whole.labels) for label, each in whole.classes.items()}
    if rare:
        name = scores.class_name(rare, names)
        lines.append(
            f"Only {shares[rare]:.1%} of the rows are “{name}”, so accuracy says little. Recall is the share of those "
            f"that the model finds, and guessing would give an average precision of {shares[rare]:.3f}."
        )
    elif shares:
        lines.append(f"Always guessing the commonest class would give an accuracy of {max(shares.values()):.1%}.")
    elif whole.regression and whole.regression[2] and not objection:
        lines.append(
            f"Its squared error is {whole.regression[0] / whole.regression[2]:.1%} of that of guessing the mean."
        )
    if whole.auroc is not None:
        lines.append("An AUROC of 0.5 is chance, and 1 is perfect.")
    return Answer(question, "bad" if objection else "good", [*filter(None, [objection]), *lines])


def _gain(found: list[Result], several: bool) -> Answer:
    question = "Is it better than what each site gets alone?" if several else "Is it better on my data than mine alone?"
    gains = {each.site: each.alone and scores.gain(scores.of(each.score), scores.of(each.alone)) for each in found}
    lines = [f"{site}: {gain}" if several else gain for site, gain in gains.items() if gain]
    if not lines:
        return Answer(question, "unknown", ["It was not measured. With training.compare_alone = true, a run does so."])
    worse, better = (any(f"is {word} than" in line for line in lines) for word in ("worse", "better"))
    return Answer(question, "mixed" if worse else "good" if better else "unknown", lines)


def _same_model(first: Result, model: Path) -> Answer:
    question, count, members = "Do the sites hold the same model?", len(first.signers), len(first.members)
    who = f"{'All' if count >= members else f'{count} of the'} {members} sites"
    try:
        if model.exists():
            receipt.require_unchanged(model)
    except PhalanxError as error:
        return Answer(question, "bad", [f"{error}."])
    if not receipt.beside(model).exists():
        lines = [f"{who} ended with it. There is no receipt in this folder; a simulation signs nothing."]
    else:
        lines = [f"{who} signed the very same file: {', '.join(first.signers)}."]
    return Answer(question, "good" if count >= members else "mixed", lines)


def _privacy(found: list[Result]) -> Answer:
    question = "What could the other sites learn?"
    if spent := [each.epsilon for each in found if each.epsilon is not None]:
        return Answer(question, "good", [f"No row was sent, and differential privacy held ε to {max(spent):.3g}."])
    words = "No row was sent. No noise was added either, so the updates can reveal summaries such as class means."
    return Answer(question, "unknown", [words])
