"""Reading a file into cells. Cells stay text until a column is asked for as numbers."""

import csv
import dataclasses
import gzip
import itertools
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lit_pso.data.tables import layout
from lit_pso.errors import UserError

MAX_ROWS = 20_000_000
MAX_COLUMNS = 5_000
PIECE_ROWS = 2**16  # For up to 16 columns. A wider table has fewer, down to a sixteenth.

_TEXT = "string[pyarrow]"
_DAMAGED = (OSError, ValueError, EOFError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Format:
    """How a text file is written. None means to find out from its first rows."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class Sheet:
    """A file's table.

    Attributes:
        source: The file's name, for messages.
        cells: Text or numbers, indexed by row number as an editor shows it, from 1.
        names: The columns' headers, or their positions where there is no header.
        has_header: Whether the names came from the file.
        decimal: The decimal mark of numbers written as text.
        reserved: Positions of columns that are used only when asked for by name.
    """

    source: str
    cells: pd.DataFrame
    names: list[str]
    has_header: bool
    decimal: str = "."
    reserved: tuple[int, ...] = ()


def read_sheet(path: Path, form: Format) -> Sheet:
    """Read a whole table in any of the supported formats, chosen by the file's ending."""
    (sheet,) = read_pieces(path, form, whole=True)
    return sheet


def read_pieces(path: Path, form: Format, whole: bool = False) -> Iterator[Sheet]:
    """Read a table of any length, some rows at a time. The first piece settles its layout."""
    readers = {".npy": _arrays, ".npz": _arrays, ".parquet": _parquet, ".xlsx": _workbook}
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"No file {path}.")
    try:
        pieces = readers.get(path.suffix.lower(), _delimited)(path, form, whole)
        if (first := next(pieces, None)) is None or first.cells.empty:
            raise UserError(f"{path} has no rows of data.")
        yield first
        yield from pieces
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {form.encoding.removesuffix('-sig')} text. Name its encoding, as in "
            "--data.encoding cp1252 or --data.encoding utf-16, or save it as UTF-8."
        ) from error
    except (*_DAMAGED, LookupError) as error:
        cause = str(error).strip().removeprefix("Error tokenizing data. C error: ")
        raise UserError(f"Cannot read {path} as a table: {cause}") from error


def _piece_rows(path: Path, rows: int, columns: int, whole: bool) -> int:
    """How many rows to read at once. A table past the limits is refused."""
    if whole and rows > MAX_ROWS:
        raise UserError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Use a sample of it.")
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Each sample should "
            "be a row; if so, save only the columns to use."
        )
    return max(1, rows) if whole else 16 * PIECE_ROWS // min(max(columns, 16), 256)


