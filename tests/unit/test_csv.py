"""CSV files as people save them."""

import csv
import io
from datetime import date
from unittest.mock import patch

import polars as pl
import pytest
import torch
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from phalanx import PhalanxError
from phalanx.run.task_section import Column, Reading, Schema, TaskSection
from phalanx.tables import draft, encoding, examples, grids, sheet
from phalanx.tables.cells import Cells
from phalanx.tasks import predictions
from phalanx.tasks.table_model import TableModel

CLEAN = "age,weight,smoker,outcome\n30,61.5,no,well\n41,1080.25,yes,ill\n52,,no,well\n63,90,,ill\n"


@pytest.fixture
def encode(tmp_path):
    def read(text, fixed=None, name="rows.csv", **keys):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        task = TaskSection(label="outcome", **keys)
        cells = Cells(sheet.read(tmp_path / name, ["outcome"], task.reading()), task.reading())
        schema = fixed or draft.infer(cells, task)[0]
        found = examples.read(cells, schema, task, task.reading())
        read.remarks = " ".join(found.remarks)
        return encoding.canonical(schema), found.inputs.tolist(), found.targets.tolist()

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
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("61.5", "<61.5").replace("1080.25", "≥ 1080.25"),
        CLEAN.replace("61.5", "6\N{FULLWIDTH DIGIT ONE}.5"),
        CLEAN.replace("outcome\n", "outcome\nyears,(kg),,\n"),
        CLEAN + "Total,1231.75,,\nMean,410.6,,\nSource: the ward's own records\n",
        CLEAN + "70,75,no,\n71,76,no,NA\n",
        CLEAN.replace("52,", CLEAN.splitlines()[0] + "\n52,"),
        "\n".join(f'"{index}",{line}' if index else line for index, line in enumerate(CLEAN.splitlines())),
        '"age" "weight" "smoker" "outcome"\n"a" 30 61.5 "no" "well"\n"b" 41 1080.25 "yes" "ill"\n'
        '"c" 52 NA "no" "well"\n"d" 63 90 NA "ill"\n',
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
        ("Title\n\n" + CLEAN.replace("41", "forty"), "row 5, column 'age': 'forty' is not a number.*--missing"),
        ("39,Private,outcome\n40,State,outcome\n41,State,no\n42,State,outcome\n", "no header.*--header"),
        ("seen,outcome\n01/02/2024,a\n03/04/2024,b\n", "row 2, column 'seen'.*month first.*--dates"),
        ("seen,outcome\n2024-02-01,a\n2024-02-30,b\n", "row 3, column 'seen': '2024-02-30' is not a date"),
        ("id,dose,outcome\n7,1,5,a\n9,2,5,b\n", "row 2: more cells than the header"),
        (CLEAN.replace("61.5", "61,5"), "row 2: more cells than the header"),
        (CLEAN.replace("90", '"90,5"'), "row 5, column 'weight': '90,5' is not a number with the decimal mark"),
        ("dose;outcome\n1.234;a\n2.500;b\n", "row 2, column 'dose': '1.234' could have a decimal mark or a thousands"),
        (CLEAN.replace("outcome", "outcom"), "the nearest is 'outcom'"),
        (CLEAN.replace("weight", "AGE"), "two columns named 'AGE'"),
        (CLEAN.replace("yes", '"yes'), "is a quote left open"),
        (CLEAN.replace("well", "wohl ü").encode("cp1252"), "not UTF-8.*--encoding"),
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


def test_a_site_that_lacks_a_class_encodes_alike_and_what_the_schema_lacks_is_named(encode):
    fixed = Schema(label=Column(categories=["well", "ill"]), columns={"smoker": Column(categories=["no", "yes"])})
    assert encode("outcome,smoker\nill,yes\n", fixed)[1:] == ([[0, 1]], [1])
    assert encode("outcome,smoker\nill,ex\n", fixed)[1] == [[0, 0]]
    assert "row 2, column 'smoker': 'ex' is not in the schema" in encode.remarks
    with pytest.raises(PhalanxError, match="row 2, column 'outcome': 'sick' is not in the schema"):
        encode("outcome,smoker\nsick,no\n", fixed)


@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=1, max_size=8), st.sampled_from([".,", ",.", ", ", ".'"])
)
def test_numbers_read_back_in_any_style(tmp_path_factory, values, style):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    path.write_text(
        "x;y\n" + "".join(f"{value:,.2f}".translate(str.maketrans(".,", style)) + ";a\n" for value in values)
    )
    cells = Cells(sheet.read(path, ["y"]), Reading())
    assert cells.numbers(cells.sheet.column("x")).tolist() == pytest.approx(list(map(float, values)), rel=1e-6)


