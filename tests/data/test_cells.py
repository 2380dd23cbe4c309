"""Cells as people write them give the clean values, or a message that names what is unclear."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import ClassificationTable, RegressionTable, Table, TwoTables
from lit_pso import UserError
from lit_pso.data import Column, Schema, TensorData
from lit_pso.data.coding import decode
from lit_pso.data.partial import read_partial
from lit_pso.io.tables import reading
from lit_pso.io.tables.writing import table_writer

RNG = np.random.default_rng(0)
X = (RNG.uniform(0, 9000, 40) * RNG.choice([1, 1, -1], 40)).round(1)
Y, WHOLE = RNG.normal(size=40).round(2), np.r_[912, RNG.integers(1000, 90_000, 39)]
DAYS = pd.Series(pd.date_range("2023-01-02", periods=40, freq="3D"))
SWAP = str.maketrans(".,", ",.")


@pytest.fixture
def save(tmp_path):
    def write(name="t.csv", sep=",", decimal=".", **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, sep=sep, decimal=decimal, index=False)
        return tmp_path / name

    return write


def values(data, path=None):
    return torch.cat([rows.x for rows, _ in data.read_input(path or data.path, [])]).numpy()


def days(stamps):
    return np.array(stamps, "datetime64[D]").astype(float)


NUMBERS = {
    "dollars": lambda x: f"{'-' * int(x < 0)}${abs(x):,.2f}",
    "percent": "{}%".format,
    "kilograms": "{} kg".format,
    "rate": "${}/sq ft".format,
    "accountants'": lambda x: f"$({-x:,})" if x < 0 else f"${x:,}",
    "trailing minus": lambda x: f"{-x}-" if x < 0 else f"{x}",
    "swiss": lambda x: f"CHF {x:,}".replace(",", "'"),
    "full width": lambda x: f"{x}".replace("5", "\uff15"),
    "german": lambda x: f"{x:,}".translate(SWAP),
    "french": lambda x: f"{x:,} €".replace(",", "\u202f").replace(".", ","),
}


@pytest.mark.parametrize("style", NUMBERS)
def test_numbers_are_read_as_inputs_as_targets_and_in_a_later_file(style, save):
    layout = {"sep": ";", "decimal": ","} if style in ("german", "french") else {}
    path, clean = save(x=map(NUMBERS[style], X), y=Y, **layout), save("clean.csv", x=X, y=Y)
    np.testing.assert_array_equal(values(data := RegressionTable(path, "y"))[:, 0], X)
    np.testing.assert_array_equal(values(data, clean)[:, 0], X)
    targets = [RegressionTable(file, "x").split("train").y for file in (path, clean)]
    assert torch.equal(*targets)


def test_a_lone_column_may_have_units_and_a_second_column_is_none(save):
    for other in (["yes", "no"] * 20, [f"{n} kg" for n in range(40)]):
        np.testing.assert_array_equal(values(Table(save(x=WHOLE, other=other)))[:, 0], WHOLE)
    data = Table(save(x=[f"{x} kg" for x in X]), dequantise=False)
    np.testing.assert_array_equal(values(data)[:, 0], X)


@pytest.mark.parametrize(("sep", "decimal", "group"), [(",", ".", ","), (";", ",", ".")])
def test_other_columns_show_what_marks_thousands(sep, decimal, group, save):
    path = save(x=[f"{n:,}".replace(",", group) for n in WHOLE], y=Y, sep=sep, decimal=decimal)
    np.testing.assert_array_equal(values(RegressionTable(path, "y"))[:, 0], WHOLE)


def test_a_point_before_three_digits_is_questioned_beside_whole_numbers(save):
    path = save(x=[f"{n:,}".replace(",", ".") for n in WHOLE], y=Y, sep="\t")
    with pytest.raises(UserError, match=r"row 3, column 'x'.*decimals or thousands"):
        values(RegressionTable(path, "y"))
    for decimal, expected in (",", WHOLE), (".", np.r_[912, WHOLE[1:] / 1000]):
        read = values(Table(path, decimal=decimal, dequantise=False))
        np.testing.assert_allclose(read, np.c_[expected, Y])
    assert Table(path, exclude=["x"]).schema.feature_names == ["y"]


@pytest.mark.parametrize(
    ("fitted", "later"),
    [("{} kg", "{} lb"), ("{}", "{}%"), ("{}", "{}k"), ("${}", "€{}")],
)
def test_another_unit_is_never_taken_for_the_columns_own(fitted, later, save):
    shares = (np.abs(X) / 1e4).round(5)
    data = RegressionTable(save(x=map(fitted.format, shares), y=Y), "y")
    with pytest.raises(UserError, match=r"row 2, column 'x'.*another scale"):
        values(data, save("new.csv", x=map(later.format, shares), y=Y))
    mixed = [*map(fitted.format, shares[1:]), later.format(5)]
    with pytest.raises(UserError, match=r"row 41, column 'x'.*another scale"):
        values(RegressionTable(save(x=mixed, y=Y), "y"))


def test_unix_times_must_count_in_the_fits_unit(save):
    data = RegressionTable(save(made_at=1_700_000_000 + WHOLE, y=Y), "y")
    later = {"Made At": 1000 * (1_700_000_000 + WHOLE)}
    with pytest.raises(UserError, match=r"'Made At'.*time in milliseconds"):
        values(data, save("new.csv", **later))


def test_a_workbooks_text_is_read_like_a_files_and_its_floats_are_floats(tmp_path):
    floats = np.r_[912, WHOLE[1:] // 10 * 10 + 1] / np.r_[1, [1000] * 39]
    text = {name: [f"{v:,}".translate(SWAP) for v in own] for name, own in (("n", WHOLE), ("y", Y))}
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame(columns=["Exported on Monday"]).to_excel(book, sheet_name="cover", index=False)
        pd.DataFrame({"x": floats} | text).to_excel(book, sheet_name="data", index=False)
    np.testing.assert_array_equal(values(RegressionTable(path, "y")), np.c_[floats, WHOLE])


@pytest.mark.parametrize(
    "labels",
    [("4G", "5G"), ("1st", "2nd"), ("1 day", "2 weeks"), ("00501", "02139"), ("AA", "Aa")],
)
def test_labels_that_look_like_numbers_or_like_each_other_stay(labels, save):
    column = RegressionTable(save(x=labels * 20, y=Y), "y").schema.inputs[0]
    assert column.categories == list(labels)


def test_a_label_is_one_whatever_its_case(save):
    answers = ["yes", "yes", "Yes", "YES.", "no", "no", "No", "NO"] * 5
    data = ClassificationTable(path := save(x=X, y=answers), "y")
    assert data.schema.targets[0].categories == ["no", "yes"]
    rows = data.split("train")
    assert rows.y.tolist() == [int((row - 2) % 8 < 4) for row in rows.row]
    assert len(ClassificationTable(path, "y", categorical=["y"]).schema.targets[0].categories) == 6
    shouted = save("u.csv", x=X, y=["YES", "NO"] * 20)
    assert TwoTables(path, shouted).schema.inputs[1].categories == ["no", "yes"]


def test_an_unseen_label_is_named_and_its_row_is_kept(save, caplog):
    data = RegressionTable(save(shop=["a", "b"] * 20, y=Y), "y")
    ((rows, _),) = data.read_input(save("new.csv", shop=["B", "c", "a"], zip=1), [])
    x = rows.x
    assert rows.unseen.tolist() == [[False], [True], [False]]
    assert x.tolist() == [[0, 1], [0.5, 0.5], [1, 0]]
    assert "'c' in 'shop'" in caplog.text
    assert decode(x, data.schema)["shop"].fillna("").tolist() == ["b", "", "a"]


@pytest.mark.parametrize("form", ["%d %B %Y", "%m/%d/%Y", "%d.%m.%y", "%A, %b %d %Y", "serial"])
def test_a_later_file_may_spell_its_dates_differently(form, save, monkeypatch):
    """The last piece has only days up to the 12th, and goes by the pieces before it."""
    data = RegressionTable(save(day=DAYS.dt.strftime("%d/%m/%Y"), y=Y), "y")
    assert data.schema.inputs[0].date_format == "%d/%m/%Y"
    monkeypatch.setattr(reading, "PIECE_ROWS", 10)
    later = DAYS[:14].dt.strftime(form) if "%" in form else 44_928 + 3 * np.arange(14)
    read = values(data, save("new.csv", day=later, y=Y[:14]))
    np.testing.assert_array_equal(read[:, 0], days(DAYS[:14]))


def test_a_later_file_whose_dates_read_two_ways_is_refused(save):
    data = RegressionTable(save(day=DAYS, y=Y), "y")
    with pytest.raises(UserError, match=r"row 2, column 'day'.*day or the month first"):
        values(data, save("new.csv", day=["01/02/2023", "03/02/2023"], y=0.5))


def test_the_century_is_asked_for_unless_the_dates_are_recent(save):
    born = pd.Series(pd.date_range("1945-01-20", "2005-01-20", periods=40)).dt.floor("D")
    path = save(born=born.dt.strftime("%d/%m/%y"), y=Y)
    with pytest.raises(UserError, match=r"two-digit years.*in 1968 or in 2068.*%y from"):
        values(RegressionTable(path, "y"))
    data = RegressionTable(path, "y", dates={"born": "%d/%m/%y from 1930"})
    np.testing.assert_array_equal(values(data)[:, 0], days(born))
    recent = RegressionTable(save("r.csv", born=born[16:].dt.strftime("%d/%m/%y"), y=Y[16:]), "y")
    np.testing.assert_array_equal(values(recent, path)[:, 0], days(born))


def test_early_dates_are_read_and_written(save):
    text = [f"{year}-03-15" for year in range(1350, 1750, 10)]
    x = values(data := RegressionTable(save(day=text, y=Y), "y"))
    np.testing.assert_array_equal(x[:, 0], days(text))
    assert decode(torch.tensor(x), data.schema)["day"].tolist() == text


def test_a_last_row_that_sums_up_is_named_and_a_rating_is_not(save):
    labels = ["good", "poor"] * 20 + ["Average"]
    with pytest.raises(UserError, match="row 42 is called 'Average'"):
        values(RegressionTable(save(y=[*Y, Y.mean().round(2)], rating=labels), "y"))
    assert len(values(RegressionTable(save(y=[*Y, 2.5], rating=labels), "y"))) == 41


@pytest.mark.parametrize("label", ["All", "All regions"])
def test_a_last_row_called_all_is_data_unless_its_numbers_sum_up(label, save):
    columns = {"n": [*WHOLE, WHOLE.sum()], "region": ["north", "south"] * 20 + [label]}
    with pytest.raises(UserError, match=f"row 42 is called '{label}'"):
        values(RegressionTable(save(y=[*Y, Y.mean().round(2)], **columns), "y"))
    assert len(values(RegressionTable(save(y=[*Y, 2.5], **columns), "y"))) == 41


@pytest.mark.parametrize("form", ["{0}Q{1}", "{0}-Q{1}", "Q{1} {0}"])
def test_quarters_are_the_dates_of_a_series(form, save):
    text = [form.format(1970 + i // 4, i % 4 + 1) for i in range(40)]
    x = values(data := RegressionTable(save(quarter=text, y=Y), "y"))
    np.testing.assert_array_equal(x[:, 0], days(pd.date_range("1970", periods=40, freq="QS")))
    assert data.schema.time == "quarter"
    assert decode(torch.tensor(x), data.schema)["quarter"].tolist() == text


def test_a_model_that_knows_quarters_as_labels_gets_labels():
    data = TensorData(pd.DataFrame({"q": ["1970Q1", "1970Q2"] * 20, "x": [0.0, 1.0] * 20}), Y)
    data.schema = Schema([Column("q", ["1970Q1", "1970Q2"]), Column("x")], [Column("y0")])
    first, second, x = data.split("train").x.T
    assert torch.equal(second, x)
    assert torch.equal(first, 1 - x)


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet"])
def test_copied_cells_keep_the_spaces_around_them(ending, save, tmp_path):
    data = Table(save(x=X, y=Y), dequantise=False)
    notes, path = [" a", "b ", " c, d ", "  "] * 10, tmp_path / f"new.{ending}"
    frame = pd.DataFrame({"x": [f" {x} " for x in X], "note": notes, "y": Y})
    getattr(frame, f"to_{ending}".replace("xlsx", "excel"))(path, index=False)
    ((rows, copied),) = data.read_input(path, ["note"])
    (piece,) = read_partial(path, data.format, data.schema)
    assert rows.x[:, 0].tolist() == X.tolist()
    assert copied["note"].tolist() == piece.own["note"].tolist() == notes


def test_a_quote_after_a_space_is_still_a_quote(save, tmp_path):
    (path := tmp_path / "new.csv").write_text('x, note, y\n1.5, "a, b", 2.5\n3.5, c, 4.5\n')
    ((_, copied),) = Table(save(x=X, y=Y)).read_input(path, ["note"])
    assert copied["note"].tolist() == ["a, b", " c"]


def test_a_blank_line_after_the_last_full_piece_gives_no_empty_one(save, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_ROWS", 20)
    path = save(x=X, y=Y)
    path.write_text(path.read_text() + "\n")
    data = Table(path)
    assert [len(piece.x) for piece in read_partial(path, data.format, data.schema)] == [20, 20]


@pytest.mark.parametrize(
    "text", ["x,y\n$,kg\n{}", "```csv\nx,y\n{}```\n", "x,y\0\n{}"], ids=["units", "fence", "nul"]
)
def test_what_surrounds_a_table_is_left_out(text, tmp_path):
    rows = pd.DataFrame({"x": X, "y": Y}).to_csv(header=False, index=False)
    (tmp_path / "t.csv").write_text(text.format(rows))
    np.testing.assert_array_equal(values(RegressionTable(tmp_path / "t.csv", "y"))[:, 0], X)


def test_filling_leaves_known_cells_as_written_and_follows_their_spelling(save, tmp_path):
    known = {
        "id": [f"{i:05}" for i in range(40)],
        "at": DAYS.dt.strftime("%Y-%m-%dT07:00:00+02:00").tolist(),
        "ok": ["yes", "yes", "YES", "no"] * 10,
        "cost": [f"{x:,.2f} €".translate(SWAP) for x in X],
        "y": [f"{y:.4f}" for y in Y],
        "phone": ["+49 (30) 1234", "@home"] * 20,
    }
    data = Table(save(**known), exclude=["phone"], dequantise=False)
    schema = replace(data.schema, coding="cells")
    gaps = save("gaps.csv", **known | {"cost": [None, *known["cost"][1:]]})
    (piece,) = read_partial(gaps, data.format, schema)
    cells = piece.x.nan_to_num(12.5)
    with table_writer(tmp_path / "out.csv") as write:
        write(piece.filled(cells, schema, as_text=True))
    expected = known | {"cost": ["12,5 €", *known["cost"][1:]]}
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).to_dict("list") == expected
    typed = piece.filled(cells, schema, as_text=False)
    assert typed.to_dict("list") == expected | {"y": Y.tolist()}
