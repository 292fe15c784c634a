"""A model of the csv task, and its predictions, as release 0.1.0 wrote them."""

import csv
from pathlib import Path

import pytest

from tests.sheets import predicted

FOLDER = Path(__file__).with_name("csv-model")


def test_it_predicts_the_same():
    with (FOLDER / "predicted.csv").open() as file:
        expected = list(csv.DictReader(file))
    for now, then in zip(predicted(FOLDER / "model.safetensors", FOLDER / "new.csv"), expected, strict=True):
        assert now.keys() == then.keys() and now["prediction"] == then["prediction"]
        assert float(now["probability of yes"]) == pytest.approx(float(then["probability of yes"]), abs=5e-5)
