"""The commands that write rows of a model's own columns: sample and impute."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch.cli import LightningArgumentParser
from torch import Tensor

from lit_pso.cli.command import Command
from lit_pso.cli.fitted import input_pieces
from lit_pso.cli.output import add_output_arguments, checked_output, report_written
from lit_pso.core.errors import UserError, require_positive
from lit_pso.data.coding import decode
from lit_pso.data.partial import Partial, read_partial
from lit_pso.data.sampling import InputChunk
from lit_pso.data.structure import Structure
from lit_pso.io.tables.reading import Format
from lit_pso.io.tables.writing import holds_only_text, table_writer


class Sample(Command):
    """Write draws from a checkpoint. --seed_everything chooses other ones."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--count", type=int | None, help="The draws: 1000, or 1 for each row of --input."
        )
        parser.add_argument("--input", type=Path | None, help="A table of cells to hold fixed.")
        add_output_arguments(parser, "The table to write.")
        parser.add_argument("--keep", type=list[int | str], default=[], help="Columns to copy.")
        parser.add_argument(
            "--gaps", type=bool, default=True, help="Leave cells empty as often as the data does."
        )

    def execute(self) -> None:
        model: Any = self.model
        schema, source, kind = model.schema, self.config.input, type(model).__name__
        if not hasattr(model, "sample"):
            raise UserError(f"A {kind} model does not sample. Use predict.")
        if schema.given and source is None:
            names = ", ".join(column.name for column in schema.conditions.inputs)
            raise UserError(f"Name a table of the given columns ({names}) with --input FILE.")
        if source and not (schema.given or hasattr(model, "impute")):
            raise UserError(f"A {kind} model takes no conditions. Fit configs/density.yaml.")
        if self.config.keep and not source:
            raise UserError("--keep copies columns of --input. Name that, or leave it out.")
        require_positive(**{"--count": self.config.count})
        output = checked_output(self, source)
        _place(self)
        with torch.no_grad():
            if schema.given:
                pieces = input_pieces(self, schema.conditions)
                draws = pd.concat(self._draws_for(model.sample, piece) for piece in pieces)
            elif source:
                draws = pd.concat(
                    self._completions(model.sample, piece) for piece in _partial(self)
                )
            else:
                rows = model.sample(self.config.count or 1000)
                gaps = self.config.gaps and hasattr(model, "with_gaps")
                draws = decode(model.with_gaps(rows) if gaps else rows, schema)
        with table_writer(output) as write:
            write(draws)
        report_written(f"{len(draws):,} draws", output)

    def _draws_for(self, draw: Callable[..., Tensor], piece: InputChunk) -> pd.DataFrame:
        """Each row's draws beside its conditions. A row that was dropped gets empty ones."""
        schema, count = self.model.schema, self.config.count or 1
        rows, copied = piece
        assert rows.row is not None
        draws = draw(count, rows.x).flatten(0, 1).cpu()
        cells = torch.cat([rows.x.repeat_interleave(count, 0), draws], 1)
        table = decode(_with_gaps(self, cells, torch.ones_like(cells, dtype=torch.bool)), schema)
        table.index = (count * rows.row[:, None] + torch.arange(count)).flatten().numpy()
        conditions = [column.name for column in schema.conditions.inputs]
        copied = copied.drop(columns=table.columns.difference(conditions), errors="ignore")
        table = table.drop(columns=copied.columns, errors="ignore")
        return copied.loc[copied.index.repeat(count)].reset_index(drop=True).join(table)

    def _completions(self, draw: Callable[..., Tensor], piece: Partial) -> pd.DataFrame:
        count, as_text = self.config.count or 1, holds_only_text(self.config.output)
        draws = draw(count, piece.x).flatten(0, 1)
        piece = piece.repeated(count)
        return piece.filled(_with_gaps(self, draws, piece.x.isnan()), self.model.schema, as_text)


class Impute(Command):
    """Fill a table's empty cells from a density, and say how sure each value is."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=Path | None, help="The table with empty cells.")
        add_output_arguments(parser, "The table to write.")
        parser.add_argument(
            "--gaps", type=bool, default=True, help="Leave cells that are empty because of others."
        )

    def execute(self) -> None:
        model: Any = self.model
        if not hasattr(model, "impute"):
            raise UserError(
                f"A {type(model).__name__} model does not impute. Fit configs/density.yaml."
            )
        if self.config.input is None:
            raise UserError("Name the table to fill with --input FILE.")
        output, count, left = checked_output(self, self.config.input), 0, 0
        _place(self)
        with table_writer(output) as write, torch.no_grad():
            for piece in _partial(self):
                cells, sureness = model.impute(piece.x)
                cells = _with_gaps(self, cells, piece.x.isnan())
                table = piece.filled(cells, model.schema, holds_only_text(output))
                count, left = count + int(piece.x.isnan().sum()), left + int(cells.isnan().sum())
                sureness = sureness.masked_fill(cells.isnan(), torch.nan)
                for column, values in zip(model.schema.inputs, sureness.T.cpu(), strict=True):
                    name = f"{column.name}_{'probability' if column.categories else 'std'}"
                    while name in table:
                        name = f"imputed_{name}"
                    table[name] = values.numpy()
                write(table)
        rest = f" and {left:,} left empty because of others (--gaps false fills those)" * bool(left)
        report_written(f"the table, with {count - left:,} cells filled{rest},", output)


def _with_gaps(command: Command, cells: Tensor, drawn: Tensor) -> Tensor:
    """Empty those drawn cells that a row like theirs never has."""
    return Structure(command.model.schema).with_gaps(cells, drawn) if command.config.gaps else cells


def _place(command: Command) -> None:
    trainer = command.make_trainer(logger=False)
    if trainer.world_size > 1:
        name = type(command).__name__.lower()
        raise UserError(f"{name} runs on one device. Leave out --trainer.devices.")
    command.model.to(trainer.strategy.root_device).eval()


def _partial(command: Command) -> Iterator[Partial]:
    form = getattr(command.own_data, "format", Format())
    return read_partial(command.config.input, form, command.model.schema)
