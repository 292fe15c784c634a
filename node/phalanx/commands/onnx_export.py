"""`phalanx export --out FILE.onnx`: the model as a graph that has been checked against the original."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from phalanx.errors import PhalanxError
from phalanx.learning.batches import Batch
from phalanx.run.config import Run
from phalanx.store import files, model_file
from phalanx.tasks import models
from phalanx.training.trainer import make_learner

TRACED_ROWS, CHECKED_ROWS = 2, 7
"""The graph is checked on another number of rows than it was traced with, which shows that it takes any."""
TOLERANCE = 1e-3


class Graph(nn.Module):
    """The model, with its inputs in a row and with tensors alone for outputs."""

    def __init__(self, model: nn.Module, form: Batch) -> None:
        super().__init__()
        self.model, self._names = model, list(form.inputs) if isinstance(form.inputs, Mapping) else None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = Batch(dict(zip(self._names, inputs, strict=True)) if self._names else inputs, None).through(
            self.model
        )
        return tuple(each for each in tree_leaves(outputs) if isinstance(each, Tensor))


def export(path: Path, notes: Mapping[str, str], out: Path, run: Run | None, site: str | None) -> None:
    try:
        import onnx
        import onnxruntime  # type: ignore[import-untyped]
        import onnxscript  # noqa: F401  torch's exporter needs it.
    except ImportError:
        raise PhalanxError("exporting to ONNX needs Phalanx's `onnx` extra") from None
    model, traced, checked = _from_run(path, notes, run, site) if run else _from_header(path, notes)
    if not all(isinstance(each, Tensor) for each in traced.arguments()):
        raise PhalanxError("ONNX takes tensors alone, and this model has other inputs; export it as .safetensors")
    graph = Graph(model, traced).cpu().eval()
    names = list(traced.inputs) if isinstance(traced.inputs, Mapping) else _numbered("input", len(traced.inputs))
    inputs = [each.cpu() for each in checked.arguments()]
    with torch.no_grad():
        expected = graph(*inputs)
    try:
        proto = _trace(graph, [each.cpu() for each in traced.arguments()], names, _numbered("output", len(expected)))
        onnx.helper.set_model_props(
            proto, {key: text for key, text in notes.items() if key not in ("packed", "frozen")}
        )
        data = proto.SerializeToString()
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        given = {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
        results = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
    except Exception as error:  # The exporter and the runtime raise many kinds, for what a user's model does.
        cause = next(filter(None, str(error.__cause__ or error).splitlines()), type(error).__name__)
        raise PhalanxError(f"this model cannot be written as ONNX ({cause[:300]}); export it as .safetensors") from None
    for ours, theirs in zip(expected, map(torch.as_tensor, results), strict=True):
        room = TOLERANCE * max(1.0, float(ours.abs().max())) if ours.numel() else 0.0
        if ours.shape != theirs.shape or not ours.double().allclose(theirs.double(), 0.0, room, equal_nan=True):
            raise PhalanxError("onnxruntime gives other outputs than the model does; export it as .safetensors")
    files.write_bytes(out, data)


def _trace(graph: Graph, inputs: Sequence[Tensor], names: Sequence[str], outputs: Sequence[str]) -> Any:
    # Rows may come in any number, and tokens in any length that the model allows.
    free = [
        dict.fromkeys(range(min(each.ndim, 1 if each.is_floating_point() else 2)), torch.export.Dim.AUTO)
        for each in inputs
    ]
    with _quietly():
        program = torch.onnx.export(
            graph, tuple(inputs), dynamo=True, input_names=names, output_names=outputs, dynamic_shapes=(tuple(free),)
        )
    assert program
    return program.model_proto


def _from_run(path: Path, notes: Mapping[str, str], run: Run, site: str | None) -> tuple[nn.Module, Batch, Batch]:
    if (notes["run"], notes["seed"]) != (run.name, str(run.seed)):
        raise PhalanxError(f"{path} is a model of the run {notes['run']!r} with seed {notes['seed']}, not of this one")
    learner = make_learner(run, site if site in run.members else run.members[0])
    model = getattr(learner.task.model, "_orig_mod", learner.task.model)
    _load(model, path)
    return model, learner.sample(TRACED_ROWS), learner.sample(CHECKED_ROWS)


def _from_header(path: Path, notes: Mapping[str, str]) -> tuple[nn.Module, Batch, Batch]:
    if "built_in" in notes:
        kind, shape, classes = json.loads(notes["built_in"])
        model = models.MODELS[kind](tuple(shape), classes)
    elif notes.get("task") == "csv":
        from phalanx.tables import encoding
        from phalanx.tasks.table_model import TableModel

        table = TableModel.load(path, notes)
        model, shape = table.module, [encoding.width(table.schema)]
    else:
        raise PhalanxError("ONNX needs the model's code, which its file does not hold; add --run RUN.toml")
    _load(model, path)
    generator = torch.Generator().manual_seed(0)
    traced, checked = (torch.randn(rows, *shape, generator=generator) for rows in (TRACED_ROWS, CHECKED_ROWS))
    return model, Batch([traced], None), Batch([checked], None)


def _load(model: nn.Module, path: Path) -> None:
    try:
        model.load_state_dict(model_file.load_state(path))
    except RuntimeError as error:
        raise PhalanxError(f"{path} does not fit the task's model: {str(error).splitlines()[-1].strip()}") from None


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{index}" for index in range(count)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on each of its passes."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
