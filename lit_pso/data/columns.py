"""Finding columns: by what the user calls them, and again in a file that came after the fit."""

import dataclasses
import difflib
import logging
import re
import unicodedata
from collections.abc import Container, Sequence

from lit_pso.core.errors import UserError
from lit_pso.data.schema import Column, Schema
from lit_pso.io.tables.reading import Sheet

log = logging.getLogger(__name__)


def _key(name: str) -> str:
    """Equal whatever the case and spacing, or an apostrophe that disarms a formula."""
    name = unicodedata.normalize("NFKC", name).removeprefix("'").casefold()
    return " ".join(re.sub("(?<=[^*])_(?=[^*])", " ", name).split())


def _matches(sheet: Sheet, name: str) -> list[int]:
    exact = [i for i, own in enumerate(sheet.names) if own == name]
    return exact or [i for i, own in enumerate(sheet.names) if _key(own) == _key(name)]


def find_column(sheet: Sheet, wanted: str | int, asker: str) -> int:
    """The position of a column given by name or, failing that, by position; -1 is the last."""
    matches = _matches(sheet, str(wanted))
    if isinstance(wanted, int) and not matches:  # YAML reads the name 01 as the number 1.
        matches = [i for i, own in enumerate(sheet.names) if re.fullmatch(f"0+{wanted}", own)]
    if len(matches) > 1:
        raise UserError(f"{sheet.source} has {len(matches)} columns named {wanted!r}. Rename one.")
    if matches:
        return matches[0]
    if isinstance(wanted, int) and -len(sheet.names) <= wanted < len(sheet.names):
        return wanted % len(sheet.names)
    if not sheet.has_header:
        hint = f"It has no header, so its columns go by position, 0 to {len(sheet.names) - 1}."
    elif close := difflib.get_close_matches(str(wanted), sheet.names, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = f"It has {', '.join(sheet.names[:20])}{', ...' if sheet.names[20:] else '.'}"
    raise UserError(f"{sheet.source} has no column {wanted!r}, which {asker} names. {hint}")


def find_columns(
    sheet: Sheet, wanted: Sequence[str | int], asker: str, but: Container[int] = ()
) -> list[int]:
    """The same for several. In a name that no column has, * stands for any text, as in `pixel*`.

    Such a pattern passes over the positions in `but`.
    """
    found = []
    for name in wanted:
        matches = []
        if "*" in str(name) and not has_column(sheet, name):
            pattern = re.compile(".*".join(map(re.escape, _key(str(name)).split("*"))))
            free = (i for i in range(len(sheet.names)) if i not in but and i not in sheet.reserved)
            matches = [i for i in free if pattern.fullmatch(_key(sheet.names[i]))]
        found += matches or [find_column(sheet, name, asker)]
    return list(dict.fromkeys(found))


def has_column(sheet: Sheet, wanted: str | int) -> bool:
    """Whether `find_column` would find it."""
    in_range = isinstance(wanted, int) and -len(sheet.names) <= wanted < len(sheet.names)
    return in_range or bool(_matches(sheet, str(wanted)))


def choose_inputs(
    sheet: Sheet,
    columns: Sequence[str | int] | None,
    exclude: Sequence[str | int],
    targets: Sequence[int],
) -> list[int]:
    """The positions of the columns asked for, or of all that are neither targets nor excluded."""
    excluded = {find_column(sheet, name, "--data.exclude") for name in exclude}
    if columns is None:
        chosen = [i for i in range(len(sheet.names)) if i not in sheet.reserved]
    else:
        chosen = [find_column(sheet, name, "--data.columns") for name in columns]
    chosen = [i for i in dict.fromkeys(chosen) if i not in excluded and i not in targets]
    if not chosen:
        raise UserError(f"The --data flags leave no column of {sheet.source} to learn from.")
    return chosen


def _are_positions(names: Sequence[str]) -> bool:
    return not names or ("0" in names[:2] and all(name.isdigit() or name == "y" for name in names))


def with_own_header(sheet: Sheet, schema: Schema) -> Sheet:
    """See the header of our own output, whose names are numbers if the training file had none."""
    names = [column.name for column in schema.inputs]
    if sheet.has_header or len(sheet.cells) < 2 or list(sheet.cells.iloc[0]) != names:
        return sheet
    if all(cell.isdigit() for cell in sheet.cells.iloc[1]):
        return sheet
    return dataclasses.replace(sheet, cells=sheet.cells.iloc[1:], names=names, has_header=True)


def locate(sheet: Sheet, schema: Schema, columns: Sequence[Column]) -> list[int]:
    """The positions of some of a schema's columns: by name, or by the file's width if unnamed."""
    names = [column.name for column in columns]
    both_named = not _are_positions(schema.file_columns) and not _are_positions(sheet.names)
    if sheet.has_header and (both_named or all(_matches(sheet, name) for name in names)):
        return [find_column(sheet, name, "the model") for name in names]
    inputs, targets = ([c.name for c in role] for role in (schema.inputs, schema.targets))
    plain = [i for i in range(len(sheet.names)) if i not in sheet.reserved]
    layouts = [schema.file_columns, inputs + targets, inputs]
    for order in layouts:
        for positions in (range(len(sheet.names)), plain):
            if len(order) == len(positions) and set(names) <= set(order):
                if sheet.has_header:
                    log.info(
                        f"{sheet.source}: the model's columns have no names; going by position."
                    )
                return [positions[order.index(name)] for name in names]
    widths = sorted({len(order) for order in layouts if set(names) <= set(order)})
    raise UserError(
        f"{sheet.source} has {len(sheet.names)} columns that cannot be matched by name, so it "
        f"needs {' or '.join(map(str, widths))}: the model's own, or all of the training file's."
    )
