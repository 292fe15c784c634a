"""What `init` takes each column for."""

import tomllib
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tests.sheets import command, patients

ROWS = 400
rng = np.random.default_rng(0)
IDENTIFIERS = {
    "counted": np.arange(ROWS) + 1,
    "stepped": 50_000 + 7 * np.arange(ROWS),
    "shuffled": rng.permutation(2 * ROWS)[:ROWS],
    "filtered": np.cumsum(rng.integers(1, 400, ROWS)),
    "long": rng.integers(10**8, 10**9, ROWS),
    "ticket": [f"A/5 {each}" if each % 4 == 0 else str(each) for each in rng.integers(1000, 9999, ROWS)],
    "visitor": [f"P{each:04}" for each in rng.permutation(ROWS) // 8],
    "patient_id": rng.permutation(ROWS) // 8,
}
NUMBERS = {
    "income": rng.lognormal(10.5, 0.5, ROWS).round(),
    "sorted size": np.sort(rng.lognormal(9, 1, ROWS).round()),
    "year": rng.integers(1900, 2020, ROWS),
    "number": rng.integers(0, 40, ROWS),
    "crp": [f"{each:.1f}" if each > 0.5 else "<0.5" for each in rng.exponential(4, ROWS)],
    "dose": [f"{each:.1f}" if each > 1 else "refused" for each in rng.exponential(9, ROWS)],
}
CODES = {
    "zip": rng.choice([10001, 60601, 94110], ROWS),
    "area": rng.choice(["02139", "10001", "60601"], ROWS),
    "main": rng.choice(["V57", "584.9", "414.01", "428", "038"], ROWS),
    "condition": rng.choice(["Average", "Total", "Good"], ROWS),
}


@pytest.fixture
def drafted(tmp_path):
    def draft(columns, *options):
        pl.DataFrame(columns).hstack(patients(ROWS, 0)).write_csv(tmp_path / "rows.csv")
        said = command("init", tmp_path, "--csv", tmp_path / "rows.csv", "--label", "ill", *options)
        return said, tomllib.loads((tmp_path / "run.toml").read_text())["task"]["schema"]

    return draft


def test_identifiers_are_left_out_and_codes_are_categories(drafted):
    said, schema = drafted({"condition": CODES["condition"]} | IDENTIFIERS | NUMBERS | CODES)
    assert schema["columns"].keys() == {*NUMBERS, *CODES, "age", "weight", "chol", "smoker"}
    assert {name for name, each in schema["columns"].items() if "categories" in each} == {*CODES, "smoker"}
    assert said.count("left out: ") == len(IDENTIFIERS) and said.startswith("400 rows") and "warning" not in said


def test_options_overrule(drafted):
    columns = {"counted": IDENTIFIERS["counted"], "ward": rng.integers(1, 4, ROWS)}
    _, schema = drafted(columns, "--number", "counted", "--category", "Ward", "--ignore", "chol")
    assert "mean" in schema["columns"]["counted"] and schema["columns"]["ward"]["categories"] == ["1", "2", "3"]
    assert "chol" not in schema["columns"]


def test_a_column_that_gives_the_label_away_is_flagged(drafted):
    ill = patients(ROWS, 0)["ill"].to_numpy() == "yes"
    said, _ = drafted({"drug": np.where(ill, "given", ""), "days ill": ill * rng.uniform(1, 30, ROWS)})
    assert [line.split("'")[1] for line in said.splitlines() if "gives the label away" in line] == ["drug", "days ill"]


def test_two_dates_give_the_time_between_them(drafted):
    came = [datetime(2020, 1, 1) + timedelta(days=int(each)) for each in rng.integers(0, 1400, ROWS)]
    left = [each + timedelta(days=int(stay)) for each, stay in zip(came, rng.integers(1, 10, ROWS), strict=True)]
    columns = drafted({"left": left, "came": came})[1]["columns"]
    assert columns["came"]["date"] and columns["days from came to left"]["mean"] == pytest.approx(5, abs=0.4)


def test_placeholders_do_not_set_the_scale_and_rare_categories_share_an_input(drafted):
    height = rng.normal(170, 10, ROWS).round()
    few, many = (np.where(np.arange(ROWS) < count, 9999, height) for count in (3, 30))
    columns = drafted({"few": few, "many": many, "town": ["Oslo", "Bern"] * 198 + list("abcd")})[1]["columns"]
    assert [columns[name]["scale"] for name in ("few", "many")] == pytest.approx([10, 10], abs=1)
    assert columns["many"]["placeholders"] == [9999]
    assert (columns["town"]["categories"], columns["town"]["other"]) == (["Bern", "Oslo"], True)
