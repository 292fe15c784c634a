"""The opt-in `will`: a peer deposits k-means centroids of its data with its neighbours, in advance."""

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from phalanx.fillin.evidence import Evidence, Unfit
from phalanx.fillin.prototype import ROWS, SPREAD
from phalanx.learning.batches import Batch

CENTROIDS = 10
LEAST_ROWS = 5
MAX_BYTES = 1_000_000


def write(rows: Batch) -> bytes | None:
    """Up to CENTROIDS per class, each the mean of at least LEAST_ROWS rows. None if there can be none."""
    from sklearn.cluster import KMeans

    inputs, targets = rows.features(), rows.targets
    if inputs is None or not isinstance(targets, Tensor) or not (targets.is_floating_point() or targets.ndim == 1):
        return None
    inputs, targets = inputs.float().cpu(), targets.cpu()
    groups = torch.zeros(len(inputs)) if targets.is_floating_point() else targets
    each = min(CENTROIDS, (MAX_BYTES - 1000) // (len(groups.unique()) * (inputs[0].nbytes + targets[0].nbytes + 8)))
    clusters = []
    for group in groups.unique():
        members = (groups == group).nonzero().view(-1)
        points = inputs[members].flatten(1)
        if count := min(each, len(points.unique(dim=0)), max(1, len(members) // (2 * LEAST_ROWS))):
            found = torch.as_tensor(KMeans(count, n_init=1, random_state=0).fit_predict(points.numpy()))
            clusters += [members[found == index] for index in range(count) if (found == index).sum() >= LEAST_ROWS]
    if not clusters:
        return None
    means = [targets[each].mean(0) if targets.is_floating_point() else targets[each[0]] for each in clusters]
    return safetensors.torch.save(
        {
            "inputs": torch.stack([inputs[cluster].mean(dim=0) for cluster in clusters]),
            "targets": torch.stack(means),
            "counts": torch.tensor([len(cluster) for cluster in clusters]),
        }
    )


def execute(evidence: Evidence) -> tuple[Tensor, Tensor]:
    inputs, targets, counts = _read(evidence)
    chosen, residuals = evidence.choose(counts.double(), ROWS), evidence.residuals()
    rows = inputs[chosen].to(residuals) + SPREAD * residuals[evidence.draw(len(residuals), ROWS)]
    return rows, targets[chosen].to(evidence.targets)


def _read(evidence: Evidence) -> tuple[Tensor, Tensor, Tensor]:
    if evidence.will is None:
        raise Unfit("it left no will")
    try:
        tensors = safetensors.torch.load(evidence.will)
        inputs, targets, counts = tensors["inputs"], tensors["targets"], tensors["counts"]
    except (SafetensorError, KeyError, ValueError, RuntimeError):
        raise Unfit("its will cannot be read") from None
    classes = evidence.classes
    fits = (
        (inputs.dtype, targets.dtype, counts.dtype, counts.ndim)
        == (torch.float32, evidence.targets.dtype, torch.int64, 1)
        and inputs.shape == (len(counts), *evidence.inputs.shape[1:])
        and targets.shape == (len(counts), *evidence.targets.shape[1:])
        and len(counts) > 0
        and bool((counts > 0).all() and inputs.isfinite().all() and targets.isfinite().all())
        and (classes is None or bool(((targets >= 0) & (targets < classes)).all()))
    )
    if not fits:
        raise Unfit("its will does not fit the task")
    return inputs, targets, counts
