"""Tables trained on the defaults, against scikit-learn on the pooled rows."""

import json
from itertools import permutations

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, linear_model, metrics

from phalanx.tasks import goals
from tests.sheets import card, command, predicted


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(x, **more):
    return pl.DataFrame({f"x{index}": column.round(4) for index, column in enumerate(x.T)} | more)


def trained(frame, rows, *options, sets=()):
    """The figures, on the rows after the first so many, of a model that is trained on those."""
    frame[:rows].write_csv("rows.csv"), frame[rows:].write_csv("new.csv")
    command("init", "--csv", "rows.csv", "--label", "y", *options)
    command("simulate", "run.toml", "--out", "out", *(f"--set={each}" for each in sets))
    return json.loads(command("evaluate", "out", "new.csv", "--json"))


def test_a_curved_label_is_learnt_as_well_as_by_boosting():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5))
    y = np.abs(x[:, 0]) + x[:, 1] * (x[:, 2] > 0) + 0.3 * rng.normal(size=len(x))
    figures = trained(table(x, y=y), 1000)
    boosted = ensemble.HistGradientBoostingRegressor().fit(x[:800], y[:800]).score(x[1000:], y[1000:])
    assert figures["r2"] > boosted - 0.01
    assert set(list(figures["importance"])[:3]) == {"x0", "x1", "x2"}


@pytest.mark.parametrize("model", ["auto", "mlp"])
def test_a_thousand_correlated_columns_do_not_diverge(model):
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=(700, 1)) + rng.normal(size=(700, 1000))
    y = x[:, :20].sum(axis=1) + 8 * rng.normal(size=len(x))
    ridge = linear_model.RidgeCV(np.logspace(0, 5, 6)).fit(x[:320], y[:320]).score(x[400:], y[400:])
    assert trained(table(x, y=y), 400, sets=[f"task.model={model}", "steps=300"])["r2"] > ridge - 0.01


def test_a_linear_models_coefficients_are_in_the_columns_units():
    rng = np.random.default_rng(0)
    size, zone = rng.uniform(30, 200, 500).round(1), rng.choice(["east", "west"], 500, p=[0.7, 0.3])
    frame = pl.DataFrame({"size": size, "zone": zone, "y": 5000 + 1000 * size + 20_000 * (zone == "west")})
    found = trained(frame, 400, sets=["task.model=linear", "steps=300"])["coefficients"]["y"]
    assert found.pop("(intercept)") == pytest.approx(5000, abs=500)
    assert found == pytest.approx({"size": 1000, "zone: west, against east": 20_000}, rel=0.01)


def test_a_rare_label_at_unequal_sites_is_found_and_calibrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(82_250, 10))
    y = x[:, :4] @ [1.0, -0.8, 0.6, 0.4] - 5.6 + rng.logistic(size=len(x)) > 0
    frame, ends = table(x, y=np.where(y, "fraud", "ok")), [0, 20_000, 22_000, 22_200, 22_250]
    for name, start, end in zip("abcd", ends, ends[1:], strict=False):
        card(name, frame[start:end], "--address", f"127.0.0.1:{7000 + ord(name)}", label="y")
    command("assemble", "a.card", "b.card", "c.card", "d.card", "--out", "run.toml")
    command("simulate", "run.toml", "--set", "task.data={name}.csv", "--out", "out")
    frame[22_250:].write_csv("new.csv")
    figures, rows = json.loads(command("evaluate", "out", "new.csv", "--json")), predicted("out", "new.csv")
    pooled = linear_model.LogisticRegression().fit(x[:22_250], y[:22_250]).predict_proba(x[22_250:])[:, 1]
    truth, ours = y[22_250:], np.array([float(row["probability of fraud"]) for row in rows])
    flagged = np.array([row["prediction"] == "fraud" for row in rows])
    assert figures["average precision"] == pytest.approx(metrics.average_precision_score(truth, ours), abs=1e-4)
    assert figures["auroc"] == pytest.approx(metrics.roc_auc_score(truth, ours), abs=1e-4)
    assert figures["average precision"] > metrics.average_precision_score(truth, pooled) - 0.02
    assert figures["recall"] == pytest.approx(flagged[truth].mean()) and figures["recall"] > 1 / 3
    assert figures["precision"] > 4 * truth.mean() and ours.mean() == pytest.approx(truth.mean(), rel=0.2)
    assert ours.min() > 0 and (flagged == (ours > figures["threshold"])).all()
    strict = predicted("out", "new.csv", "--threshold", 0.3)
    assert [row["prediction"] == "fraud" for row in strict] == (ours > 0.3).tolist()


def test_survival_is_stratified_by_site():
    """The site with the older patients has a far lower baseline hazard, which would turn the effect of age round."""
    rng = np.random.default_rng(0)
    for name, centre, baseline in ("a", 50, 3.0), ("b", 70, 0.01):
        age, drug = rng.normal(centre, 8, 500).round(), rng.integers(2, size=500)
        event, end = (rng.exponential(size=500) / baseline / each for each in (np.exp(0.05 * (age - 60) - drug), 0.3))
        columns = {
            "age": age,
            "drug": drug,
            "days": np.minimum(event, end),
            "y": np.where(event < end, "dead", "alive"),
        }
        card(name, pl.DataFrame(columns), "--time", "days", "--address", f"127.0.0.1:{7000 + ord(name)}", label="y")
    command("assemble", "a.card", "b.card", "--out", "run.toml", "--set", "steps=400")
    command("simulate", "run.toml", "--set", "task.data={name}.csv", "--out", "out")
    figures = json.loads(command("evaluate", "out", "a.csv", "--json"))
    found = figures["coefficients"]["log hazard"]
    assert (found["age"], found["drug"]) == pytest.approx((0.05, -1), rel=0.25) and figures["c-index"] > 0.62
    rows = predicted("out", "a.csv")
    assert np.corrcoef([[float(row[name]) for row in rows] for name in ("age", "prediction")])[0, 1] > 0.3


@pytest.mark.parametrize("model", ["auto", "logistic"])
def test_a_tables_model_is_exported_as_onnx(model):
    x = np.random.default_rng(0).normal(size=(400, 3))
    trained(table(x, y=x[:, 0] ** 2 + x[:, 1] > 1), 300, sets=["steps=100", f"task.model={model}"])
    command("export", "out", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    [outputs] = session.run(None, {"input": np.array([[0, -2, 0], [0, 2, 0]], np.float32)})
    assert outputs.argmax(axis=1).tolist() == [0, 1]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=2, max_size=9),
    st.sampled_from([1, 70]),
)
def test_the_c_index_is_harrells(rows, copies):
    pairs = [
        (np.sign(risk - other) + 1) / 2
        for (risk, time, event), (other, later, too) in permutations(rows, 2)
        if event and (time < later or (time == later and not too))
    ]
    risks, times, events = torch.tensor(rows * copies).float().T
    expected = np.mean(pairs) if pairs else np.nan
    assert goals.concordance(risks, times, events > 0) == pytest.approx(expected, nan_ok=True)