def _delimited(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as binary:
        blocks = iter(lambda: binary.read(2**22), b"") if whole else ()
        for rows in itertools.accumulate(block.count(b"\n") for block in blocks):
            _piece_rows(path, rows - 1, 0, whole)
    with opener(path, "rt", encoding=form.encoding) as file:
        lines = list(itertools.islice(file, layout.SAMPLE_ROWS))
        if not "".join(lines).strip():
            raise UserError(f"{path} is empty.")
        if "\0" in "".join(lines):
            raise UnicodeError
        named = {"tab": "\t", "\\t": "\t", "space": layout.WHITESPACE, " ": layout.WHITESPACE}
        separator = named.get(form.separator or "", form.separator) or layout.find_separator(lines)
        if len(separator) > 1 and separator != layout.WHITESPACE:
            raise UserError("--data.separator takes one character, or the word tab or space.")
        width = max(layout.field_counts(lines, separator))
        rows = _piece_rows(path, 0, width, whole)
        file.seek(0)
        grids = pd.read_csv(
            file,
            sep=separator,
            names=range(width + 1),  # One to spare, for a trailing separator further down.
            dtype=_TEXT,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=separator != "\t",
            iterator=True,
            chunksize=None if whole else rows,
        )
        sheets = _find_table(str(path), grids, form)
        sheet = next(sheets)
        titled = sheet.cells.size and sheet.cells.index[0] > 1 and lines[0].strip()
        if (form.separator, separator) == (None, ",") and titled and _could_be_decimals(sheet):
            raise UserError(
                f"{path} could be one column with decimal commas, or two columns under a title. "
                "Pass --data.separator ';' for the first reading, or ',' for the second."
            )
        yield sheet
        yield from sheets


def _could_be_decimals(sheet: Sheet) -> bool:
    cells = sheet.cells.head(layout.SAMPLE_ROWS)
    two_unnamed = not sheet.has_header and len(sheet.names) == 2
    return two_unnamed and bool(cells.stack().str.fullmatch(r"-?\d*").all())


def _workbook(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        first = book.book.worksheets[0]
        _piece_rows(path, 0, first.max_column or 0, whole)
        if len(book.sheet_names) > 1:
            log.info(f"{path}: reading only the first sheet, {first.title!r}.")
        cells = pd.read_excel(book, header=None, dtype=str, na_filter=False)
    return _find_table(str(path), [cells.astype(_TEXT)], form)


def _find_table(source: str, grids: Iterable[pd.DataFrame], form: Format) -> Iterator[Sheet]:
    """The table in consecutive grids of text, which all have the columns of the first."""
    filled = (cells for cells in map(_without_blanks, grids) if not cells.empty)
    if (top := next(filled, None)) is None:
        raise UserError(f"{source} is empty.")
    yield (sheet := _lay_out(source, top, form))
    for cells in filled:
        outside = cells.drop(columns=sheet.cells.columns)
        if len(strays := cells.index[(outside != "").any(axis=1)]):
            raise _stray_error(source, strays[0], sheet.has_header)
        yield (sheet := dataclasses.replace(sheet, cells=cells[sheet.cells.columns]))
    _refuse_total(source, sheet.cells)


def _without_blanks(cells: pd.DataFrame) -> pd.DataFrame:
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += 1
    return cells[(cells != "").any(axis=1)]


def _lay_out(source: str, cells: pd.DataFrame, form: Format) -> Sheet:
    """Find the table at the top of a file, leaving out titles and blank edges."""
    used = np.flatnonzero((cells != "").any())
    cells = cells.iloc[:, used[0] :]
    cells = layout.uncomment_header(cells)
    start, has_header = layout.find_start(cells, form.header, source)
    if start:
        log.info(f"{source}: the table starts at row {cells.index[start]}; above it is a title.")
    used = np.flatnonzero((cells.iloc[start:] != "").any())
    cells = cells.iloc[start:, used[0] : used[-1] + 1]
    names = list(cells.iloc[0]) if has_header else [str(i) for i in range(cells.shape[1])]
    cells = cells.iloc[1:] if has_header else cells
    one_short = has_header and not names[-1] and (cells.iloc[:, -1] != "").all()
    if one_short and _counts_rows(cells.iloc[:, 0]):
        names = ["", *names[:-1]]  # R leaves the row names out of the header.
    strays = cells.index[cells.iloc[:, -1] != ""]
    if (not names[-1] if has_header else len(strays) < len(cells) / 10) and len(strays):
        raise _stray_error(source, strays[0], has_header)
    decimal = form.decimal or layout.find_decimal(cells, source)
    if has_header:
        return _with_header(source, cells, names, decimal)
    return Sheet(source, cells, names, False, decimal)


def _stray_error(source: str, row: int, has_header: bool) -> UserError:
    """A row with an extra field has probably shifted the others, so none of them can be trusted."""
    return UserError(
        f"{source}, row {row} has more fields than the "
        f"{'header' if has_header else 'other rows'}. Mend it, or check --data.separator."
    )


def _refuse_total(source: str, cells: pd.DataFrame) -> None:
    is_total = cells.iloc[-layout.SAMPLE_ROWS :, 0].str.fullmatch("(grand )?totals?:?", case=False)
    if is_total.sum() == 1 and is_total.iloc[-1]:
        raise UserError(f"{source}, row {cells.index[-1]} is a total, not a sample. Remove it.")


def _counts_rows(column: pd.Series) -> bool:
    text = column.astype(_TEXT)
    return bool(text.str.fullmatch(r"\d+").all()) and text.is_unique


def _with_header(source: str, cells: pd.DataFrame, names: list[str], decimal: str = ".") -> Sheet:
    """Set aside the leading columns that are a dataframe's saved index."""

    def is_index(position: int) -> bool:
        name = names[position].lower()
        if name in ("index", "level_0"):
            return _counts_rows(cells.iloc[:, position])
        return not name or name.startswith("unnamed: ")

    reserved = tuple(itertools.takewhile(is_index, range(len(names) - 1)))
    if reserved:
        log.info(f"{source}: leaving out the saved index at its left.")
    names = [name or str(position) for position, name in enumerate(names)]
    return Sheet(source, cells, names, True, decimal, reserved)


def _numbered(frame: pd.DataFrame, earlier: int) -> pd.DataFrame:
    """Rows numbered on from the earlier ones. Floats stay as they are; all else becomes text."""
    frame = frame.set_axis(range(earlier + 1, earlier + 1 + len(frame)))
    frame = frame.set_axis(range(frame.shape[1]), axis=1)
    for position in frame.select_dtypes(exclude=[np.float32, np.float64]):
        frame[position] = frame[position].astype(_TEXT).fillna("").str.strip()
    return frame


def _parquet(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        rows = _piece_rows(path, file.metadata.num_rows, file.metadata.num_columns, whole)
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        sheet, earlier = None, 0
        for piece in [file.read()] if whole else file.iter_batches(rows):
            frame = piece.to_pandas(integer_object_nulls=True)
            for saved in (index for index in indexes if isinstance(index, dict)):
                counted = pd.RangeIndex(*map(saved.get, ("start", "stop", "step")))  # No column.
                frame.index = counted[earlier:][: len(frame)].rename(saved["name"])
            indexed = [name for name in frame.index.names if name is not None]
            frame = frame.reset_index(indexed) if indexed else frame
            names, cells = [str(name).strip() for name in frame.columns], _numbered(frame, earlier)
            if indexed:
                sheet = Sheet(str(path), cells, names, True, reserved=tuple(range(len(indexed))))
            sheet = sheet or _with_header(str(path), cells, names)
            yield dataclasses.replace(sheet, cells=cells)
            earlier += len(cells)


def _arrays(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    """Columns go by position. An archive's `y` follows them, as y or as y0, y1, and so on."""
    arrays: list[np.ndarray]
    if mapped := path.suffix.lower() == ".npy":
        arrays = [np.lib.format.open_memmap(path, mode="r")]
    else:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if "X" not in archive:
                raise UserError(f"{path} needs an array named X, and has {', '.join(archive)}.")
            arrays = [archive[key] for key in ("X", "y") if key in archive]
    if any(array.ndim not in (1, 2) or len(array) != len(arrays[0]) for array in arrays):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise UserError(f"{path} should hold (rows, columns) values, but holds {shapes}.")
    rows = _piece_rows(path, len(arrays[0]), arrays[0][:1].size, whole)
    for start in range(0, len(arrays[0]), rows):
        if mapped:  # A new map lets go of the pages that have been read.
            arrays = [np.lib.format.open_memmap(path, mode="r")]
        x, *y = (pd.DataFrame(np.array(array[start : start + rows])) for array in arrays)
        names = [str(name) for name in x.columns]
        for extra in y:
            names += [f"y{i}" for i in extra.columns] if extra.shape[1] > 1 else ["y"]
        cells = _numbered(pd.concat([x, *y], axis=1), start)
        reserved = tuple(range(x.shape[1], len(names)))
        yield Sheet(str(path), cells, names, arrays[0].dtype.names is not None, reserved=reserved)
