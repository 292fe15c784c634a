"""The csv task under privacy."""

from collections import Counter

import numpy as np
import pytest

from phalanx import PhalanxError, tasks
from phalanx.commands import check
from phalanx.commands.columns import Source
from phalanx.commands.init import init
from phalanx.run import runfile
from phalanx.run.config import Run
from phalanx.tables.summary import Wishes

COLUMNS = {"dose": {"mean": 50, "scale": 300_000}, "smoker": {"categories": ["no", "yes"]}}
CLASSES, NUMBER = {"categories": ["0", "1", "2"]}, {"mean": 1, "scale": 1}


def rows(count=1000, doses=10**6):
    rng = np.random.default_rng(5)
    return [f"{rng.integers(doses)},{rng.choice(['no', 'yes'])},{rng.integers(3)}" for _ in range(count)]


def run_of(path, lines, label=CLASSES, **task):
    """The file numbers its rows, as R and pandas do."""
    path.write_text("\n".join(["row,dose,smoker,grade", *(f"{place},{line}" for place, line in enumerate(lines))]))
    schema = {"schema": {"label": label, "columns": COLUMNS}} if label else {}
    task = {"name": "csv", "data": path, "label": "grade", **schema, **task}
    return Run.model_validate({"task": task, "privacy": {}, "network": {"nodes": 3}})


def places(run):
    """How often each row is at each node, or among the test rows."""
    sets = {name: tasks.build(run, name).train for name in run.honest[: 1 if run.on_site else None]}
    sets["test"] = tasks.build(run, "node-0").test
    return Counter(
        (name, *inputs, str(target))
        for name, data in sets.items()
        for inputs, target in zip(*(each.tolist() for each in data.tensors), strict=True)
    )


@pytest.mark.parametrize("doses", [10**6, 2])
@pytest.mark.parametrize("label", [CLASSES, NUMBER])
@pytest.mark.parametrize("partition", ["own file", "iid", "sorted", "shards", "dirichlet"])
def test_removing_a_row_moves_no_other(tmp_path, partition, label, doses):
    def placed(name, lines):
        if partition == "own file":
            return places(run_of(tmp_path / name, lines, label).at_site(None))
        return places(run_of(tmp_path / name, lines, label, partition=partition))

    lines = rows(doses=doses)
    whole, less = placed("whole.csv", lines), placed("less.csv", lines[:17] + lines[18:])
    assert (whole.total(), (whole - less).total(), (less - whole).total()) == (1000, 1, 0)
    assert 150 < sum(count for key, count in whole.items() if key[0] == "test") < 250


def test_a_table_of_a_few_categories_trains_on_every_combination(tmp_path):
    counts = places(run_of(tmp_path / "rows.csv", rows(doses=2)).at_site(None))
    assert Counter(key[0] for key in counts) == {"node-0": 12, "test": 12}


def test_a_schema_from_the_rows_is_shown_as_not_covered_before_training(tmp_path, caplog):
    tasks.preload(run_of(tmp_path / "rows.csv", rows(), None))
    assert "ε does not cover this schema" in caplog.text and '"categories":["no","yes"]' in caplog.text


def test_a_schema_that_init_drafted_is_shown_as_not_covered(tmp_path):
    run_of(tmp_path / "rows.csv", rows())
    [path] = init(tmp_path, Source(tmp_path / "rows.csv", Wishes("grade")))
    run = runfile.load(path, ["privacy.epsilon=3"])
    assert "[privacy] does not cover it" in path.read_text() and "batch_size" not in run.training.model_fields_set
    assert any("ε does not cover" in line and "the schema" in line for line in check.tasks_agree(run))


def test_one_row_may_not_settle_how_the_others_are_read(tmp_path):
    lines = ["1.250,no,0"] * 20 + ['"2,5",no,1']
    with pytest.raises(PhalanxError, match=r"'1\.250' reads two ways.*task\.decimal"):
        tasks.preload(run_of(tmp_path / "rows.csv", lines))
    tasks.preload(run_of(tmp_path / "rows.csv", lines, decimal=","))


def test_a_row_that_is_skipped_or_far_out_changes_no_other(tmp_path):
    lines, odd = rows(300), ["1e20,no,1", "5,ex,2", "7,no,", "9,no,8"]
    whole, less = (places(run_of(tmp_path / f"{len(each)}.csv", each).at_site(None)) for each in (odd + lines, lines))
    assert ((whole - less).total(), (less - whole).total()) == (2, 0)
