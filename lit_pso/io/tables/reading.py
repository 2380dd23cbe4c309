"""Reading a file into cells. Cells stay text until a column is asked for as numbers."""

import csv
import gzip
import itertools
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
from pyarrow import parquet

from lit_pso.core.errors import UserError
from lit_pso.io.tables import layout
from lit_pso.io.tables.layout import Record
from lit_pso.io.tables.numbers import is_number

MAX_ROWS, MAX_COLUMNS = 20_000_000, 5_000
PIECE_ROWS = 2**16  # For up to 16 columns. A wider table has fewer, down to a sixteenth.
TEXT = "string[pyarrow]"
_TOP_ROWS = 200
_DAMAGED = OSError, ValueError, EOFError, LookupError, csv.Error, zipfile.BadZipFile, zlib.error

log = logging.getLogger(__name__)


class Format(NamedTuple):
    """How a file is written. None means to find out from its first rows."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8-sig"
    na_values: Sequence[str | float] = ()


@dataclass(frozen=True)
class Sheet:
    """A file's table, or a piece of it."""

    source: str
    cells: pd.DataFrame  # Text or floats, by row number as an editor shows it, and by position.
    names: list[str]  # The headers, or the positions where there is no header.
    has_header: bool
    form: Format
    reserved: tuple[int, ...] = ()  # Columns that are used only when asked for by name.
    empty: Sequence[int] = ()  # The rows whose cells are all empty, which `cells` leaves out.
    separator: str = ""
    decimal: str | None = None  # The mark that the file's numbers show, taken together.
    # Each column's decimal mark or date format, once it is known. A file's pieces share them.
    marks: dict[int, str] = field(default_factory=dict)
    date_formats: dict[int, str] = field(default_factory=dict)
    untrimmed: pd.DataFrame | None = None  # The cells with any spaces around them.

    def as_written(self, rows: pd.Index) -> pd.DataFrame:
        """The rows of these numbers, to copy to an output."""
        cells = self.cells if self.untrimmed is None else self.untrimmed
        return cells.reindex(rows).reset_index(drop=True)


def read_sheet(path: Path, form: Format) -> Sheet:
    """Read a whole table in any of the supported formats, chosen by the file's ending."""
    sheets = [replace(sheet, untrimmed=None) for sheet in read_pieces(path, form, whole=True)]
    return replace(sheets[-1], cells=pd.concat(sheet.cells for sheet in sheets))


def read_pieces(path: Path, form: Format, whole: bool = False) -> Iterator[Sheet]:
    """Read a table some rows at a time. Only one that is wanted `whole` has a limit on its rows."""
    readers = {".npy": _arrays, ".npz": _arrays, ".parquet": _parquet, ".xlsx": _workbook}
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"No file {path}.")
    try:
        pieces = readers.get(path.suffix.lower(), _delimited)(path, form, whole)
        if (first := next(pieces, None)) is None or first.cells.empty:
            raise UserError(f"{path} has no rows of data.")
        yield from itertools.chain([first], pieces)
    except UserError:
        raise
    except UnicodeError as error:
        cure = "Name its encoding, as in --data.encoding cp1252 or --data.encoding utf-16."
        if path.suffix.lower() not in ("", ".csv", ".tsv", ".txt", ".dat", ".data", ".gz"):
            cure = f"Nor is {path.suffix} a format that is read: save it as CSV, xlsx or Parquet."
        codec = form.encoding.removesuffix("-sig")
        raise UserError(f"{path} is not {codec} text. {cure}") from error
    except _DAMAGED as error:
        raise UserError(f"Cannot read {path} as a table: {error}") from error


def with_row_numbers(
    sheets: Iterable[Sheet], to_the_end: bool = False
) -> Iterator[tuple[Sheet, pd.Index]]:
    """Each piece with the numbers of its rows, those of empty cells included.

    Empty rows at the file's end are padding, unless it is read `to_the_end`.
    """
    waiting = list[int]()
    for sheet in sheets:
        filled, waiting = sheet.cells.index, [*waiting, *sheet.empty]
        end = np.inf if to_the_end else max(filled[-1:], default=0)
        numbers = filled.union(pd.Index([n for n in waiting if n < end], dtype=int))
        waiting = [n for n in waiting if n > end]
        if len(numbers):
            yield sheet, numbers


