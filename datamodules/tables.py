"""Datamodules for a user's own table."""

import dataclasses
import functools
import logging
from abc import abstractmethod
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from lit_pso.data import Batch, Column, InMemoryDataModule, Schema
from lit_pso.data.datamodule import Split
from lit_pso.data.dequantising import dequantise, resolutions
from lit_pso.data.splitting import row_hashes, split_rows
from lit_pso.data.tables.columns import choose_inputs, find_column
from lit_pso.data.tables.encoding import encode_like, find_categories, holds_text, read_input
from lit_pso.data.tables.reading import Format, Sheet, read_sheet
from lit_pso.errors import UserError
from lit_pso.seeding import generator

MIN_ROWS = 10

log = logging.getLogger("lit_pso.tables")


class _Table(InMemoryDataModule):
    """A table in a file, split by a seed, with identical rows kept on one side.

    Args:
        path: A CSV, TSV or space-separated file (also gzipped), or Parquet, xlsx, npy or npz.
        columns: The columns to use, by name or position. All of them by default.
        exclude: Columns to leave out.
        val_path: A file of validation rows, in place of a share of `path`.
        test_path: A file of test rows, in place of a share of `path`.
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
    """

    frozen = InMemoryDataModule.frozen | {
        "columns",
        "exclude",
        "target",
        "val_fraction",
        "test_fraction",
        "dequantise",
    }

    def __init__(
        self,
        path: Path | None = None,
        columns: list[int | str] | None = None,
        exclude: list[int | str] | None = None,
        val_path: Path | None = None,
        test_path: Path | None = None,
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
    ) -> None:
        super().__init__(batch_size, eval_batch_size, seed)
        if path is None:
            raise UserError("Name the table to learn from with --data.path FILE.")
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
            raise UserError(
                "--data.val_fraction and --data.test_fraction must be 0 or more, and sum below 1."
            )
        given = {"path": path, "val_path": val_path, "test_path": test_path}
        files = {name: self.locate(name, file) for name, file in given.items() if file is not None}
        self.path = files["path"]
        self.columns, self.exclude = columns, exclude or []
        self._own_files = {name: files.get(f"{name}_path") for name in ("train", "val", "test")}
        self._fractions = 0 if val_path else val_fraction, 0 if test_path else test_fraction
        self._drop = missing == "drop"
        self._format = Format(separator, decimal, header, encoding)
        self._shares: dict[str, Batch] = {}

    @abstractmethod
    def _input_column(self, sheet: Sheet, position: int) -> Column:
        """Describe a column of `x`."""

    def _target_columns(self, sheet: Sheet) -> dict[int, Column]:
        return {}

    def make_schema(self) -> Schema:
        sheet = read_sheet(self.path, self._format)
        targets = self._target_columns(sheet)
        positions = choose_inputs(sheet, self.columns, self.exclude, list(targets))
        inputs = [self._input_column(sheet, position) for position in positions]
        schema = Schema(inputs, list(targets.values()), sheet.names)
        self._shares = self._divide(sheet, schema)
        return schema

    def make_split(self, name: Split) -> Batch:
        schema = self.schema
        if file := self._own_files[name]:
            rows = encode_like(read_sheet(file, self._format), schema, self._drop)
        else:
            self._shares = self._shares or self._divide(read_sheet(self.path, self._format), schema)
            rows = self._shares[name]
        if not len(rows):
            raise UserError(
                f"There are no {name} rows in {file or self.path}. Give more different rows, or "
                f"fit with a larger --data.{name}_fraction, or pass --data.{name}_path."
            )
        return rows

    def read_input(self, path: Path, keep: list[str | int]) -> tuple[Batch, pd.DataFrame]:
        return read_input(path, self._format, self.schema, keep, self._drop)

    def _divide(self, sheet: Sheet, schema: Schema) -> dict[str, Batch]:
        rows = encode_like(sheet, schema, self._drop)
        if len(rows) < MIN_ROWS:
            raise UserError(
                f"{self.path} has too few rows: {len(rows)} usable, and a fit needs {MIN_ROWS}."
            )
        hashes = row_hashes(rows)
        self.require_same_rows(hashes)
        shares = split_rows(hashes, *self._fractions, self.seed)
        return {name: rows[indices] for name, indices in shares.items()}


