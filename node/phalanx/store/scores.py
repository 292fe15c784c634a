"""Scores across sites: what one site tells the others, their row-weighted whole, and how both are shown."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from phalanx.protocol.statements import LONGEST_LABEL, MOST_CLASSES, MOST_METRICS, ClassScore, Scores
from phalanx.run.config import Run

if TYPE_CHECKING:
    from phalanx.learning.evaluation import Score
    from phalanx.learning.task import Task

FEWEST_ROWS = 20
"""Scores on fewer test rows say too much about single rows to be shared unasked."""
RARE = 0.2
"""With two classes, accuracy misleads if one has less than this share of the rows."""
CHANCE_MARGIN, CHANCE_AUROC = 0.02, 0.55
SHOWN_RECALLS = 12


def told(run: Run, score: "Score") -> Scores:
    """What a site tells the others of its scores."""
    chosen = run.telemetry.share_scores
    shares = not run.privacy and score.rows >= FEWEST_ROWS if chosen is None else chosen
    return of(score) if shares else Scores()


def of(score: "Score") -> Scores:
    def bounded(value: float | None) -> float | None:
        return value if value is not None and abs(value) < 1e100 else None

    labels = sorted(score.counts.keys() | score.guesses.keys())
    classes = {
        str(label): ClassScore(
            rows=(rows := score.counts.get(label, 0)),
            right=round(rows * score.recall.get(label, 0.0)),
            guessed=score.guesses.get(label, 0),
        )
        for label in (labels if len(labels) <= MOST_CLASSES else ())
    }
    metrics = {
        "".join(filter(str.isprintable, name))[:LONGEST_LABEL]: value
        for name, value in list(score.metrics.items())[:MOST_METRICS]
        if value is not None and bounded(value) is not None
    }
    return Scores(
        rows=score.rows,
        labels=sum(score.counts.values()),
        loss=bounded(score.loss),
        accuracy=score.accuracy,
        auroc=score.auroc,
        average_precision=score.average_precision,
        classes=classes,
        regression=score.regression and [max(-1e99, min(1e99, each)) for each in score.regression],
        metrics=metrics,
    )


def pool(sites: Iterable[Scores]) -> Scores | None:
    """Accuracy, recall and loss are those of the pooled rows. Any other figure is a mean, weighted by rows."""
    known = [each for each in sites if each.rows]
    if not known:
        return None
    classes = {}
    for label in sorted({label for each in known for label in each.classes}, key=int)[:MOST_CLASSES]:
        parts = [each.classes[label] for each in known if label in each.classes]
        rows, right, guessed = map(sum, zip(*((each.rows, each.right, each.guessed) for each in parts), strict=True))
        classes[label] = ClassScore.model_construct(rows=rows, right=right, guessed=guessed)
    fits = [(each.regression, each.rows) for each in known if each.regression]
    centre = _mean((fit[1], rows) for fit, rows in fits) or 0.0
    error = _mean((fit[0], rows) for fit, rows in fits) or 0.0
    variance = _mean((fit[2] + (fit[1] - centre) ** 2, rows) for fit, rows in fits) or 0.0
    names = list(dict.fromkeys(name for each in known for name in each.metrics))[:MOST_METRICS]
    return Scores.model_construct(
        rows=sum(each.rows for each in known),
        labels=sum(each.labels for each in known),
        loss=_mean((each.loss, each.labels or each.rows) for each in known),
        accuracy=_mean((each.accuracy, each.labels) for each in known),
        auroc=_mean((each.auroc, each.rows) for each in known),
        average_precision=_mean((each.average_precision, each.rows) for each in known),
        classes=classes,
        regression=[error, centre, variance] if fits else None,
        metrics={name: _mean((each.metrics.get(name), each.rows) for each in known) for name in names},
    )


def class_names(task: "Task") -> list[str]:
    """From a csv model's schema, or from the `classes` of the data, where torchvision and others keep them."""
    if "schema" in task.about and "meaning" in task.about:
        return list(json.loads(task.about["schema"]).get("label", {}).get("categories") or ())
    data = task.test
    while data is not None and not isinstance(getattr(data, "classes", None), list | tuple):
        data = getattr(data, "dataset", None)
    return [str(name) for name in getattr(data, "classes", ())][:MOST_CLASSES]


def class_name(label: str, names: Sequence[str]) -> str:
    return names[int(label)] if int(label) < len(names) else label


def rare_class(scores: Scores) -> str | None:
    present = {label: each.rows for label, each in scores.classes.items() if each.rows}
    if len(present) == 2 and min(present.values()) < RARE * sum(present.values()):
        return min(present, key=present.__getitem__)
    return None