def frame_sheet(
    frame: pd.DataFrame,
    source: str = "The dataframe",
    na_values: Sequence[str | float] = (),
    earlier: int = 0,
) -> Sheet:
    """A dataframe, numbered on from earlier rows. Floats stay as they are; all else is text."""
    cells = frame.set_axis(range(earlier + 1, earlier + 1 + len(frame)))
    cells = cells.set_axis(range(frame.shape[1]), axis=1)
    untrimmed = cells.copy(deep=False)
    for position, column in cells.select_dtypes(exclude=[np.float32, np.float64]).items():
        text = column.map(str, na_action="ignore") if column.dtype == object else column
        untrimmed[position] = text = text.astype(TEXT).fillna("")
        cells[position] = text.str.strip()
    names = [str(name).strip() for name in frame.columns]
    form = Format(decimal=".", na_values=na_values)
    return Sheet(source, cells, names, True, form, untrimmed=untrimmed)


def _piece_rows(path: Path, rows: int, columns: int) -> int:
    """How many rows to read at once. A table past the limits is refused."""
    if rows > MAX_ROWS:
        raise UserError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Use a sample of it.")
    if columns > MAX_COLUMNS:
        raise UserError(f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
    return 16 * PIECE_ROWS // min(max(columns, 16), 256)


def _delimited(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=form.encoding) as file:
        top = list(itertools.islice(file, _TOP_ROWS))
        if re.search("\0[^\0]\0[^\0]\0|[\1-\6]", "".join(top[:2])):  # UTF-16, or no text at all.
            raise UnicodeError
        counts = (block.count("\n") for block in iter(lambda: file.read(2**22), ""))
        for lines in itertools.accumulate(counts, initial=len(top) - 1) if whole else ():
            _piece_rows(path, lines, 0)
        file.seek(0)
        separator = form.separator or layout.find_separator(top, str(path))
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
        if len(separator) > 1:
            raise UserError("--data.separator takes one character, or the word tab or space.")
        yield from _table(path, _lines(path, file, separator), form, separator)


def _lines(path: Path, file: Iterator[str], separator: str) -> Iterator[Record]:
    """A text file's records. A quoted cell may hold line breaks, but no lines that are rows."""
    file, again = itertools.tee(line.replace("\0", "") for line in file)
    parser, number = layout.parser(file, separator), 1
    try:
        for cells in parser:
            if parser.line_num > number:
                lines = [line.split(separator) for line in separator.join(cells).splitlines()]
                alike = [line for line in lines if len(line) == len(lines[0]) >= len(cells)]
                rows = sum(any(is_number(cell.strip()) for cell in line) for line in alike)
                if rows > max(1, len(lines) / 3) or (len(alike) > 3 and len(lines[0]) > 1):
                    raise csv.Error
            own = list(itertools.islice(again, parser.line_num + 1 - number))
            if separator != " " and f"{separator} " in separator + "".join(own):
                # The parser skips leading spaces, so as to see a quote after them.
                spaced = next(csv.reader(own, delimiter=separator))
                cells = spaced if _trimmed(spaced) == _trimmed(cells) else cells
            fence = len(cells) == 1 and cells[0].lstrip().startswith("```")  # From Markdown.
            yield number, [] if fence else cells
            number = parser.line_num + 1
    except csv.Error:  # The parser's own complaint is of a cell above 128 kB.
        raise UserError(f"{path}, row {number} opens a quote that it does not close.") from None


def _trimmed(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))


