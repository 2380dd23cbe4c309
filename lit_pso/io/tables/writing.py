"""Writing results, piece by piece, in the format that a file's name says."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from pyarrow import parquet

from lit_pso.core.errors import UserError
from lit_pso.io.files import replacing
from lit_pso.io.tables.reading import TEXT

Write = Callable[[pd.DataFrame], None]

_SHEET_ROWS = 2**20 - 1
# A formula. After a sign or an @, only one that calls a function, a program or another file counts.
_FORMULA = r"(?s)^\s*(?:=.|[+\-@].*(?:[^\s\d+(-]\d*\s*\(|\||[!#][\w$]))"
_JSON = ".json", ".jsonl", ".ndjson"
# Endings that promise something else. Any other unknown one gets CSV.
_FOREIGN = (
    ".xls .xlsm .ods .zip .bz2 .xz .zst .tar .feather .arrow .h5 .hdf5 .pkl .pickle .pt .pth "
)
_FOREIGN += ".ckpt .mat .rds .sav .dta .db .sqlite .xml .html .yaml .yml .png .jpg .pdf .gz"


@contextmanager
def table_writer(path: Path) -> Iterator[Write]:
    """Give a function that takes a table's pieces. The file is written whole or not at all."""
    make = writer_for(path)
    with replacing(path) as scratch, make(scratch) as write:
        yield write


def holds_only_text(path: Path) -> bool:
    """Whether the format that a name says has no type for numbers, as CSV has none."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    return ending not in (*_JSON, ".parquet", ".pq", ".xlsx", ".npy", ".npz")


def writer_for(path: Path) -> Callable[[Path], AbstractContextManager[Write]]:
    """What writes the format that a name says. A format that we cannot write is refused."""
    name = Path(path.name.lower())
    inner = Path(name.name.removesuffix(".gz")).suffix
    binary = {".parquet": _parquet, ".pq": _parquet, ".xlsx": _workbook}
    binary |= dict.fromkeys((".npy", ".npz"), partial(_array, ending=inner))
    if name.suffix in binary:
        return binary[name.suffix]
    if inner in binary or inner in _FOREIGN.split():
        raise UserError(
            f"--output {path}: that format is not written. End the name in .csv, .tsv, .json or "
            ".jsonl, with or without .gz, or in .parquet, .xlsx, .npy or .npz."
        )
    return partial(_text, ending=inner, zipped=name.suffix == ".gz")


def side_by_side(copied: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Copied columns and then results. A copied name that a result has gets `input_` before it."""
    names = list(results.columns)
    for name in reversed(copied.columns):
        while name in names:
            name = f"input_{name}"
        names.insert(0, name)
    return pd.concat([copied, results], axis=1).set_axis(names, axis=1)


@contextmanager
def _text(path: Path, ending: str, zipped: bool) -> Iterator[Write]:
    started = False

    def write(frame: pd.DataFrame) -> None:
        nonlocal started
        if ending in _JSON:
            rows = frame.to_json(orient="records", lines=ending != ".json", double_precision=15)
            file.write("[,"[started] + rows[1:-1] if ending == ".json" else rows)
        else:
            safe = frame.apply(lambda cells: cells if _numeric(cells) else _disarmed(cells))
            header = not started and list(_disarmed(pd.Series(frame.columns)))
            separator = "\t" if ending in (".tsv", ".tab") else ","
            safe.to_csv(file, sep=separator, header=header, index=False)
        file.flush()
        started = True

    with (gzip.open if zipped else open)(path, "wt", encoding="utf-8", newline="") as file:
        yield write
        file.write("]\n" if ending == ".json" else "")


@contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    writers: list[parquet.ParquetWriter] = []

    def write(frame: pd.DataFrame) -> None:
        typed = frame.apply(lambda cells: cells.astype(float if _numeric(cells) else TEXT))
        table = pa.Table.from_pandas(typed, preserve_index=False)
        if not writers:
            writers.append(stack.enter_context(parquet.ParquetWriter(path, table.schema)))
        writers[0].write_table(table)

    with ExitStack() as stack:
        yield write


@contextmanager
def _workbook(path: Path) -> Iterator[Write]:
    frames: list[pd.DataFrame] = []

    def write(frame: pd.DataFrame) -> None:
        frames.append(frame)
        if sum(map(len, frames)) > _SHEET_ROWS:
            raise UserError(f"A sheet holds {_SHEET_ROWS:,} rows. Write CSV or Parquet instead.")

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return None if pd.isna(value) else str(value) if np.isinf(value) else value  # type: ignore[call-overload]
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        text.data_type = "s"  # Never a formula.
        return text

    yield write
    book, table = openpyxl.Workbook(write_only=True), pd.concat(frames)
    sheet = book.create_sheet()
    for row in (table.columns, *table.itertuples(index=False)):
        sheet.append(list(map(cell, row)))
    book.save(path)


@contextmanager
def _array(path: Path, ending: str) -> Iterator[Write]:
    parts = []

    def write(frame: pd.DataFrame) -> None:
        if text := [name for name, cells in frame.items() if not _numeric(cells)]:
            raise UserError(f"An {ending} file holds numbers, and {text[0]!r} is text. Write CSV.")
        parts.append(frame.to_numpy(float))

    yield write
    with path.open("wb") as file:
        rows = np.concatenate(parts)
        np.save(file, rows) if ending == ".npy" else np.savez(file, X=rows)


def _numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "fiub"


def _disarmed(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run."""
    text = cells.astype(TEXT).fillna("")
    return text.mask(text.str.contains(_FORMULA), "'" + text)
