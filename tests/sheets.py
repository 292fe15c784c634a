"""Made-up tables, and the commands that read them, called in this process."""

import csv
import io

import numpy as np
import polars as pl
from typer.testing import CliRunner

from phalanx_cluster.cli import app


def command(*arguments):
    """What it prints. An error is raised as it is."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(command("predict", *arguments))))


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    age, weight, chol = rng.normal(55, 12, rows), rng.normal(75, 13, rows), rng.normal(240, 45, rows)
    smoker = rng.random(rows) < 0.3
    risk = (age - 55) / 8 + (weight - 75) / 10 + (chol - 240) / 60 + smoker + rng.logistic(size=rows)
    columns = {"age": age.round().astype(int), "weight": weight.round(1), "chol": chol.round().astype(int)}
    return pl.DataFrame(columns | {"smoker": np.where(smoker, "yes", "no"), "ill": np.where(risk > 0, "yes", "no")})


def card(name, frame, *options, label="ill"):
    """Write NAME.csv and NAME.card in the current folder."""
    frame.write_csv(f"{name}.csv")
    command("card", name, "--data", f"{name}.csv", "--label", label, *options)
    return f"{name}.card"
