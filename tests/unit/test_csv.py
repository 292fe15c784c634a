"""CSV files as people save them."""

import csv
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx import PhalanxError
from phalanx.run.task_section import Column, Schema, TaskSection
from phalanx.tables import predictions, schema, sheet
from phalanx.tables.cells import Numbers

CLEAN = "age,weight,smoker,outcome\n30,61.5,no,well\n41,1080.25,yes,ill\n52,,no,well\n63,90,,ill\n"


@pytest.fixture
def encode(tmp_path):
    def read(text, fixed=None, **task):
        (tmp_path / "rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        table = sheet.read(tmp_path / "rows.csv", ["outcome"])
        numbers = Numbers(table, task.get("decimal"))
        found = fixed or schema.infer(numbers, TaskSection(label="outcome", **task))
        inputs, targets = (
            schema.features(numbers, found),
            schema.targets(numbers, "outcome", found.label),
        )
        return schema.canonical(found), inputs.tolist(), targets.tolist()

    return read


def test_the_clean_file_is_encoded_as_documented(encode):
    _, inputs, targets = encode(CLEAN)
    assert targets == [1, 0, 1, 0]
    assert inputs[0] == pytest.approx([(30 - 46) / 12, 1, 0, (61.5 - 410) / 470, 0])
    assert inputs[2][3:] == [0, 1] and inputs[3][1:3] == [0, 0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1080", "1.080"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("1080.25", '"1,080.25"'),
        CLEAN.replace("61.5", "$61.50"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Outcome\nWard 3, 2026,,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("well", "well.", 1),
        CLEAN.replace("well", "\N{FULLWIDTH LATIN SMALL LETTER W}ell", 1),
        CLEAN.replace("no,", ' "No",').replace("ill", "ILL").replace("age", " Age"),
        CLEAN.replace(",,no", ",N/A,no").replace(",,ill", ",NA,ill"),
        "\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()),
        "\n".join(f"{index or 'Patient ID'},{line}" for index, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_tensors(encode, text):
    assert encode(text) == encode(CLEAN)


def test_an_accent_is_one_letter_however_it_is_stored(encode):
    composed = CLEAN.replace("well", "guéri")
    assert encode(composed.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1)) == encode(composed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Title\n\n" + CLEAN.replace("41", "forty"), "row 5, column 'age': 'forty' is not a number"),
        (CLEAN.replace("52,,no,well", "52,,no,"), "row 4, column 'outcome': '' is no label"),
        (CLEAN.replace("61.5", "61,5"), "row 2: more cells than the header"),
        (CLEAN.replace("90", '"90,5"'), "row 5, column 'weight': '90,5' is not a number with the decimal mark"),
        ("dose;outcome\n1.234;a\n2.500;b\n", "row 2, column 'dose': '1.234' could have a decimal mark or a thousands"),
        (CLEAN.replace("outcome", "outcom"), "the nearest is 'outcom'"),
        (CLEAN.replace("weight", "AGE"), "two columns named 'AGE'"),
        (CLEAN.replace("yes", '"yes'), "is a quote left open"),
        (CLEAN.replace("well", "wohl ü").encode("cp1252"), "not UTF-8"),
        ("age,outcome\n", "no rows"),
        ("", "no header"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(encode, text, cause):
    with pytest.raises(PhalanxError, match=cause):
        encode(text)


def test_the_run_file_settles_an_ambiguous_decimal_mark(encode):
    fixed = Schema(label=Column(categories=["a", "b"]), columns={"dose": Column()})
    assert encode("dose;outcome\n1.250;a\n", fixed, decimal=",")[1] == [[1250]]


def test_a_site_that_lacks_a_class_encodes_alike_and_an_unknown_category_is_named(encode):
    fixed = Schema(label=Column(categories=["well", "ill"]), columns={"smoker": Column(categories=["no", "yes"])})
    assert encode("outcome,smoker\nill,yes\n", fixed)[1:] == ([[0, 1]], [1])
    with pytest.raises(PhalanxError, match="row 2, column 'smoker': 'ex' is not in the schema"):
        encode("outcome,smoker\nill,ex\n", fixed)


@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=1, max_size=8), st.sampled_from([".,", ",.", ", ", ".'"])
)
def test_numbers_read_back_in_any_style(tmp_path_factory, values, style):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    path.write_text(
        "x;y\n" + "".join(f"{value:,.2f}".translate(str.maketrans(".,", style)) + ";a\n" for value in values)
    )
    read = schema.features(Numbers(sheet.read(path, ["y"]), None), Schema(label=Column(), columns={"x": Column()}))
    assert read[:, 0].tolist() == pytest.approx(list(map(float, values)), rel=1e-6)


def test_text_in_predictions_stays_text(tmp_path):
    (tmp_path / "new.csv").write_text('x,=note\n-1.5,"=HYPERLINK(""a"")"\n2,@home\n')
    fixed = Schema(label=Column(categories=["+plus", "-minus"]), columns={"x": Column()})
    text = predictions.predict(lambda x: torch.cat([x, -x], dim=1), fixed, tmp_path / "new.csv", None)
    assert [row[:3] for row in csv.reader(io.StringIO(text))] == [
        ["x", "'=note", "prediction"],
        ["-1.5", '\'=HYPERLINK("a")', "'-minus"],
        ["2", "'@home", "'+plus"],
    ]
