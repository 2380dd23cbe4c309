"""Datamodules for a user's own table."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from datamodules.table_files import TableFiles
from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator
from lit_pso.data import Batch, Column, Schema
from lit_pso.data.coding import coded
from lit_pso.data.columns import choose_inputs, find_column, find_columns
from lit_pso.data.datamodule import Split
from lit_pso.data.dequantising import dequantise, with_resolutions
from lit_pso.data.describing import categories_of
from lit_pso.data.encoding import cells_like
from lit_pso.data.inspection import name_row_counters, rows_to_learn_from
from lit_pso.data.kinds import log_kinds, with_kinds
from lit_pso.data.series import split_series, with_time
from lit_pso.data.splitting import (
    as_groups,
    group_keys,
    record_keys,
    row_hashes,
    split_rows,
    without,
)
from lit_pso.data.structure import with_structure
from lit_pso.data.subjects import subjects_of
from lit_pso.data.values import holds_text, unit_of
from lit_pso.data.weighting import normalised, resampled
from lit_pso.io.tables.reading import Sheet, read_sheet

MIN_ROWS = 10
_MOST_COUNTED = 100  # Further conditions need no more rows, since an embedding can sum them up.


class _Table(TableFiles):
    """A table in a file, split by a seed, with each subject and copied record kept on one side.

    Args:
        path: A CSV, TSV or space-separated file (also gzipped), or Parquet, xlsx, npy or npz.
        val_path: A file of validation rows, in place of a share of `path`.
        test_path: A file of test rows, in place of a share of `path`.
        weight: The column of row weights. A file of held-out rows need not have it.
    """

    frozen = TableFiles.frozen | {"target", "given", "dequantise", "weight"}

    def __init__(
        self,
        path: Path | None = None,
        *,
        val_path: Path | None = None,
        test_path: Path | None = None,
        weight: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if path is None:
            raise UserError("Name the table to learn from with --data.path FILE.")
        self.path = self.locate("path", path)
        self._own_files = {
            name: self.locate(f"{name}_path", file)
            for name, file in (("val", val_path), ("test", test_path))
            if file is not None
        }
        self._latest_share = self.fractions[1]
        self.fractions = 0 if val_path else self.fractions[0], 0 if test_path else self.fractions[1]
        self.weight = weight
        self._shares: dict[str, Batch] = {}  # As cells, so that they outlast a change of coding.
        self._reading: object = None

    def _target_columns(self, sheet: Sheet) -> dict[int, Column]:
        return {}

    def _conditions(self, sheet: Sheet, weights: list[int]) -> list[int]:
        return []

    def _describe(self, sheet: Sheet) -> Schema:
        targets = self._target_columns(sheet)
        weights = [] if self.weight is None else [find_column(sheet, self.weight, "--data.weight")]
        given, spared = self._conditions(sheet, weights), [*targets, *weights]
        used = given + choose_inputs(sheet, self.columns, self.exclude, given + spared)
        group, identifiers = self._subjects(sheet, used, spared)
        inputs = [self._input_column((sheet, p)) for p in used if p not in identifiers]
        count = len(set(given) - set(identifiers))
        return Schema(inputs, list(targets.values()), sheet.names, given=count, group=group)

    def make_schema(self) -> Schema:
        sheet = read_sheet(self.path, self.format)
        cells = self._cells(sheet, schema := self._describe(sheet))
        log_kinds(schema := with_kinds(schema, cells.x))
        if self.fractions[1] and not schema.group:
            schema = with_time(schema, cells.x)
        self._divide(sheet, cells, schema)
        name_row_counters(coded(self._shares["train"], schema).x, schema, str(self.path))
        return schema

    def make_split(self, name: Split) -> Batch:
        schema = self.schema
        if file := self._own_files.get(name):
            sheet = read_sheet(file, self.format)
            rows = cells_like(sheet, schema, self.missing, self.weight)
            records = record_keys(features := _features(rows, schema), row_hashes(features))
            rows.group = as_groups(group_keys(records, subjects_of(sheet, schema.group, rows)))
            usable = rows_to_learn_from(features, schema, str(file), self.wild)
            rows = rows if name == "test" else rows[usable]
        else:
            if self._reading != schema.reading:
                sheet = read_sheet(self.path, self.format)
                self._divide(sheet, self._cells(sheet, schema), schema)
            rows = self._shares[name]
        if not len(rows := normalised(rows)):
            raise UserError(
                f"There are no {name} rows in {file or self.path}. Give more different rows, or "
                f"fit with a larger --data.{name}_fraction, or pass --data.{name}_path."
            )
        return coded(rows, schema)

    def latest_rows(self) -> Batch | None:
        if not self.schema.time or "test" in self._own_files:
            return None
        self.split("test")
        return coded(normalised(self._shares["latest"]), self.schema)

    def _cells(self, sheet: Sheet, schema: Schema) -> Batch:
        cells = cells_like(sheet, schema, self.missing, self.weight)
        if len(cells) < MIN_ROWS:
            raise UserError(
                f"{self.path} has too few rows: {len(cells)} usable, and a fit needs {MIN_ROWS}."
            )
        for column, empty in zip(schema.inputs, cells.x.isnan().all(0), strict=True):
            if empty:
                raise UserError(
                    f"{self.path}: column {column.name!r} is empty. {self._exclusion(column.name)}"
                )
        return cells

    def _divide(self, sheet: Sheet, cells: Batch, schema: Schema) -> None:
        hashes = row_hashes(rows := _features(cells, schema))
        subjects = subjects_of(sheet, schema.group, cells)
        if self._reading not in (None, schema.reading):  # The same rows have other hashes now.
            self._fingerprint = None
        self.require_same_rows(hashes if subjects is None else hashes ^ subjects)
        keys = hashes if schema.legacy_split else group_keys(record_keys(rows, hashes), subjects)
        cells = dataclasses.replace(cells, group=as_groups(keys))
        usable = rows_to_learn_from(rows, schema, str(self.path), self.wild)
        if schema.time:
            fractions = self.fractions[0], self._latest_share
            shares = split_series(schema, cells.x, keys, *fractions, self.seed)
        else:
            shares = split_rows(keys, *self.fractions, self.seed, bool(schema.group))
        self._shares = {name: cells[indices] for name, indices in without(shares, usable).items()}
        self._reading = schema.reading


def _features(cells: Batch, schema: Schema) -> Batch:
    return coded(cells, dataclasses.replace(schema, coding="features"))


class Table(_Table):
    """A table whose distribution is to be learnt, perhaps given some of its columns.

    Args:
        given: The columns that are conditions. They come first in `x`. A pattern such as `t*`
            names all that match, but for those in `columns` or `exclude`.
        dequantise: Add noise to rounded, constant and collinear columns, whose density would be
            infinite. Held-out rows get theirs once; training rows get it afresh in each batch.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        given: list[int | str] | None = None,
        dequantise: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.given, self.dequantise = given or [], dequantise
        self._noiseless: dict[Split, Batch] = {}

    def make_schema(self) -> Schema:
        schema = super().make_schema()
        train = self._shares["train"].x
        conditions = min(schema.conditions.features, _MOST_COUNTED)
        if len(train) < 2 * (width := len(schema.modelled) + conditions):
            raise UserError(
                f"{self.path} has too few rows: {len(train)} to train on, and a density in "
                f"{width} columns needs {2 * width}. Give more, or choose "
                "fewer columns with --data.columns."
            )
        schema = with_structure(schema, torch.cat([train, self._shares["val"].x]))
        return with_resolutions(schema, train) if self.dequantise else schema

    def make_split(self, name: Split) -> Batch:
        rows = self._noiseless[name] = super().make_split(name)
        return dequantise(rows, self.schema, generator(self.seed, "dequantise", name))

    def noiseless(self, name: Split) -> Batch:
        self.split(name)
        return resampled(self._noiseless[name])

    def training_batch(self, rows: torch.Tensor, noise: torch.Generator) -> Batch:
        return dequantise(self.resident(self._noiseless["train"])[rows], self.schema, noise)

    def _conditions(self, sheet: Sheet, weights: list[int]) -> list[int]:
        flags = {
            find_column(sheet, name, f"--data.{flag}"): (flag, role)
            for flag, role in (("columns", "modelled"), ("exclude", "left out"))
            for name in getattr(self, flag) or []
        }
        given = find_columns(sheet, self.given, "--data.given", {*flags, *weights})
        for position, (flag, role) in flags.items():
            if position in given:
                raise UserError(
                    f"Column {sheet.names[position]!r} cannot be both {role} and given. Take it "
                    f"out of --data.{flag} or out of --data.given."
                )
        return given


class RegressionTable(_Table):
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
                cells = sheet.cells[position]
                row = (cells != "").idxmax()
                raise UserError(
                    f"{sheet.source}: column {sheet.names[position]!r} holds text, such as "
                    f"{cells[row][:40]!r} in row {row}, where numbers are needed. To predict it, "
                    "use a classification config."
                )
        return {i: Column(sheet.names[i], unit=unit_of(sheet, i)) for i in positions}


class ClassificationTable(_Table):
    """A table with a label to predict: `y` is (N,) indices into the target's categories.

    Args:
        target: The column of labels, text or numbers. By default an npz file's `y`.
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
        position, *others = _find_targets(sheet, self.target)
        if others:
            raise UserError("Classification predicts one column. Name it with --data.target.")
        name = sheet.names[position]
        exact = self._declared.is_categorical(sheet, position)
        classes = categories_of(sheet, position, "Check --data.target, or use regression.", exact)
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
