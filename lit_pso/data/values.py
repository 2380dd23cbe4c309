"""One column's cells as numbers, days or category indices, and why a cell is none of those."""

import itertools
import re

import numpy as np
import pandas as pd

from lit_pso.core.errors import UserError
from lit_pso.data.schema import Column
from lit_pso.io.tables import dates, numbers
from lit_pso.io.tables.labels import category_indices
from lit_pso.io.tables.layout import MISSING
from lit_pso.io.tables.reading import TEXT, Sheet

_SAMPLE = 2000
_MARK_SAMPLE = 200
_TICKS = {"seconds": 1e9, "milliseconds": 1e12}  # Unix times from 2001 to 2033 are 1 to 2 of these.
_MULTIPLES = {"k", "m", "b", "mn", "bn", "thousand", "million", "billion"}


def cells_of(sheet: Sheet, position: int) -> pd.Series:
    """A column, with its cells emptied where they hold one of `na_values`."""
    cells, values = sheet.cells[position], [str(value) for value in sheet.form.na_values]
    if not values:
        return cells
    codes = [float(value) for value in values if numbers.is_number(value) and "," not in value]
    if cells.dtype.kind == "f":
        return cells.mask(cells.isin(np.array(codes, cells.dtype)))
    digits, _ = numbers.digits_and_units(cells)
    floats = numbers.to_floats(digits, sheet.form.decimal or sheet.decimal or ".")
    return cells.mask(cells.isin(values) | np.isin(floats, codes), "")


def are_empty(cells: pd.Series) -> np.ndarray:
    """The mask of the cells that are empty, or say so."""
    return cells.astype(TEXT).fillna("").str.lower().isin(MISSING).to_numpy(bool)


def holds_text(sheet: Sheet, position: int) -> bool:
    """Whether a column is text, rather than numbers with some bad cells among them."""
    if (cells := cells_of(sheet, position)).dtype.kind == "f":
        return False
    sample = _thinned(cells, _SAMPLE)
    return not numbers.are_numbers([cell for cell in sample if cell.lower() not in MISSING])


def unit_of(sheet: Sheet, position: int) -> str:
    """The currency or unit in a column of numbers, if it has one."""
    cells = cells_of(sheet, position)
    return (
        "" if cells.dtype.kind == "f" else numbers.commonest_unit(*numbers.digits_and_units(cells))
    )


def values_of(sheet: Sheet, position: int, column: Column) -> np.ndarray:
    """A column as numbers, days or category indices, with NaN where a cell is none of those."""
    cells = cells_of(sheet, position)
    if column.categories:
        return category_indices(cells, column.categories)
    if column.date_format:
        return _days(sheet, position, cells, column)
    if cells.dtype.kind == "f":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        digits, units = numbers.digits_and_units(cells)
        values = numbers.to_floats(digits, _decimal_mark(sheet, position, digits, units))
        if column.unit or not units.empty:
            values = np.where(_in_another_unit(digits, units, values, column), np.nan, values)
    _refuse_other_ticks(sheet, position, values, column)
    return values


def problem_with(sheet: Sheet, row: int, position: int, column: Column) -> str:
    """Where a cell is, and why it cannot be used."""
    cell, left = str(sheet.cells.iat[row, position]), cells_of(sheet, position).iat[row]
    shown, mark = repr(cell[:40]), sheet.marks.get(position, ".")
    as_labels = f"(for categories, fit with --data.categorical '[{column.name}]')"
    if not cell:
        cause = "the cell is empty"
    elif left == "" or pd.isna(left) or (cell.lower() in MISSING and not column.categories):
        cause = f"the value is missing ({shown})"
    elif column.date_format:
        form = sheet.date_formats.get(position, column.date_format)
        cause = f"{shown} is not a date like the others, which are written {form}"
    elif column.categories:
        cause = f"{shown} is not one of the values in the training file"
    elif re.fullmatch(r"[+-]?inf(inity)?", cell.lower()):
        cause = f"{shown} is infinite"
    elif (found := numbers.parts(cell)) is None:
        few = sheet.cells[position].nunique() <= 20
        cause = f"{shown} is not a number" + f" {as_labels}" * few
    elif np.isnan(numbers.to_floats(pd.Series([found.digits], dtype=TEXT), mark)[0]):
        cause = f"{shown} is not a number like the others, whose decimal mark is {mark!r}"
    elif np.isnan(values_of(sheet, position, column)[row]):
        unit = column.unit if column.kind else column.unit or unit_of(sheet, position)
        others = f"are in {unit!r}" if unit else "have no unit"
        cause = f"{shown} may be on another scale than the column's numbers, which {others}"
        cause += "" if column.kind else f" {as_labels}"
    else:
        cause = f"{shown} is too large"
    return f"{_place(sheet, sheet.cells.index[row], position)}: {cause}"


def _place(sheet: Sheet, number: int, position: int) -> str:
    return f"{sheet.source}, row {number}, column {sheet.names[position]!r}"


