"""Files that could be misread give the right table, or a message that names the place."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from openpyxl.styles import PatternFill
from PIL import Image

from datamodules import ClassificationTable, ImageFunction, RegressionTable
from lit_pso import UserError
from lit_pso.io.images import read_images

A, Y = np.random.default_rng(0).normal(size=(2, 40)).round(3)
QUOTE = '"'


def lines(header, line):
    return "\n".join([header, *(line(i, A[i], Y[i]) for i in range(40))]) + "\n"


def read(path, text=None, target="y", kind=RegressionTable, **options):
    if text is not None:
        path.write_text(text, "utf-8")
    data = kind(path, target, **options)
    assert sum(len(data.split(name)) for name in ("train", "val", "test")) == 40
    return data


def values(data, path=None):
    return torch.cat([rows.x for rows, _ in data.read_input(path or data.path, [])]).numpy()


REFUSED = {
    "row 6 opens a quote": lines("c,y", lambda i, a, y: f"{QUOTE * (i in (4, 24))}item,{y}"),
    "row 3 has fewer fields": lines(
        "a,c,y,w", lambda i, a, y: f"{a},{'' if i == 1 else '1,'}{y},7"
    ),
    "'1.033' could mark decimals": lines(
        "y;a", lambda i, a, y: f"{700 + 37 * i:,};{i}".replace(",", ".")
    ),
    "row 3, column 'c': the value is missing": lines(
        "c,y", lambda i, a, y: f"{'.' if i % 3 else a},{y}"
    ),
    r"'4\+' .*--data.categorical '\[c\]'": lines("c,y", lambda i, a, y: f"{i % 4 or '4+'},{y}"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_fault_is_named(message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "t.csv", REFUSED[message])


@pytest.mark.parametrize("cells", [["x|y", "u|v"], ['"x; y"', '"u; v"'], ["1", "4+"]])
def test_categories_are_taken_as_written(cells, tmp_path):
    text = lines("a,c,y", lambda i, a, y: f"{a},{cells[i % 2]},{y}")
    columns = read(tmp_path / "t.csv", text, categorical=["c"]).schema.inputs
    assert set(columns[1].categories) == {cell.strip('"') for cell in cells}


@pytest.mark.parametrize(
    ("comments", "target", "names"),
    [
        ("# more words than the table has columns\n# end", 1, ["0", "2"]),
        ("# more words than the table has\n#\n# and as many again above it", 1, ["0", "2"]),
        ("#t y b\n#s m m", "y", ["t", "b"]),
    ],
)
def test_comments_and_units_above_a_table_are_skipped(comments, target, names, tmp_path):
    data = read(tmp_path / "t.txt", lines(comments, lambda i, a, y: f"{i / 10} {y} {a}"), target)
    assert data.schema.feature_names == names
    np.testing.assert_array_equal(values(data)[:, 1], A)


def test_a_label_that_looks_missing_is_noted_and_can_be_dropped(tmp_path, caplog):
    text = lines("a,y", lambda i, a, y: f"{a},{['no', 'yes', 'yes', 'NA'][i % 4]}")
    data = read(tmp_path / "t.csv", text, kind=ClassificationTable)
    assert "'NA' counts as a value of its own" in caplog.text
    dropped = ClassificationTable(data.path, "y", na_values=["NA"], missing="drop")
    assert dropped.schema.targets[0].categories == ["no", "yes"]


def test_an_empty_first_row_keeps_its_place(tmp_path):
    text = lines("a,b,y", lambda i, a, y: f"{a},{-a},{y}")
    (tmp_path / "new.csv").write_text("a,b\n,\n1,2\n3,4\n")
    data = read(tmp_path / "t.csv", text, missing="drop")
    ((rows, copied),) = data.read_input(tmp_path / "new.csv", [])
    assert (rows.row.tolist(), len(copied)) == ([1, 2], 3)


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in [("a", "y"), *zip(A, Y, strict=True)]:
        book.active.append(row)
    return book


def test_a_workbook_is_what_a_reader_sees(book, tmp_path):
    book.active["XFD3"].fill = PatternFill("solid", "FFFF00")
    hidden = book.create_sheet("old", 0)
    hidden["A1"], hidden.sheet_state, book.active = "stale", "hidden", 1
    book.save(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(values(read(tmp_path / "t.xlsx"))[:, 0], A)


def test_a_stray_cell_far_from_a_table_is_named(book, tmp_path):
    book.active.cell(100_000, 200, "x")
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match=r"row 100000 .*'x', in column 200"):
        read(tmp_path / "t.xlsx")


def test_a_workbooks_dates_and_flags_match_those_of_a_text_file(tmp_path):
    days = [datetime.date(2024, 1, 5), datetime.date(2024, 2, 13)] * 20
    frame = pd.DataFrame({"day": days, "flag": A > 0, "y": Y})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = read(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(values(data, tmp_path / "t.csv"), values(data))


def test_another_format_is_not_blamed_on_the_encoding_alone(tmp_path):
    (tmp_path / "t.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", "a,y\n1,2\n")
    for name in ("t.xls", "t.zip"):
        with pytest.raises(UserError, match="save it as CSV"):
            read(tmp_path / name)
    pd.DataFrame({"a": A, "y": Y, "raw": [b"\xff\xfe"] * 40}).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet", exclude=["raw"]).schema.feature_names == ["a"]


def test_a_grey_tiff_on_its_side_is_turned_upright(tmp_path):
    pixels, exif = np.arange(72, dtype=np.uint8).reshape(8, 9), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "t.tiff", exif=exif)
    np.testing.assert_array_equal(read_images(tmp_path, []).pixels[0, 0], np.rot90(pixels, -1))


def test_a_deep_png_is_white_only_where_it_is_transparent(tmp_path):
    pixels = (800 * np.arange(64)).astype(np.uint16).reshape(8, 8)
    Image.fromarray(pixels).save(tmp_path / "t.png", transparency=0)
    shown = ImageFunction(tmp_path / "t.png").brightness.flip(0).flatten()
    assert shown.argsort().tolist() == [*range(1, 64), 0]


def test_every_image_that_pillow_opens_is_used_and_other_files_are_counted(tmp_path, caplog):
    grey = Image.new("RGB", (8, 8), (100, 100, 100))
    for name, form in {"a.jfif": "JPEG", "b.avif": "AVIF", "c": "PNG", "d.tga": "TGA"}.items():
        grey.save(tmp_path / name, form)
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "e.png")
    for name in ("notes.txt", "weights.h5", ".hidden"):
        (tmp_path / name).write_text("no image")
    pixels, _, files = read_images(tmp_path)
    assert files == ["a.jfif", "b.avif", "c", "d.tga", "e.png"]
    np.testing.assert_allclose(pixels, 100, atol=2)
    assert "skipping 2 of 7 files" in caplog.text
