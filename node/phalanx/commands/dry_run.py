"""A whole run in small, on one site's task: step, mix, evaluate, save, load, and copy for an agent."""

import math
import sysconfig
import tempfile
import traceback
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset

import phalanx
from phalanx import aggregation
from phalanx.aggregation.rule import Neighbour
from phalanx.errors import PhalanxError
from phalanx.learning import algorithms, batches, copies, modes
from phalanx.learning.algorithms.private import Private
from phalanx.learning.evaluation import BATCH, evaluate
from phalanx.learning.flat import snapshot
from phalanx.learning.learner import Learner
from phalanx.learning.parts import uncompiled
from phalanx.learning.signature import WAY_OUT
from phalanx.run.config import Run
from phalanx.store import checkpoint, model_file

GRADIENT_BATCHES = 8
"""A margin loss may be flat on one batch, so the gradient counts as zero only if it is on this many."""
LIBRARIES = (*(sysconfig.get_path(each) for each in ("stdlib", "purelib")), str(Path(phalanx.__file__).parent), "<")


def rehearse(run: Run, learner: Learner, name: str) -> Iterator[str]:
    """Yields the outcome, then any warnings. Raises PhalanxError, in one line, if the run would fail."""
    with stage(name, "a training step", f"if the model takes its batch in another way, {WAY_OUT}"):
        _round(run, learner, 0)
        first_loss, warnings = learner.loss, list(_review_gradients(learner))
    _last_batch(learner, name)
    with stage(name, "a later round", "look at the task's `schedule` and `optimizer`"):
        start = learner.x.clone()
        for round in 1, run.rounds // 2, run.rounds - 1:
            _round(run, learner, round)
        if learner.x.equal(start):
            raise PhalanxError("no step changes the model; give the optimiser this model's parameters and a rate")
    with stage(name, "evaluation", "look at the task's `test` and `metrics`"):
        score = evaluate(learner, limit=BATCH + 1)
    with stage(name, "saving and loading", "keep the model's and the optimiser's state in tensors and plain values"):
        warnings += _save_and_load(learner)
        _round(run, learner, run.rounds - 1)
    try:
        with stage(name, "copying the model", "a lost peer will get no agent"):
            algorithms.in_place(copies.of_task(learner), run.training, learner.seed).step()
    except PhalanxError as error:
        warnings.append(str(error).removeprefix(f"{name}: "))
    tested = "no test data" if learner.task.test is None else "the test data works"
    if learner.task.test is not None and score.loss is None:
        tested = "no finite test loss"
    yield f"{name}: {len(learner.model):,} values to exchange, first loss {first_loss:.4g}, {tested}"
    if isinstance(learner, Private):
        yield from (f"{name}: {line}" for line in learner.statement())
    yield from (f"{name}: warning: {warning}" for warning in warnings)


@contextmanager
def stage(name: str, what: str, way_out: str) -> Iterator[None]:
    """Turn any failure into one line that says where in the user's code it arose."""
    try:
        yield
    except PhalanxError as error:
        raise PhalanxError(f"{name}: {error}") from None
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(LIBRARIES)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise PhalanxError(f"{name}: {what} failed{place} ({cause}); {way_out}") from None


def _round(run: Run, learner: Learner, round: int) -> None:
    if not learner.step(round):
        cause = "gradient" if math.isfinite(learner.loss) else "loss"
        which = "an early" if round else "the first"
        raise PhalanxError(f"the {cause} of {which} batch is not finite; look for NaN in the data")
    twin = Neighbour("twin", learner.h.clone(), 0.5, False, 0, 0)
    learner.model[learner.flat.size :] = learner.half[learner.flat.size :]
    learner.mix(aggregation.create(run.aggregation.rule, 0.0, run.aggregation.pre), [twin])


def _review_gradients(learner: Learner) -> Iterator[str]:
    learner.flat.refresh()
    parameters = [*learner.flat.parameters, *learner.local.parameters]
    for _ in range(GRADIENT_BATCHES):
        learner.backward(batch := learner.next_batch())
        if any(each.grad is not None and each.grad.to_dense().any() for each in parameters):
            break
    else:
        raise PhalanxError("the gradient is exactly zero, so nothing would train; check that `loss` suits the outputs")
    if strays := _leaves(learner.objective.forward(batch).loss) - set(learner.objective.parameters()):
        yield (
            f"the loss depends on a parameter of shape {min(tuple(each.shape) for each in strays)} that nothing "
            "trains; to train it, put it in the model or make `loss` an nn.Module that holds it"
        )


def _leaves(loss: Tensor) -> set[nn.Parameter]:
    """The parameters that `loss.backward()` reaches."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {leaf for node in seen if isinstance(leaf := getattr(node, "variable", None), nn.Parameter)}


def _last_batch(learner: Learner, name: str) -> None:
    """A DataLoader's short last batch would otherwise first be seen a whole epoch into the run."""
    loader = learner.task.train
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or loader.drop_last:
        return
    if loader.batch_size and isinstance(loader.sampler, Sized) and (rows := len(loader.sampler) % loader.batch_size):
        short = DataLoader(loader.dataset, rows, collate_fn=loader.collate_fn)
        way_out = "give the DataLoader drop_last=True"
        with stage(name, f"an epoch's last batch (size {rows})", way_out), modes.trial(learner.objective):
            learner.backward(learner.ready(next(batches.once(short, rows))))


def _save_and_load(learner: Learner) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, (tensors, values) = Path(scratch), learner.state()
        store = checkpoint.Store(folder / "checkpoints", {})
        store.save(checkpoint.Checkpoint(0, {key: snapshot(each) for key, each in tensors.items()}, values))
        saved = store.load(print)
        assert saved
        learner.restore(saved.tensors, saved.values)
        model_file.write(folder / "model.safetensors", learner, {})
        loaded = model_file.load_state(folder / "model.safetensors")
        state = {key: each for key, each in learner.task.model.state_dict().items() if not is_lazy(each)}
        learner.task.model.load_state_dict(
            {key: loaded[uncompiled(key)] for key in state if uncompiled(key) in loaded}, strict=False
        )
    for key in state:
        if uncompiled(key) not in loaded:
            yield f"{uncompiled(key)} cannot be saved without pickling, so the model's file will lack it"
