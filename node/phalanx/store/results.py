"""What a node leaves behind at the end of a run, whether it was real or simulated."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from phalanx import tasks
from phalanx.errors import PhalanxError
from phalanx.learning import algorithms
from phalanx.learning.evaluation import Score, evaluate
from phalanx.learning.learner import Learner
from phalanx.protocol.statements import Scores
from phalanx.run.config import Run, name_order
from phalanx.store import files, model_file, scores
from phalanx.store.receipt import RECEIPT
from phalanx.store.verdict import Judgement, Verdict
from phalanx.tasks import datasets
from phalanx.training.participant import Participant

MODEL, UNFINISHED, RESULT = "model.safetensors", "unfinished.safetensors", "result.json"
ENOUGH_ROWS = 50
State = Literal["finished", "stranded", "diverged", "stopped"]


@dataclass(frozen=True)
class Result:
    """The contents of result.json. A node is "stranded" when it ended early for want of neighbours."""

    state: State
    round: int
    score: Score = field(default_factory=Score)
    alone: Score | None = None
    disagreement: float | None = None
    epsilon: float | None = None
    rounds_per_second: float | None = None
    longest_round_seconds: float | None = None
    bytes_sent: int | None = None
    budget_spent_at: int | None = None
    """The round from which the privacy budget allowed no step, if it ran out."""
    steps: int | None = None
    seconds: float | None = None
    """From the moment that this process had its links until it held the agreed model."""
    cadence: list[dict[str, Any]] = field(default_factory=list)
    """With `steps`: what was chosen, in the form that `training.cadence` takes."""
    verdict: Verdict | None = None
    """None for a node that was stopped."""
    findings: list[str] = field(default_factory=list)
    """Why the verdict is not "complete"."""
    remarks: list[str] = field(default_factory=list)
    """What else a reader should know."""
    useless: bool = False
    """Whether the model predicts one class only, or does no better than a constant."""
    site: str | None = None
    model: str | None = None
    """The SHA-256 of its file."""
    run_file: str | None = None
    members: list[str] = field(default_factory=list)
    signers: list[str] = field(default_factory=list)
    sites: dict[str, Scores] = field(default_factory=dict)
    overall: Scores | None = None
    classes: list[str] = field(default_factory=list)
    """Their names, where the task has any."""


def evaluation_due(run: Run, before: int, after: int) -> bool:
    """Whether an evaluation falls between these two points, in the unit of `Run.length`."""
    every = run.training.evaluate_every or math.ceil(run.length / 20)
    return after // every > before // every


def measure(node: Participant, round: int, rows: float) -> tuple[Score, dict[str, Any]]:
    """Evaluate on about `rows` test rows. Also gives the line for metrics.jsonl."""
    score, train_loss = evaluate(node.learner, rows), node.learner.loss
    return score, {
        "round": round,
        "train_loss": train_loss if math.isfinite(train_loss) else None,
        "loss": score.loss,
        "accuracy": score.accuracy,
        "say": dict(node.say),
    }


def alone(run: Run, name: str) -> Score | None:
    """If the run file asks: what the node reaches in as many rounds with no partner. Nothing of it is sent."""
    asked = run.training.compare_alone
    if not (run.on_site and run.task.name == "csv" if asked is None else asked):
        return None
    learner = algorithms.create(tasks.build(run, name), run.training, (run.seed, run.members.index(name)))
    learner.steps = 1 if run.steps else learner.steps
    for round in range(run.length):
        learner.step(round)
        learner.model.copy_(learner.half)
    return evaluate(learner)


def origin(run: Run, learner: Learner) -> dict[str, str]:
    """The notes for a model's header. They name no site, because every site writes the same file."""
    notes = {"run": run.name, "seed": str(run.seed), "task": Path(run.task.name).name}
    notes |= {"members": " ".join(run.members), "rule": Path(run.aggregation.rule).name}
    if run.task.name in datasets.NAMES and not learner.own_loop:
        inputs = next(iter(learner.sample(1).arguments())).shape[1:]
        notes["built_in"] = json.dumps([run.task.model, list(inputs), len(learner.flat.parameters[-1])])
    return notes | {key: str(each) for key, each in learner.task.about.items()}


def conclude(result: Result, judgement: Judgement, sites: dict[str, Scores], own: str) -> Result:
    """`result`, with the verdict. A model that is of no use is never `complete`."""
    if judgement.verdict == "failed":
        return replace(result, verdict="failed", findings=judgement.findings)
    sites = dict(sorted((sites | {own: scores.of(result.score)}).items(), key=lambda pair: name_order(pair[0])))
    whole = scores.pool(sites.values())
    # The site's own rows are judged too, since a member can claim any scores and any number of rows.
    objection = scores.objection(whole, result.classes)
    if not objection and sites[own].rows >= ENOUGH_ROWS and (ours := scores.objection(sites[own], result.classes)):
        result = replace(result, remarks=[*result.remarks, f"On {own}'s own test rows: {ours}"])
    findings = [objection, *judgement.findings] if objection else judgement.findings
    verdict: Verdict = "partial" if findings else "complete"
    return replace(result, verdict=verdict, findings=findings, useless=bool(objection), sites=sites, overall=whole)


def write(folder: Path, result: Result) -> None:
    files.write_json(folder / RESULT, as_json(result))


def write_failure(folder: Path, learner: Learner) -> None:
    """Keep the weights, in a file that no command takes for a finished model, and put an earlier run's model aside."""
    for name in MODEL, RECEIPT, files.LOCAL:
        if (folder / name).exists():
            (folder / name).replace(folder / f"earlier.{name.removeprefix('model.')}")
    model_file.write(folder / UNFINISHED, learner, {})


def as_json(result: Result) -> dict[str, Any]:
    sites, whole = {name: each.model_dump() for name, each in result.sites.items()}, result.overall
    return asdict(replace(result, sites={}, overall=None)) | {"sites": sites, "overall": whole and whole.model_dump()}


def read(folder: Path) -> Result | None:
    path = folder / RESULT
    try:
        content = json.loads(path.read_bytes())
        result = TypeAdapter(Result).validate_python(content | {"sites": {}, "overall": None})
        sites = {name: Scores.model_validate(each) for name, each in content.get("sites", {}).items()}
        return replace(result, sites=sites, overall=scores.pool(sites.values()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise PhalanxError(f"{path} is damaged; move it away") from None


def finished(folder: Path, run: Run) -> Result | None:
    """The result in `folder`, if the site holds the model of all of the run's rounds."""
    if (result := read(folder)) and result.verdict != "failed" and (folder / MODEL).exists():
        done = (result.steps if run.steps else result.round) or 0
        if done >= run.length or result.run_file == run.digest:
            return result
    return None
