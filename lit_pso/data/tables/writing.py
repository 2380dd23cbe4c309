"""Writing results as CSV."""

from pathlib import Path

import pandas as pd

from lit_pso.data.tables.layout import is_number
from lit_pso.files import replacing


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a table with its header, whole or not at all."""
    with replacing(path) as scratch:
        extend_csv(frame, scratch, first=True)


def extend_csv(frame: pd.DataFrame, path: Path, first: bool) -> None:
    """Write a table's first rows or its next ones, with no text that is a formula."""
    safe = frame.apply(lambda column: column if column.dtype.kind in "fiub" else _disarmed(column))
    header = first and list(_disarmed(pd.Series(frame.columns)))
    safe.to_csv(path, mode="w" if first else "a", header=header, index=False)


def _disarmed(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run."""
    text = cells.astype("string[pyarrow]").fillna("")
    return text.mask(text.str.match(r"[=+\-@\t\r].") & ~is_number(text), "'" + text)