def objection(scores: Scores | None, names: Sequence[str]) -> str | None:
    """Why these scores show a model that is of no use, if they do."""
    if scores and scores.regression and scores.regression[0] >= scores.regression[2] > 0:
        return "The model does no better than a constant: always predicting the mean has a smaller error."
    if scores and (concordance := scores.metrics.get("c-index", 1.0)) <= 0.5:
        return f"The model does no better than a constant: its c-index is {concordance:.2f}, and chance gives 0.5."
    present = {label: each for label, each in scores.classes.items() if each.rows} if scores else {}
    if not scores or len(present) < 2:
        return None
    guessed = [label for label, each in scores.classes.items() if each.guessed]
    if len(guessed) == 1:
        missed = sum(each.rows for label, each in present.items() if label != guessed[0])
        return (
            f"The model predicts one class only, {class_name(guessed[0], names)!r}, "
            f"and so gets none of the {missed:,} other test rows right."
        )
    balanced = sum(each.right / each.rows for each in present.values()) / len(present)
    outdone = sum(each.right for each in present.values()) <= max(each.rows for each in present.values())
    if outdone and balanced <= (1 + 2 * CHANCE_MARGIN) / len(present):
        return "The model does no better than a constant: always predicting the commonest class is as good."
    if scores.auroc is not None and scores.auroc < CHANCE_AUROC and outdone:
        return f"The model does no better than a constant: its AUROC is {scores.auroc:.2f}, and chance gives 0.5."
    return None


def figures(scores: Scores, names: Sequence[str], rare: str | None, recalls: int = MOST_CLASSES) -> dict[str, str]:
    """Each figure by its title, with those that matter most first. `rare` is as in the whole."""
    recall = {
        f"recall of {class_name(label, names)}": f"{min(1.0, each.right / each.rows):.1%}"
        for label, each in scores.classes.items()
        if each.rows and (len(scores.classes) <= recalls or label == rare)
    }
    own = {name.replace("_", " "): f"{value:.4g}" for name, value in scores.metrics.items()}
    precision = {} if scores.average_precision is None else {"average precision": f"{scores.average_precision:.3f}"}
    auroc = {} if scores.auroc is None else {"AUROC": f"{scores.auroc:.3f}"}
    accuracy = {} if scores.accuracy is None else {"accuracy": f"{scores.accuracy:.1%}"}
    loss = {} if scores.loss is None else {"loss": f"{scores.loss:.4g}"}
    own = {name: value for name, value in own.items() if name.lower() not in map(str.lower, auroc | accuracy | loss)}
    if rare is None:
        return accuracy | auroc | own | recall | loss
    title = f"recall of {class_name(rare, names)}"
    return precision | {key: recall[key] for key in recall if key == title} | auroc | own | recall | accuracy | loss


def gain(shared: Scores, alone: Scores) -> str | None:
    """In a sentence: whether the shared model does better on a site's test rows than the one that it trains alone."""
    rare = rare_class(shared)
    if rare and shared.average_precision is not None and alone.average_precision is not None:
        title, ours, theirs, form = "average precision", shared.average_precision, alone.average_precision, ".3f"
    elif shared.accuracy is not None and alone.accuracy is not None:
        title, ours, theirs, form = "accuracy", shared.accuracy, alone.accuracy, ".1%"
    elif shared.loss is not None:
        title, ours, theirs, form = "loss", shared.loss, math.inf if alone.loss is None else alone.loss, ".4g"
    else:
        return None
    # A difference that one row could make is none.
    margin = 0.01 * abs(ours) if title == "loss" else max(0.005, 1.01 / max(1, shared.labels))
    lead = (theirs - ours) if title == "loss" else (ours - theirs)
    word = "better than" if lead > margin else "worse than" if lead < -margin else "about as good as"
    return (
        f"On the site's {shared.rows:,} test rows, the shared model is {word} the one that the site trains alone: "
        f"{title} {ours:{form}} against {theirs:{form}}."
    )


def table(
    sites: Mapping[str, Scores], whole: Scores | None, names: Sequence[str], recalls: int = SHOWN_RECALLS
) -> list[list[str]]:
    """A heading, then a row for each figure, with a column for the whole and one for each site."""
    if not whole:
        return []
    rare = rare_class(whole)
    columns = {"all sites": whole, **sites}
    shown = [{"test rows": f"{each.rows:,}" if each.rows else "not shared"} for each in columns.values()]
    for column, each in zip(shown, columns.values(), strict=True):
        column |= figures(each, names, rare, recalls)
    return [["", *columns], *([title, *(column.get(title, "") for column in shown)] for title in shown[0])]


def _mean(weighted: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None
