import gzip
import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import ClassificationTable, RegressionTable, Table
from lit_pso import UserError
from lit_pso.io.tables import reading
from lit_pso.io.tables.writing import table_writer

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)).round(4) * [1, 2, 4])
FRAME.columns = ["a", "b c", "d"]
CSV = FRAME.to_csv(index=False)
HEADER, *LINES = CSV.splitlines()

SAVED_AS = {
    "tabs": CSV.replace(",", "\t"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "aligned with spaces": 'a  "b c"  d\n' + "".join(f"  {r.replace(',', '   ')}\n" for r in LINES),
    "byte-order mark": "\ufeff" + CSV,
    "windows line ends": CSV.replace("\n", "\r\n"),
    "blank lines": "\n" + CSV.replace("\n", "\n\n") + ",,\n",
    "title": "Measurements of 2024\n\n" + CSV,
    "padded title": "Measurements,,\n,,\n" + CSV,
    "title with a comma": "Wines, spring\n" + CSV,
    "header as numpy writes it": "# " + CSV,
    "separator hint": "sep=;\n" + CSV.replace(",", ";"),
    "comments": "# a, b, c\n" + CSV,
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator on data": HEADER + "\n" + ",\n".join(LINES) + ",",
    "saved index": FRAME.to_csv(),
    "index saved twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "row names as R saves them": FRAME.to_csv(index_label=False),
    "spaces and case": CSV.replace(HEADER, " A , B  C ,D").replace(",", ", "),
    "no header": "\n".join(LINES),
    "numbered header": "\n".join(["0,1,2", *LINES]),
}


def table(tmp_path, text, name="data.csv", kind=Table, **options):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return kind(path, **options)


def write_csv(frame, path):
    with table_writer(path) as write:
        write(frame)


def values(data, path=None):
    return torch.cat([rows.x for rows, _ in data.read_input(path or data.path, [])]).numpy()


@pytest.fixture
def small_pieces(monkeypatch):
    """Input to predict for comes twelve lines at a time."""
    monkeypatch.setattr(reading, "PIECE_ROWS", 12)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, form, small_pieces):
    saved, clean = table(tmp_path, SAVED_AS[form], "saved.csv"), table(tmp_path, CSV)
    np.testing.assert_array_equal(values(saved), FRAME)
    assert torch.equal(saved.split("test").x, clean.split("test").x)
    np.testing.assert_array_equal(values(clean, saved.path), FRAME)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx", "t.npy", "t.npz"])
def test_other_formats(tmp_path, name, small_pieces):
    path = tmp_path / name
    writers = {
        ".gz": lambda: path.write_bytes(gzip.compress(CSV.encode())),
        ".parquet": lambda: FRAME.set_axis(range(5, 35)).to_parquet(path),
        ".xlsx": lambda: FRAME.to_excel(path, startrow=2),
        ".npy": lambda: np.save(path, FRAME),
        ".npz": lambda: np.savez(path, X=FRAME, y=np.arange(30) % 2),
    }
    writers[path.suffix]()
    np.testing.assert_array_equal(values(Table(path)), FRAME)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        Table(path).split("train")


def test_the_y_of_an_archive_is_the_target(tmp_path):
    np.savez(tmp_path / "t.npz", X=FRAME, y=np.arange(30.0) % 2)
    schema = ClassificationTable(tmp_path / "t.npz").schema
    assert (schema.features, schema.targets[0].categories) == (3, ["0", "1"])


