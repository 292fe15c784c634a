"""`phalanx card` and `phalanx assemble`."""

import re
import tomllib
from pathlib import Path

import polars as pl
import pytest

from phalanx import PhalanxError, tasks
from phalanx.daemon import site
from phalanx.run import runfile
from tests.sheets import card, command, patients, predicted

ADDRESS = "--address", "127.0.0.1:7001"


@pytest.fixture(autouse=True)
def cards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [card("a", patients(300, 1), *ADDRESS), card("b", patients(200, 2)), card("c", patients(100, 3))]


def assemble(*options, names="abc"):
    return command("assemble", *(f"{name}.card" for name in names), "--out", "run.toml", *options)


def task_at(name):
    return tasks.build(site.load(Path("run.toml"), name, data=Path(f"{name}.csv")).run, name)


def rewrite(name, old, new):
    text = Path(name).read_text()
    assert re.search(old, text)
    Path(name).write_text(re.sub(old, lambda _: new, text, count=1))


def test_a_card_holds_no_identifier_no_date_and_no_rare_value():
    frame = patients(100, 3).with_columns(
        who=pl.format("Person {}", pl.int_range(100)),
        mrn=pl.int_range(100) + 7_654_300,
        seen=pl.date(2024, 3, pl.int_range(100) % 3 + 11),
        town=pl.Series(["Oslo"] * 96 + ["Svalbard"] * 4),
        claim=pl.Series([0] * 99 + [31_415]),
        salary=pl.Series([*range(1000, 1990, 10), 2718]).cast(pl.Float64) + 0.25,
        ill=pl.Series(["yes", "no"] * 49 + ["plague"] * 2),
    )
    key = Path("keys/c.key").read_bytes()
    text = Path(card("c", frame)).read_text().partition("END CERTIFICATE")[2]
    assert not re.search(r"Person|7654|2024-|Svalbard|plague|314|2718|PRIVATE", text) and "Oslo" in text
    assert Path("keys/c.key").read_bytes() == key and len(text) < 3000
    assemble()
    assert len(task_at("c").train) + len(task_at("c").test) == 98


def test_the_run_file_is_self_contained_and_has_the_weights():
    command("card", "hub", "--relay", "--address", "127.0.0.1:7002")
    said = assemble("--set", "steps=77", names=["a", "b", "c", "hub"])
    run = runfile.load(Path("run.toml"))
    assert [(peer.name, peer.rows) for peer in run.peers] == [("a", 300), ("b", 200), ("c", 100)]
    assert (run.steps, run.relays[0].name, run.task.data) == (77, "hub", None) and "300 (50%)" in said
    assert len({task_at(name).about["meaning"] for name in "abc"}) == 1
    with pytest.raises(PhalanxError, match="--data"):
        tasks.build(run.at_site(None), "a")

    assert (before := command("fingerprint", "run.toml").strip()) in said
    Path("copy.toml").write_bytes(b"# Ours\r\n" + Path("run.toml").read_bytes().replace(b"\n", b"\r\n"))
    assert command("fingerprint", "copy.toml").strip() == before
    rewrite("run.toml", "rows = 100", "rows = 101")
    assert command("fingerprint", "run.toml").strip() != before


def test_a_site_that_writes_its_file_in_its_own_way_gets_the_same_tensors():
    assemble()
    expected = task_at("c").train.tensors
    Path("run.toml").unlink()
    own = patients(100, 3).with_columns(
        pl.col("weight") * 1000, pl.col("smoker").str.head(1).str.to_uppercase(), (pl.col("ill") == "yes").cast(int)
    )
    card("c", own.rename({"chol": "Cholesterol", "age": "AGE"}))
    with pytest.raises(PhalanxError, match=r"(?s)--rename Cholesterol=chol.*'weight' is 7\d000.*--convert c:weight="):
        assemble()
    assert not Path("run.toml").exists()
    said = assemble("--rename", "Cholesterol=chol", "--convert", "c:weight=0.001")
    assert "'Y' at c is read as 'yes'" in said and "'1' at c is read as 'yes'" in said
    inputs, targets = task_at("c").train.tensors
    assert targets.equal(expected[1]) and inputs.allclose(expected[0], atol=0.1)

    command("simulate", "run.toml", "--set", "task.data={name}.csv", "--set", "steps=9", "--out", "out")
    patients(100, 3).write_csv("usual.csv")
    usual, own = (
        [float(row["probability of yes"]) for row in predicted("out", file, "--as", name)]
        for file, name in (("usual.csv", "a"), ("c.csv", "c"))
    )
    assert own == pytest.approx(usual, abs=1e-5)
    with pytest.raises(PhalanxError, match="--as NAME"):
        predicted("out", "usual.csv")


