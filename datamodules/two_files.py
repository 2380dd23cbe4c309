"""Datamodules for a user's own two samples."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.table_files import TableFiles
from lit_pso.core.errors import UserError, require_positive
from lit_pso.data import Batch, Column, Schema, TwoSamples
from lit_pso.data.coding import coded
from lit_pso.data.columns import choose_inputs, find_column, has_column, locate
from lit_pso.data.datamodule import Split
from lit_pso.data.encoding import cells_like
from lit_pso.data.kinds import log_kinds, with_kinds
from lit_pso.data.subjects import subjects_of
from lit_pso.io.images import read_images
from lit_pso.io.tables.reading import Sheet, read_sheet


def _both(data: TwoSamples, numerator: Path | None, denominator: Path | None) -> list[Path]:
    if numerator is None or denominator is None:
        raise UserError("Name both samples, with --data.numerator and --data.denominator.")
    return [data.locate("numerator", numerator), data.locate("denominator", denominator)]


class TwoTables(TwoSamples, TableFiles):
    """Two tables with the same columns.

    Args:
        numerator: The up samples. For covariate shift, rows like those to be predicted.
        denominator: The down samples. For covariate shift, the rows to be weighted.
        numerator_val_path: The numerator's validation rows, in place of a share of its file.
        denominator_val_path: The denominator's.
        numerator_test_path: The numerator's test rows, in place of a share of its file.
        denominator_test_path: The denominator's.
        numerator_weight: The column of the numerator's row weights.
        denominator_weight: The denominator's.
    """

    frozen = TableFiles.frozen | {"numerator_weight", "denominator_weight"}

    def __init__(
        self,
        numerator: Path | None = None,
        denominator: Path | None = None,
        *,
        numerator_val_path: Path | None = None,
        denominator_val_path: Path | None = None,
        numerator_test_path: Path | None = None,
        denominator_test_path: Path | None = None,
        numerator_weight: int | str | None = None,
        denominator_weight: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.paths = _both(self, numerator, denominator)
        held_out = {
            "numerator_val_path": numerator_val_path,
            "denominator_val_path": denominator_val_path,
            "numerator_test_path": numerator_test_path,
            "denominator_test_path": denominator_test_path,
        }
        self._own_files = {flag: self.locate(flag, path) for flag, path in held_out.items() if path}
        self.fractions = (
            0 if numerator_val_path and denominator_val_path else self.fractions[0],
            0 if numerator_test_path and denominator_test_path else self.fractions[1],
        )
        self._weight_columns = {"numerator": numerator_weight, "denominator": denominator_weight}
        self._cells: list[Batch] = []
        self._numbers: list[Tensor | None] = [None, None]

    def make_schema(self) -> Schema:
        up, down = sheets = [read_sheet(path, self.format) for path in self.paths]
        for sheet, (side, name) in zip(sheets, self._weight_columns.items(), strict=True):
            if name is not None:
                find_column(sheet, name, f"--data.{side}_weight")
        used = [self._used(up, down), self._used(down, up)]
        found = [self._subjects(*side) for side in zip(sheets, used, strict=True)]
        group = found[0].group or found[1].group
        names = {s.names[i] for s, own in zip(sheets, found, strict=True) for i in own.identifiers}
        used = [
            [position for position in own if sheet.names[position] not in names]
            for sheet, own in zip(sheets, used, strict=True)
        ]
        if up.has_header and down.has_header:
            self._require_names(up, used[0], down)
            self._require_names(down, used[1], up)
        elif len(up.names) != len(down.names):
            raise UserError(
                f"The files' columns differ: {up.source} has {len(up.names)}, and {down.source} "
                f"has {len(down.names)}. Without a header in each, they must have as many."
            )
        named = Schema([Column(up.names[i]) for i in used[0]], file_columns=up.names)
        places = zip(used[0], locate(down, named, named.inputs), strict=True)
        inputs = [self._input_column((up, i), (down, j)) for i, j in places]
        schema = Schema(inputs, file_columns=up.names, group=group)
        self._cells = self._both_cells(sheets, schema)
        log_kinds(schema := with_kinds(schema, torch.cat([rows.x for rows in self._cells])))
        return schema

    def read(self) -> tuple[Tensor, Tensor]:
        schema, sheets = self.schema, (read_sheet(path, self.format) for path in self.paths)
        cells, self._cells = self._cells or self._both_cells(sheets, schema), []
        up, down = (coded(rows, schema) for rows in cells)
        self.sample_subjects = [
            None if rows.group is None else rows.group.numpy().astype(np.uint64) for rows in cells
        ]
        self._numbers, self.sample_weights = [up.row, down.row], [up.weight, down.weight]
        return up.x, down.x

    def forget_splits(self) -> None:
        super().forget_splits()
        self._cells = []

    def origin(self, side: int) -> tuple[str, Tensor | None]:
        return str(self.paths[side]), self._numbers[side]

    def read_held_out(self, name: Split, side: str) -> Batch | None:
        if (path := self._own_files.get(f"{side}_{name}_path")) is None:
            return None
        sheet, weight = read_sheet(path, self.format), self._weight_columns[side]
        return coded(self._cells_of(sheet, self.schema, weight), self.schema)

    def _both_cells(self, sheets: Iterable[Sheet], schema: Schema) -> list[Batch]:
        sides = zip(sheets, self._weight_columns.values(), strict=True)
        return [self._cells_of(sheet, schema, weight) for sheet, weight in sides]

    def _cells_of(self, sheet: Sheet, schema: Schema, weight: int | str | None) -> Batch:
        cells = cells_like(sheet, schema, self.missing, weight)
        if (subjects := subjects_of(sheet, schema.group, cells)) is not None:
            cells.group = torch.tensor(subjects.astype(np.int64))
        return cells

    def _used(self, sheet: Sheet, other: Sheet) -> list[int]:
        """A column that is left out, such as a label, need be in only one of the files."""
        unused = [*self.exclude, *(n for n in self._weight_columns.values() if n is not None)]
        here = [name for name in unused if has_column(sheet, name) or not has_column(other, name)]
        return choose_inputs(sheet, self.columns, here, [])

    def _require_names(self, sheet: Sheet, used: list[int], other: Sheet) -> None:
        if missing := [sheet.names[i] for i in used if not has_column(other, sheet.names[i])]:
            names = ", ".join(map(repr, missing[:20]))
            raise UserError(
                f"The files' columns differ: {sheet.source} has {names}, which {other.source} "
                f"lacks. {self._exclusion(*missing[:20])}"
            )


class TwoImageSets(TwoSamples):
    """Two sets of images. Those in folders are resized to one size.

    Args:
        numerator: The up samples: a folder of images, or an npz file with images `X`.
        denominator: The down samples.
        val_fraction: The share of each kept for validation.
        test_fraction: The share of each kept for testing.
        batch_size: Training images of each side in a batch on each device.
        eval_batch_size: Images in a batch on each device outside training.
        seed: Fixes the split.
    """

    frozen = TwoSamples.frozen | {"val_fraction", "test_fraction"}

    def __init__(
        self,
        numerator: Path | None = None,
        denominator: Path | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        batch_size: int = 32,
        eval_batch_size: int = 250,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, eval_batch_size, seed)
        require_positive(val_fraction=val_fraction)
        self.paths = _both(self, numerator, denominator)
        self.fractions = val_fraction, test_fraction

    def make_schema(self) -> Schema:
        return Schema([], image_shape=list(self.samples[0].shape[1:]))

    def read(self) -> tuple[Tensor, Tensor]:
        up = read_images(self.paths[0], self._schema.image_shape if self._schema else []).pixels
        return up, read_images(self.paths[1], up.shape[1:]).pixels