def with_cell(cell):
    return "\n".join([HEADER, *LINES[:4], f"1.5,{cell},2.5", *LINES[5:]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cell("oops"), "row 6, column 'b c': 'oops' is not a number"),
        (with_cell(""), "row 6, column 'b c': the cell is empty"),
        (with_cell("NaN"), "row 6, column 'b c': the value is missing"),
        (with_cell("-inf"), "row 6, column 'b c': '-inf' is infinite"),
        (with_cell('"1,5"'), "row 6, column 'b c': .*whose decimal mark is '.'"),
        (with_cell("1,5"), "row 6 has more fields than the header"),
        (CSV + "1.5,2", "row 32 has fewer fields"),
        ("\n".join(["1.5,oops,2", *LINES]), "row 1 .*--data.header"),
        ("a;b\n" + "1,234;5\n" * 30, "row 2, column 'a': .* decimals or thousands"),
        ("a\n" + "1,25\n" * 30, "one column with decimal commas"),
        ("\n".join([HEADER, *LINES[:5]]), "too few rows: 5"),
        (CSV.replace("\n", '\n"', 1), "row 2 opens a quote"),
        (CSV + "Total,1.5,2", "row 32 is called 'Total'"),
        (FRAME.to_csv(index_label="id").replace("\n3,", ",x\n3,"), "row 4 has more fields"),
        (HEADER, "no rows"),
        ("\n\n", "is empty"),
        (CSV.replace("b c", "a"), "2 columns named 'a'"),
        (CSV.replace("b c", "é").encode("cp1252"), "--data.encoding"),
        (CSV.encode("utf-16"), "--data.encoding"),
    ],
    ids=range(19),
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        table(tmp_path, text).split("train")


@pytest.mark.parametrize("row", [13, 20, 31])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,oops,2", r"row {}, column 'b c'.*\(1 of 30 rows\)"),
        ("1,2,3,4", "row {} has more fields"),
        ("1,2,3,4,5", "(row|line) {}"),
    ],
)
def test_a_fault_in_a_later_piece_is_named(tmp_path, small_pieces, row, line, message):
    (tmp_path / "new.csv").write_text(
        "\n".join([HEADER, *LINES[: row - 2], line, *LINES[row - 1 :]])
    )
    with pytest.raises(UserError, match=message.format(row)):
        values(table(tmp_path, CSV), tmp_path / "new.csv")


def test_a_piece_is_read_as_it_would_be_within_the_whole(tmp_path, small_pieces):
    """The second piece has no number in `d`, and the last has only a label that looks missing."""
    frame = FRAME.assign(land=["ZA", "DE"] * 10 + ["NA"] * 10)
    options = {"kind": RegressionTable, "target": "a", "missing": "drop"}
    data = table(tmp_path, frame.to_csv(index=False), **options)
    frame.assign(d=frame["d"].mask(frame.index.isin(range(11, 23)))).to_csv(tmp_path / "new.csv")
    expected = np.delete(values(data), range(11, 23), axis=0)
    np.testing.assert_array_equal(values(data, tmp_path / "new.csv"), expected)


def test_parquet_keeps_an_index_that_it_stores_as_a_range(tmp_path, small_pieces):
    FRAME.set_axis(pd.RangeIndex(5, 35, name="id")).to_parquet(path := tmp_path / "t.parquet")
    pieces = [copied for _, copied in Table(path).read_input(path, ["id"])]
    assert [len(piece) for piece in pieces] == [12, 12, 6]
    assert list(pd.concat(pieces)["id"]) == [str(i) for i in range(5, 35)]


def test_flags_settle_what_is_ambiguous(tmp_path):
    text = "é\n" + "".join(f"{i},250\n" for i in range(1, 31))
    data = table(tmp_path, text.encode("cp1252"), separator=";", decimal=",", encoding="cp1252")
    assert data.schema.feature_names == ["é"]
    np.testing.assert_array_equal(values(data)[:, 0], np.arange(1, 31) + 0.25)


def test_dropped_rows_are_counted_and_keep_their_place(tmp_path, caplog):
    caplog.set_level("INFO", "lit_pso")
    data = table(tmp_path, with_cell("oops"), missing="drop")
    ((rows, copied),) = data.read_input(data.path, ["a"])
    assert rows.row.tolist() == [i for i in range(30) if i != 4]
    assert len(copied) == 30
    assert "1 of 30 rows" in caplog.text


def test_a_bad_cell_in_an_unused_column_does_not_matter(tmp_path):
    assert table(tmp_path, with_cell("oops"), exclude=["B C"]).schema.feature_names == ["a", "d"]