def test_placeholders_and_missing_columns_are_flagged_and_count_as_missing():
    card("b", patients(200, 2).with_columns(chol=0))
    weight = pl.when(pl.int_range(100) < 10).then(9999).otherwise("weight").alias("weight")
    card("c", patients(100, 3).with_columns(weight).drop("smoker"))
    said = assemble()
    assert "'chol' is always 0 at b" in said and "9999 at c" in said and "'smoker' is not in the file of c" in said
    columns = runfile.load(Path("run.toml")).task.table.columns
    assert (columns["chol"].mean, columns["weight"].mean) == pytest.approx((240, 75), abs=5)
    assert task_at("b").train.tensors[0][:, 1:3].unique(dim=0).tolist() == [[0, 1]]
    assert task_at("c").train.tensors[0].abs().max() < 5


def test_a_label_in_other_words_is_asked_about():
    card("c", patients(100, 3).with_columns(pl.col("ill").replace({"yes": "sick", "no": "well"})))
    with pytest.raises(PhalanxError, match="--respell"):
        assemble()
    assemble("--respell", "ill:sick=yes", "--respell", "ill:well=no")
    assert runfile.load(Path("run.toml")).task.table.label.categories == ["no", "yes"]


def test_a_card_more_or_fewer_makes_the_next_revision_of_the_same_model():
    assemble("--set", "network.patience=20", "--set", "steps=50")
    meaning = task_at("a").about["meaning"]
    assert "Nothing changes" in assemble()
    card("d", patients(900, 4).with_columns(pl.col("smoker") == "yes"))
    for revision, names in enumerate(["abcd", "acd"], 1):
        assemble(names=names)
        run = runfile.load(Path("run.toml"))
        assert (run.revision, run.members, run.network.patience, run.steps) == (revision, list(names), 20, 50)
        assert task_at("d").about["meaning"] == meaning and task_at("d").train.tensors[0][:, 2:4].sum(1).eq(1).all()
    assemble("--redraft", names="acd")
    assert task_at("a").about["meaning"] != meaning and Path("run.revision-0.toml").exists()


def test_cards_without_a_sheet_take_a_task_of_ones_own():
    command("card", "a", *ADDRESS, "--rows", 10), command("card", "b", "--rows", 30)
    with pytest.raises(PhalanxError, match=r"task\.name"):
        assemble(names="ab")
    assemble("--set", "task.name=task.py:build", names="ab")
    assert tomllib.loads(Path("run.toml").read_text())["task"] == {"name": "task.py:build"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('name = "c"', 'name = "../c"', "a name is"),
        ('name = "c"', 'name = "A"', "same name"),
        ('name = "c"', 'name = "c"\naddress = "127.0.0.1:7001"', "same address"),
        ('name = "c"', 'name = "c"\ntask = "evil.py:run"', "task: Extra"),
        ('name = "c"', 'name = "c"\nrelay = true', "a relay needs"),
        ("rows = 100", "rows = -1", "rows"),
        ("rows = 100", f"rows = {'9' * 5000}", "not a card"),
        ("rows = 100", f"rows = {'[' * 5000}", "not a card"),
        ("rows = 100", "#" * 9_000_000, "larger than"),
        (r'(?s)""".*"""', '"keys/a.crt"', "one PEM certificate"),
        ("MII", "AAA", "not a PEM certificate"),
        (r"mean = [\d.]+", "mean = nan", "mean"),
        (r"mean = [\d.]+", "mean = 1e29", "farther from the `mean`"),
        (r"spread = [\d.]+", "spread = 1e29", "'age' is .* at c"),
        (r"range = \[.*?\]", "range = [-1e29, 1e29]", "range"),
        ('label = "ill"', 'label = "nothing"', "the label must be"),
        ('label = "ill"', 'label = "smoker"', "c's label is 'smoker'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_card_is_refused_by_name_and_nothing_is_written(old, new, cause):
    rewrite("c.card", old, new)
    with pytest.raises(PhalanxError, match=cause):
        assemble()
    assert not Path("run.toml").exists()


def test_no_two_cards_share_a_certificate_and_one_has_an_address():
    with pytest.raises(PhalanxError, match="no card has an address"):
        assemble(names="bc")
    Path("d.card").write_text(Path("b.card").read_text().replace('name = "b"', 'name = "d"'))
    with pytest.raises(PhalanxError, match="same certificate"):
        assemble(names="abd")


def test_a_cards_text_stays_text():
    text = '"""\n[attack]\nkind = "x.py:f" \x1b[2J\u202e\x7f\\ <b>'
    quoted = "".join(f"\\u{ord(each):04x}" for each in text)
    rewrite(
        "c.card", r"(?m)^smoker = .*$", f'smoker = {{ kind = "category", shares = {{ no = 0.5, "{quoted}" = 0.5 }} }}'
    )
    said, run = assemble("--keep", "smoker"), runfile.load(Path("run.toml"))
    assert text in run.task.table.columns["smoker"].categories and run.attack.kind == "none"
    assert (said + Path("run.toml").read_text()).replace("\n", "").isprintable()