def test_text_in_predictions_stays_text(tmp_path):
    (tmp_path / "new.csv").write_text('x,=note\n-1.5,"=HYPERLINK(""a"")"\n2,@home\n')
    fixed = Schema(label=Column(categories=["+plus", "-minus"]), columns={"x": Column()})
    model = TableModel.new(TaskSection(), fixed)
    model.module.load_state_dict({"1.weight": torch.tensor([[1.0], [-1.0]]), "1.bias": torch.zeros(2)})
    text = predictions.predict(model, tmp_path / "new.csv", Reading())
    assert [row[:3] for row in csv.reader(io.StringIO(text))] == [
        ["x", "'=note", "prediction"],
        ["-1.5", '\'=HYPERLINK("a")', "'-minus"],
        ["2", "'@home", "'+plus"],
    ]


def test_options_settle_what_a_file_leaves_open(encode):
    accented = CLEAN.replace("well", "guéri")
    assert encode(accented.encode("cp1252"), encoding="windows-1252") == encode(accented)
    header, _, body = CLEAN.partition("\n")
    assert encode(body, header=header.split(",")) == encode(CLEAN)
    assert encode(CLEAN.replace("52,,", "52,lost,"), missing=["Lost"]) == encode(CLEAN)


def test_a_workbook_and_a_parquet_file_give_what_the_csv_file_does(encode, tmp_path):
    days = pl.Series("seen", [date(2024, month, 13) for month in (1, 4, 7, 10)])
    frame = pl.read_csv(CLEAN.encode()).with_columns(days)
    frame.write_parquet(tmp_path / "rows.parquet")
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as book:
        book.add_worksheet("About").write(0, 0, "Ward 3")
        frame.write_excel(book, "Rows", position="B3")
    expected = encode(frame.write_csv())
    assert encode(None, name="rows.parquet") == encode(None, name="rows.xlsx") == expected
    for name in "broken.xlsx", "broken.parquet":
        with pytest.raises(PhalanxError, match="is not a whole"):
            encode(CLEAN, name=name)


def test_a_stray_cell_in_a_workbooks_far_corner_is_refused_before_it_fills_the_memory(encode, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as book:
        (page := book.add_worksheet()).write("A1", "outcome")
        page.write("XFD1048576", 1)
    with pytest.raises(PhalanxError, match="spans too many cells"):
        encode(None, name="rows.xlsx")


@given(st.lists(st.lists(st.text('a ,"\n', max_size=3), max_size=4), min_size=1, max_size=5))
def test_the_quick_reader_and_the_lenient_one_agree(rows):
    def read():
        cells = grids._rows(None, text.getvalue(), ",", 1, 3).select(pl.all().str.strip_chars())
        return [(place, row) for place, row in enumerate(cells.rows()) if any(row)]

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([["x"], *([f"{c}b" for c in row] for row in rows)])
    quick = read()
    with patch.object(grids, "_is_regular", return_value=False):
        assert read() == quick


@pytest.mark.parametrize(
    "form",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%Y%m%d", "%Y-%m-%dT00:00:00Z", "%m/%d/%Y 12:00 AM"],
)
def test_a_date_is_the_same_however_it_is_written(encode, form):
    def written(form):
        return "visit date;outcome\n" + "".join(f"{date(2020 + n, n, 9 * n):{form}};{n % 2}\n" for n in (1, 2, 3))

    assert encode(written(form)) == encode(written("%Y-%m-%d"))


def test_a_spreadsheets_day_numbers_are_dates(encode):
    assert encode("date,outcome\n45372,a\n45000,b\n") == encode("date,outcome\n2024-03-21,a\n2023-03-15,b\n")


def test_values_far_outside_the_schema_are_named_and_set_aside(encode):
    fixed = encoding.bounded(Schema(label=Column(mean=90, scale=10), columns={"kg": Column(mean=70, scale=10)}))
    _, inputs, targets = encode("kg,outcome\n80,100\n9999,80\n200,90\n70,9999\n", fixed)
    assert (inputs, targets) == ([[1], [0], [9]], [[1], [-1], [0]])
    assert "row 3, column 'kg': '9999' lies far outside" in encode.remarks and "row 5, column 'outc" in encode.remarks
    with pytest.raises(PhalanxError, match="other units"):
        encode("kg,outcome\n80,90000\n70,80000\n", fixed)