@pytest.mark.parametrize("above", ["RI Na", "# RI Na", "Glass from the spring batch\nRI Na"])
def test_a_header_is_found_between_spaces(tmp_path, above):
    text = above + "\n" + FRAME.iloc[:, :2].to_csv(sep=" ", index=False, header=False)
    assert table(tmp_path, text).schema.feature_names == ["RI", "Na"]


def test_our_own_output_is_read_back_when_columns_have_no_names(tmp_path):
    data = table(tmp_path, SAVED_AS["no header"], exclude=[0])
    write_csv(FRAME.iloc[:, 1:].set_axis(data.schema.feature_names, axis=1), tmp_path / "out.csv")
    np.testing.assert_array_equal(values(data, tmp_path / "out.csv"), FRAME.iloc[:, 1:])


def test_columns_go_by_name_or_by_position(tmp_path):
    assert table(tmp_path, CSV, columns=["D", 0]).schema.feature_names == ["d", "a"]
    assert table(tmp_path, SAVED_AS["no header"], exclude=[-1]).schema.feature_names == ["0", "1"]
    with pytest.raises(UserError, match=r"no column 'bc', which --data.exclude.*mean 'b c'"):
        table(tmp_path, CSV, exclude=["bc"]).split("train")


def test_new_input_is_matched_by_name_or_by_width(tmp_path):
    data, new = table(tmp_path, CSV, kind=RegressionTable, target="b c"), tmp_path / "new.csv"
    inputs = FRAME[["a", "d"]]
    for frame, header in [
        (FRAME[["d", "a"]].assign(id="x"), True),
        (FRAME, False),
        (inputs, False),
    ]:
        frame.to_csv(new, index=False, header=header)
        np.testing.assert_array_equal(values(data, new), inputs)
    FRAME.assign(e=1.0).to_csv(new, index=False, header=False)
    with pytest.raises(UserError, match=r"has 4 columns.*needs 2 or 3"):
        values(data, new)


def test_text_inputs_are_one_hot_and_identifiers_are_refused(tmp_path):
    frame = FRAME.assign(land=["NA", "ZA", "\uff2eA"] * 10, id=[f"p{i}" for i in range(30)])
    options = {"kind": RegressionTable, "target": "a", "text": frame.to_csv(index=False)}
    data = table(tmp_path, exclude=["id"], **options)
    assert data.schema.feature_names == ["b c", "d", "land=NA", "land=ZA"]
    assert values(data)[:3, 2:].tolist() == [[1, 0], [0, 1], [1, 0]]
    with pytest.raises(UserError, match=r"identifier.*--data.exclude '\[id\]'"):
        table(tmp_path, **options).split("train")


def test_a_table_past_the_limits_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="6,000 columns, and the limit is 5,000"):
        table(tmp_path, (",".join(["1.5"] * 6000) + "\n") * 3).split("train")
    monkeypatch.setattr(reading, "MAX_ROWS", 20)
    with pytest.raises(UserError, match="limit of 20 rows"):
        table(tmp_path, CSV).split("train")
    short = table(tmp_path, "\n".join([HEADER, *LINES[:19]]), "short.csv")
    assert len(values(short, tmp_path / "data.csv")) == 30  # Input to predict for has no limit.


def test_text_stays_text_and_never_becomes_a_formula(tmp_path):
    data = table(tmp_path, FRAME.assign(id=["007", "=1+1", "-5"] * 10).to_csv(), exclude=["id"])
    ((_, copied),) = data.read_input(data.path, ["id"])
    write_csv(copied.assign(**{"=x": -1.5}), tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:4] == ["id,'=x", "007,-1.5", "'=1+1,-1.5", "-5,-1.5"]


@given(st.lists(st.floats(-1e30, 1e30), min_size=12, max_size=20), st.sampled_from(",;\t|"))
def test_numbers_are_read_back_exactly(tmp_path_factory, numbers, separator):
    frame = pd.DataFrame({"a": numbers, "b": np.arange(len(numbers)) / 7})
    text = frame.to_csv(index=False, sep=separator)
    data = table(tmp_path_factory.mktemp("exact"), text, dequantise=False)
    np.testing.assert_array_equal(values(data), frame)
