"""What the datamodules for tables share: how files are read, and which columns are used."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from lit_pso.core.errors import UserError
from lit_pso.data import Column, InMemoryDataModule
from lit_pso.data.columns import find_column
from lit_pso.data.encoding import cells_of, holds_text, read_input
from lit_pso.data.inspection import Wild
from lit_pso.data.sampling import InputChunk
from lit_pso.io.tables.labels import find_categories
from lit_pso.io.tables.reading import Format, Sheet

log = logging.getLogger("lit_pso.tables")


class TableFiles(InMemoryDataModule):
    """The settings for reading and splitting tables. A subclass says which files there are.

    Args:
        columns: The columns to use, by name or position. All of them by default.
        exclude: Columns to leave out.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.
        missing: What to do with a row in which a used cell is empty or not a number.
        separator: The character between fields, or the word tab or space. Detected by default.
        decimal: The decimal mark. Detected by default.
        header: Whether the first row names the columns. Detected by default.
        encoding: The text's encoding.
        batch_size: Training rows in a batch on each device.
        eval_batch_size: Rows in a batch on each device outside training.
        seed: Fixes the split, and any noise added to it.
        na_values: More values that stand for an empty cell, such as -999.
        categorical: Input columns to take as categories, though they hold numbers.
        wild: Whether training and validation drop or keep rows with a rare wild cell.
    """

    frozen = InMemoryDataModule.frozen | {
        "columns",
        "exclude",
        "categorical",
        "wild",
        "val_fraction",
        "test_fraction",
    }

    def __init__(
        self,
        columns: list[int | str] | None = None,
        exclude: list[int | str] | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        missing: Literal["error", "drop"] = "error",
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
        encoding: str = "utf-8-sig",
        batch_size: int = 256,
        eval_batch_size: int = 4096,
        seed: int = 0,
        na_values: list[str | int | float] | None = None,
        categorical: list[int | str] | None = None,
        wild: Wild = "drop",
    ) -> None:
        super().__init__(batch_size, eval_batch_size, seed)
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
            raise UserError(
                "--data.val_fraction and --data.test_fraction must be 0 or more, and sum below 1."
            )
        self.columns, self.exclude = columns, exclude or []
        self.fractions = val_fraction, test_fraction
        self._drop = missing == "drop"
        self._format = Format(separator, decimal, header, encoding, na_values or ())
        self.categorical, self.wild = categorical or [], wild

    def read_input(self, path: Path, keep: list[str | int]) -> Iterator[InputChunk]:
        return read_input(path, self._format, self.schema, keep, self._drop)

    def _input_column(self, *places: tuple[Sheet, int]) -> Column:
        """A column of `x`, from its position in each file. Text is one-hot encoded."""
        name = places[0][0].names[places[0][1]]
        if not any(self._is_category(*place) for place in places):
            return Column(name)
        text_first = sorted(places, key=lambda place: not holds_text(*place))
        found = [self._categories(*place, self._exclusion(name)) for place in text_first]
        categories = list(dict.fromkeys(value for values in found for value in values))
        if lone := [value for value in categories if not all(value in values for values in found)]:
            log.warning(f"Column {name!r}: {lone[:6]} occur in only one of the files.")
        log.info(f"One-hot encoding the {len(categories)} values of the column {name!r}.")
        return Column(name, categories)

    def _is_category(self, sheet: Sheet, position: int) -> bool:
        forced = [find_column(sheet, name, "--data.categorical") for name in self.categorical]
        return position in forced or holds_text(sheet, position)

    @staticmethod
    def _categories(sheet: Sheet, position: int, remedy: str) -> list[str]:
        where = f"{sheet.source}: column {sheet.names[position]!r}"
        return find_categories(
            cells_of(sheet, position), holds_text(sheet, position), where, remedy
        )

    def _exclusion(self, *names: str) -> str:
        return (
            f"Leave it out with --data.exclude '[{','.join(map(str, [*self.exclude, *names]))}]'."
        )