def _thinned(cells: pd.Series, size: int) -> list[str]:
    return cells.iloc[:: len(cells) // size + 1].tolist()


def _decimal_mark(sheet: Sheet, position: int, digits: pd.Series, units: pd.Series) -> str:
    """The mark that a column shows, or else the one that was declared or that its file shows."""
    if position not in sheet.marks:
        marked = _thinned(digits[digits.str.contains("[.,]")], _MARK_SAMPLE)
        mark, open_ = numbers.evident_mark(marked)
        if not (mark or open_):
            return "."
        mark = mark or sheet.form.decimal or ("." if units.isin(["$", "£"]).any() else None)
        if not (mark := mark or _likely_mark(sheet, digits, open_, len(open_) == len(marked))):
            number = (digits == open_[0]).idxmax()
            sign, other = ".," if "." in open_[0] else ",."
            raise UserError(
                f"{_place(sheet, number, position)}: the {sign!r} in "
                f"{sheet.cells.at[number, position]!r} could mark decimals or thousands. Pass "
                f"--data.decimal {sign!r} for decimals, or {other!r} for thousands."
            )
        sheet.marks[position] = mark
    return sheet.marks[position]


def _likely_mark(sheet: Sheet, digits: pd.Series, open_: list[str], all_open: bool) -> str | None:
    """The decimal mark of a column of numbers such as 85.764, unless the evidence is divided.

    Whole numbers below a thousand beside them, such as 912, speak for thousands.
    """
    sign, commas = "." if "." in open_[0] else ",", sheet.separator == ","
    whole = digits[digits.str.fullmatch(r"-?[1-9]\d{0,2}")]
    many = whole.nunique() > 1 and len(open_) > 9
    grouped = all_open and (many or (not commas and whole.str.fullmatch(r"\d{3}").any()))
    if (usual := sheet.decimal) is None:
        points = sheet.separator != ";" if sign == "." else commas and not whole.empty
        usual = "." if points else None
    doubtful = grouped if usual == sign else commas and sign == "."
    return None if doubtful else usual


def _in_another_unit(
    digits: pd.Series, units: pd.Series, values: np.ndarray, column: Column
) -> np.ndarray:
    """The mask of the cells whose unit is not the column's, or may not be.

    A bare number is in the column's unit, except where 0.5 may stand for 50%, or 950 for 0.95k.
    """
    unit, own = column.unit or numbers.commonest_unit(digits, units), units.reindex(digits.index)
    bare = own.isna().to_numpy()
    other = ~bare & (own.fillna("") != unit).to_numpy(bool)
    multiple = unit.strip("$€£¥") in _MULTIPLES
    if column.kind and not column.unit:  # The fit saw bare numbers.
        rescaled = multiple or (unit == "%" and abs(column.fill) <= 1)
        return ~bare if rescaled else other
    shares = unit == "%" and not (np.abs(values[bare]) > 1).any()
    shares &= not units.empty or abs(column.fill) > 1
    unclear = shares or (multiple and not units.empty)
    return other | (bare & (values != 0) & unclear)


def _refuse_other_ticks(sheet: Sheet, position: int, values: np.ndarray, column: Column) -> None:
    """Refuse Unix times in milliseconds where the fit had seconds, and the reverse."""
    for (fitted, scale), (later, other) in itertools.permutations(_TICKS.items()):
        if (
            1 < column.fill / scale < 2
            and ((values > other) & (values < 2 * other)).all()
            and len(values)
        ):
            raise UserError(
                f"{_place(sheet, sheet.cells.index[0], position)}: {values[0]:.0f} seems to be a "
                f"time in {later}, and the training file's were in {fitted}. Convert the column."
            )


def _days(sheet: Sheet, position: int, cells: pd.Series, column: Column) -> np.ndarray:
    """Dates, in the spelling of the fit or in the file's own."""
    form, filled = sheet.date_formats.get(position, column.date_format or ""), ~are_empty(cells)
    days = dates.to_days(cells, form)
    if position not in sheet.date_formats and np.isnan(days[filled]).any():
        days = dates.to_days(cells, form := _own_format(sheet, position, cells, column))
    if filled.any():
        sheet.date_formats[position] = form
    if column.kind and filled.any() and np.isnan(days).all():
        return dates.counted_days(cells, near=column.fill)
    return days


def _own_format(sheet: Sheet, position: int, cells: pd.Series, column: Column) -> str:
    """How a later file writes its dates. Two-digit years are those nearest to the fit's dates."""
    stored, forms = column.date_format or "", dates.possible_formats(cells, share=0.5)
    if not forms or dates.pattern(stored) in forms:
        return stored
    form, *others = [form for form in forms if form[:5] == stored[:5]] or forms
    if others:
        number = cells.index[(~are_empty(cells)).argmax()]
        raise UserError(
            f"{_place(sheet, number, position)}: {cells[number]!r} could have the day or the "
            "month first, and no other cell says which. Write the dates as 2024-01-31, or as the "
            "training file does."
        )
    if "%y" not in form:
        return form
    near = column.fill if column.kind else float(np.nanmedian(dates.to_days(cells, form)))
    return dates.around(form, near)