def _workbook(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    pointed: set[int] = set()

    def text(row: Sequence[object]) -> list[str]:
        end = max((i for i, value in enumerate(row, 1) if value is not None), default=0)
        pointed.update(i for i, value in enumerate(row[:end]) if isinstance(value, float))
        return ["" if v is None else str(v).removesuffix(" 00:00:00") for v in row[:end]]

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # They count cells that have only a format.
        sheet = next((sheet for sheet in sheets if not _is_cover(sheet.values)), sheets[0])
        if sheets[1:]:
            log.info(f"{path}: reading only the sheet {sheet.title!r}.")
        records = enumerate((text(row) if row else [] for row in sheet.values), 1)
        yield from _table(path, records, form, "", pointed)


def _is_cover(rows: Iterator[Sequence[object]]) -> bool:
    """Whether a sheet holds at most a few lines of text."""
    lines = [[v for v in row if v is not None] for row in itertools.islice(rows, _TOP_ROWS)]
    notes = all(len(line) == 1 and isinstance(line[0], str) for line in filter(None, lines))
    return notes and sum(map(len, lines)) < 10


def _table(
    path: Path, records: Iterator[Record], form: Format, separator: str, pointed: Iterable[int] = ()
) -> Iterator[Sheet]:
    """The table among a file's records.

    A workbook has no separator, and no row of it is short. Its `pointed` columns hold floats, which
    have become text with a decimal point.
    """
    records, ahead = itertools.tee(records)
    filled = ((number, own) for number, cells in ahead if any(own := _trimmed(cells)))
    if not (top := list(itertools.islice(filled, _TOP_ROWS))):
        raise UserError(f"{path} is empty.")
    del ahead, filled  # Or they would hold on to every row.
    size = _piece_rows(path, 0, fields := mode(len(cells) for _, cells in top[len(top) // 2 :]))
    start, header, span = layout.find_table(top, form.header, str(path))
    records, sheet = (record for record in records if record[0] >= start), None
    end: list[pd.DataFrame] = []  # The last two pieces.
    while piece := dict(itertools.islice(records, size)):
        rows = {number: own for number, cells in piece.items() if any(own := _trimmed(cells))}
        for number, cells in rows.items():
            more = any(cells[span.stop :]) or any(cells[: span.start])
            fewer = separator and len(cells) < max(fields, span.stop)
            if more or (fewer and not any(cells[span.stop - 1 :])):
                raise UserError(
                    f"{path}, row {number} has {'more' if more else 'fewer'} fields than the "
                    f"{'header' if header else 'other rows'}: it ends with {cells[-1][:40]!r}, in "
                    f"column {len(cells)}. Mend it, or check --data.separator."
                )
        grid, written = _grid(rows, span), {number: piece[number] for number in rows}
        untrimmed = None if written == rows else _grid(written, span)
        names = header or list(map(str, grid.columns))
        sheet = sheet or _without_index(
            Sheet(str(path), grid, names, bool(header), form, separator=separator)
        )
        for position in pointed:
            sheet.marks.setdefault(position - span.start, ".")
        decimal = sheet.decimal or layout.find_decimal(grid)
        spaced = bool(separator) and len(span) > 1  # Only there is a blank line no row.
        empty = [
            n for n, cells in piece.items() if n not in rows and (len(cells) > 1 or not spaced)
        ]
        yield (
            sheet := replace(sheet, cells=grid, decimal=decimal, empty=empty, untrimmed=untrimmed)
        )
        end = [*end[-1:], grid] if len(grid) else end
    if sheet and end:
        layout.refuse_summary(pd.concat(end), form.decimal or sheet.decimal or ".", str(path))


def _grid(rows: dict[int, list[str]], span: range) -> pd.DataFrame:
    grid = pd.DataFrame([row[span.start : span.stop] for row in rows.values()], list(rows))
    return grid.reindex(columns=range(len(span))).astype(TEXT).fillna("")


def _without_index(sheet: Sheet) -> Sheet:
    """Set aside the leading columns that are a dataframe's saved index."""

    def is_index(position: int) -> bool:
        name, cells = sheet.names[position].lower(), sheet.cells[position]
        if name in ("index", "level_0"):
            return bool(cells.is_unique and cells.astype(TEXT).str.isdigit().all())
        return not name or name.startswith("unnamed: ")

    if reserved := tuple(itertools.takewhile(is_index, range(len(sheet.names) - 1))):
        log.info(f"{sheet.source}: leaving out the saved index at its left.")
    return replace(sheet, names=[n or str(i) for i, n in enumerate(sheet.names)], reserved=reserved)


def _parquet(path: Path, form: Format, whole: bool) -> Iterator[Sheet]:
    with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        rows = _piece_rows(path, whole * file.metadata.num_rows, file.metadata.num_columns)
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        first, earlier = None, 0
        for piece in file.iter_batches(rows):
            frame = piece.to_pandas(integer_object_nulls=True)
            for saved in (index for index in indexes if isinstance(index, dict)):
                counted = pd.RangeIndex(*map(saved.get, ("start", "stop", "step")))  # No column.
                frame.index = counted[earlier:][: len(frame)].rename(saved["name"])
            named = [name for name in frame.index.names if name is not None]
            sheet = frame_sheet(frame.reset_index(named), str(path), form.na_values, earlier)
            sheet = replace(sheet, reserved=tuple(range(len(named))))
            first = first or (sheet if named else _without_index(sheet))
            earlier += len(frame)
            yield replace(first, cells=sheet.cells, untrimmed=sheet.untrimmed)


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
    rows = _piece_rows(path, whole * len(arrays[0]), arrays[0][:1].size)
    for start in range(0, len(arrays[0]), rows):
        if mapped:  # A new map lets go of the pages that have been read.
            arrays = [np.lib.format.open_memmap(path, mode="r")]
        x, *y = (pd.DataFrame(np.array(array[start : start + rows])) for array in arrays)
        y = [part.add_prefix("y") if part.shape[1] > 1 else part[0].rename("y") for part in y]
        sheet = frame_sheet(pd.concat([x, *y], axis=1), str(path), form.na_values, start)
        reserved = tuple(range(x.shape[1], len(sheet.names)))
        yield replace(sheet, has_header=bool(arrays[0].dtype.names), reserved=reserved)