class Table(_Table):
    """A table of numbers whose joint distribution is to be learnt.

    Args:
        dequantise: Add noise to rounded, constant and collinear columns, whose density would be
            infinite. Held-out rows get theirs once; training rows get it afresh in each batch.
    """

    def __init__(self, path: Path | None = None, *, dequantise: bool = True, **kwargs: Any) -> None:
        super().__init__(path, **kwargs)
        self.dequantise = dequantise

    def make_schema(self) -> Schema:
        schema = super().make_schema()
        train = self._shares["train"].x
        if (distinct := len(train[:100_000].unique(dim=0))) < 2 * schema.features:
            raise UserError(
                f"{self.path} has too few rows: {distinct} different ones to train on, and a "
                f"density in {schema.features} columns needs {2 * schema.features}. Give more, or "
                "choose fewer columns with --data.columns."
            )
        if not self.dequantise:
            return schema
        found = list(zip(schema.inputs, resolutions(train), strict=True))
        if notes := [f"{c.name!r} by {width:.3g} ({why})" for c, (width, why) in found if width]:
            more = f" and {len(notes) - 20} more" if notes[20:] else ""
            log.info(
                f"Adding uniform noise to keep the density finite: {', '.join(notes[:20])}{more}."
            )
        inputs = [Column(column.name, resolution=width) for column, (width, _) in found]
        return dataclasses.replace(schema, inputs=inputs)

    def make_split(self, name: Split) -> Batch:
        rows = super().make_split(name)
        return Batch(dequantise(rows.x, self._widths, generator(self.seed, "dequantise", name)))

    def training_batch(self, rows: torch.Tensor, noise: torch.Generator) -> Batch:
        return Batch(dequantise(self._shares["train"].x[rows], self._widths, noise))

    @functools.cached_property
    def _widths(self) -> torch.Tensor:
        return torch.tensor([c.resolution for c in self.schema.inputs], dtype=torch.float64)

    def _input_column(self, sheet: Sheet, position: int) -> Column:
        if holds_text(sheet, position):
            raise _text_error(sheet, position, _exclusion(sheet, position, self.exclude))
        return Column(sheet.names[position])


class _TableWithTarget(_Table):
    """A table with columns to predict. Text inputs are one-hot encoded."""

    def _input_column(self, sheet: Sheet, position: int) -> Column:
        name = sheet.names[position]
        if not holds_text(sheet, position):
            return Column(name)
        categories = find_categories(sheet, position, _exclusion(sheet, position, self.exclude))
        log.info(f"One-hot encoding the {len(categories)} values of the text column {name!r}.")
        return Column(name, categories)


class RegressionTable(_TableWithTarget):
    """A table with numbers to predict: `y` is (N, targets).

    Args:
        target: The column or columns to predict. By default an npz file's `y`.
    """

    def __init__(
        self,
        path: Path | None = None,
        target: int | str | list[int | str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.target = target

    def _target_columns(self, sheet: Sheet) -> dict[int, Column]:
        positions = _find_targets(sheet, self.target)
        for position in positions:
            if holds_text(sheet, position):
                raise _text_error(sheet, position, "To predict it, use a classification config.")
        return {position: Column(sheet.names[position]) for position in positions}


class ClassificationTable(_TableWithTarget):
    """A table with a label to predict: `y` is (N,) indices into the target's categories.

    Args:
        target: The column of labels, text or numbers. By default an npz file's `y`.
    """

    def __init__(
        self, path: Path | None = None, target: int | str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(path, **kwargs)
        self.target = target

    def _target_columns(self, sheet: Sheet) -> dict[int, Column]:
        position = _find_targets(sheet, self.target)[0]
        name = sheet.names[position]
        classes = find_categories(sheet, position, "Check --data.target, or use regression.")
        if len(classes) < 2:
            raise UserError(f"{sheet.source}: the target {name!r} needs two classes or more.")
        return {position: Column(name, classes)}


def _find_targets(sheet: Sheet, target: int | str | list[int | str] | None) -> list[int]:
    if target is None and sheet.reserved and not sheet.has_header:
        return list(sheet.reserved)
    if target is None or target == []:
        raise UserError("Name the column to predict with --data.target NAME; -1 is the last.")
    names = target if isinstance(target, list) else [target]
    return [find_column(sheet, name, "--data.target") for name in names]


def _exclusion(sheet: Sheet, position: int, excluded: list[int | str]) -> str:
    names = ",".join(map(str, [*excluded, sheet.names[position]]))
    return f"Leave it out with --data.exclude '[{names}]'."


def _text_error(sheet: Sheet, position: int, remedy: str) -> UserError:
    cells = sheet.cells.iloc[:, position]
    row = cells.index[(cells != "").argmax()]
    return UserError(
        f"{sheet.source}: column {sheet.names[position]!r} holds text, such as {cells[row][:40]!r} "
        f"in row {row}, where numbers are needed. {remedy}"
    )
