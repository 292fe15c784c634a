"""What a node leaves behind at the end of a run, whether it was real or simulated."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from phalanx import tasks
from phalanx.learning import algorithms
from phalanx.learning.evaluation import Score, evaluate
from phalanx.run.config import Run
from phalanx.store import files, model_file
from phalanx.training.participant import Participant

MODEL = "model.safetensors"
State = Literal["finished", "stranded", "stopped"]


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


def evaluation_due(run: Run, before: int, after: int) -> bool:
    """Whether an evaluation falls between these two rounds."""
    every = run.training.evaluate_every or math.ceil(run.rounds / 20)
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
    if not run.training.compare_alone:
        return None
    learner = algorithms.create(tasks.build(run, name), run.training, (run.seed, run.members.index(name)))
    for round in range(run.rounds):
        learner.step(round)
        learner.model.copy_(learner.half)
    return evaluate(learner)


def write(folder: Path, run: Run, node: Participant, result: Result) -> None:
    """Write the model, as a `state_dict` that says where it came from, and result.json."""
    origin = {
        "run": run.name,
        "seed": run.seed,
        "node": node.name,
        "round": result.round,
        "task": Path(run.task.name).name,
    }
    origin |= {"members": " ".join(run.members), "rule": run.aggregation.rule, **node.learner.task.about}
    model_file.write(folder / MODEL, node.learner, {key: str(each) for key, each in origin.items()})
    files.write_json(folder / "result.json", asdict(result))


def finished(folder: Path, run: Run) -> bool:
    """Whether `folder` holds the results of all of the run's rounds."""
    path = folder / "result.json"
    return path.exists() and json.loads(path.read_bytes())["round"] >= run.rounds
