"""Four sites on the defaults of `phalanx init`, against scikit-learn on the same rows and inputs, pooled.

python benchmarks/tables.py SEEDS FILE:LABEL[:TIME]...
"""

import contextlib
import io
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from sklearn import ensemble, linear_model, metrics
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from torch import Tensor

from phalanx import tasks
from phalanx.commands.columns import Source
from phalanx.commands.init import init
from phalanx.run import runfile
from phalanx.run.config import Run
from phalanx.tables.summary import Wishes
from phalanx.tasks import goals
from phalanx_cluster.simulator.runner import simulate


def drafted(spec: str, *overrides: str) -> Run:
    file, *names = spec.split(":")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        [path] = init(Path(folder), Source(Path(file), Wishes(*names)))  # type: ignore[arg-type]
        return runfile.load(path, ["network.nodes=4", f"task.data={Path(file).resolve()}", *overrides])


def ours(run: Run) -> float:
    node = simulate(run).summary()["nodes"]["node-0"]
    return float(node["metrics"].get("c-index") or node["metrics"].get("r2") or node["auroc"] or node["accuracy"])


def pooled(run: Run) -> tuple[float, float]:
    """A linear model whose penalty is cross-validated, and boosting. For survival, Cox's model and no boosting."""
    built: list[Any] = [tasks.build(run, name) for name in run.honest]
    tests, truth = built[0].test.tensors
    inputs, targets = (torch.cat(parts) for parts in zip(*(each.train.tensors for each in built), strict=True))
    inputs = inputs[:, : tests.shape[1]]
    if run.task.time:
        return goals.concordance(tests @ _cox(inputs, targets), truth[:, 0], truth[:, 1] > 0), np.nan
    x, y = inputs.double().numpy(), targets.numpy().ravel()
    if targets.ndim == 2:
        models = linear_model.RidgeCV(np.logspace(-2, 4, 13)), ensemble.HistGradientBoostingRegressor(random_state=0)
    else:
        models = (
            linear_model.LogisticRegressionCV(Cs=np.logspace(-3, 1, 5), cv=3, scoring="neg_log_loss", max_iter=300),
            ensemble.HistGradientBoostingClassifier(random_state=0),
        )
    linear, boosted = (_score(each.fit(x, y), tests, truth) for each in models)
    return linear, boosted


def _score(model: Any, tests: Tensor, truth: Tensor) -> float:
    if len(getattr(model, "classes_", ())) == 2:
        return float(metrics.roc_auc_score(truth, model.predict_proba(tests.numpy())[:, 1]))
    measure = metrics.r2_score if truth.ndim == 2 else metrics.accuracy_score
    return float(measure(truth.numpy().ravel(), model.predict(tests.numpy())))


def _cox(inputs: Tensor, targets: Tensor) -> Tensor:
    weights, at_risk = torch.zeros(inputs.shape[1], requires_grad=True), targets[:, 0] >= targets[:, :1]
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        risks = inputs @ weights
        value = (risks.where(at_risk, -torch.inf).logsumexp(dim=1) - risks) @ targets[:, 1] + weights.square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    return weights.detach()


def main(seeds: int, specs: list[str]) -> None:
    print("| Table | Linear | Boosting | Four sites | Gap closed | Seconds |\n|---|---|---|---|---|---|")
    closed = []
    for spec in specs:
        runs = [drafted(spec, f"seed={seed}") for seed in range(seeds)]
        linear, boosted = map(mean, zip(*map(pooled, runs), strict=True))
        began = time.process_time()
        score = mean(map(ours, runs))
        seconds, share = (time.process_time() - began) / seeds, ""
        if boosted > linear:
            closed.append((score - linear, boosted - linear))
            share = f"{(score - linear) / (boosted - linear):.0%}"
        name = Path(spec.partition(":")[0]).stem
        print(f"| {name} | {linear:.3f} | {boosted:.3f} | {score:.3f} | {share} | {seconds:.0f} |", flush=True)
    if closed:
        print(f"Of all the gaps together: {sum(won for won, _ in closed) / sum(gap for _, gap in closed):.0%}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main(int(sys.argv[1]), sys.argv[2:])
