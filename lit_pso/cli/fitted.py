"""The commands that use a fitted model: validate, test, predict and sample."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, Literal

import pandas as pd
import torch
from lightning.pytorch.cli import LightningArgumentParser

from lit_pso.callbacks.predictions import write_predictions
from lit_pso.cli.command import Command
from lit_pso.cli.output import checked_output, report_written, say, say_metrics
from lit_pso.core.errors import UserError, require_positive
from lit_pso.data import Schema
from lit_pso.data.coding import decode
from lit_pso.data.datamodule import read_usual_input
from lit_pso.data.sampling import InputChunk
from lit_pso.io.files import replacing
from lit_pso.io.tables.writing import table_writer, writer_for


class Test(Command):
    """Score a checkpoint on its test rows, or on the file that --data.test_path names."""

    split: ClassVar[Literal["val", "test"]] = "test"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--output", type=Path | None, help="A JSON file or table for the metrics."
        )

    def execute(self) -> None:
        output = checked_output(self) if self.config.output else None
        as_json = not output or output.suffix.lower() in ("", ".json", ".txt", ".yaml", ".yml")
        if output and not as_json:
            writer_for(output)
        if self.own_data:
            self.own_data.split(self.split)
        trainer = self.make_trainer(logger=False)
        run = trainer.test if self.split == "test" else trainer.validate
        metrics = dict(run(self.model, datamodule=self.data, verbose=False)[0])
        # Figures for each column, such as test/column_gap/age, are printed by the model's report.
        say_metrics({name: value for name, value in metrics.items() if name.count("/") < 2})
        if report := getattr(self.model, "test_report", None):
            say(report)
        if not output or not trainer.is_global_zero:
            return
        if as_json:
            with replacing(output) as scratch:
                scratch.write_text(json.dumps(metrics, indent=2) + "\n", "utf-8")
        else:
            with table_writer(output) as write:
                write(pd.DataFrame([metrics]))


class Validate(Test):
    """Score a checkpoint on its validation rows, or on the file that --data.val_path names."""

    split = "val"


class Predict(Command):
    """Write a checkpoint's predictions for each row of a file."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=Path | None, help="The table to predict for.")
        parser.add_argument("--output", type=Path | None, help="The table to write.")
        parser.add_argument("--keep", type=list[int | str], default=[], help="Columns to copy.")

    def execute(self) -> None:
        source = self.config.input
        if not self.model.predicts:
            raise UserError(f"A {type(self.model).__name__} model does not predict. Use sample.")
        if source is None:
            raise UserError("Name the table to predict for with --input FILE.")
        output = checked_output(self, source)
        size = self.own_data.eval_batch_size if self.own_data else 4096
        trainer, pieces = self.make_trainer(logger=False), _input(self, self.model.schema)
        rows = write_predictions(trainer, self.model, pieces, output, size)
        report_written(f"{rows:,} rows", output)


class Sample(Command):
    """Write draws from a checkpoint. --seed_everything chooses other ones."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--count", type=int | None, help="The draws: 1000, or 1 for each row of --input."
        )
        parser.add_argument("--input", type=Path | None, help="A table of conditions to draw for.")
        parser.add_argument("--output", type=Path | None, help="The table to write.")
        parser.add_argument("--keep", type=list[int | str], default=[], help="Columns to copy.")

    def execute(self) -> None:
        draw, schema, source = (
            getattr(self.model, "sample", None),
            self.model.schema,
            self.config.input,
        )
        if draw is None:
            raise UserError(f"A {type(self.model).__name__} model does not sample. Use predict.")
        if schema.given and source is None:
            names = ", ".join(column.name for column in schema.conditions.inputs)
            raise UserError(f"Name a table of the given columns ({names}) with --input FILE.")
        if not schema.given and (source or self.config.keep):
            raise UserError("This model takes no conditions. Leave out --input and --keep.")
        require_positive(**{"--count": self.config.count})
        output = checked_output(self, source)
        trainer = self.make_trainer(logger=False)
        if trainer.world_size > 1:
            raise UserError("sample runs on one device. Leave out --trainer.devices.")
        self.model.to(trainer.strategy.root_device).eval()
        with torch.no_grad():
            if source:
                draws = pd.concat(self._draws_for(draw, p) for p in _input(self, schema.conditions))
            else:
                draws = decode(draw(self.config.count or 1000), schema)
        with table_writer(output) as write:
            write(draws)
        report_written(f"{len(draws):,} draws", output)

    def _draws_for(self, draw: Callable[..., torch.Tensor], piece: InputChunk) -> pd.DataFrame:
        """Each row's draws beside its conditions. A row that was dropped gets empty ones."""
        schema, count = self.model.schema, self.config.count or 1
        rows, copied = piece
        assert rows.row is not None
        draws = draw(count, rows.x).flatten(0, 1).cpu()
        table = decode(torch.cat([rows.x.repeat_interleave(count, 0), draws], 1), schema)
        table.index = (count * rows.row[:, None] + torch.arange(count)).flatten().numpy()
        copied = copied.drop(columns=table.columns, errors="ignore")
        return copied.loc[copied.index.repeat(count)].reset_index(drop=True).join(table)


def _input(command: Command, schema: Schema) -> Iterator[InputChunk]:
    """A schema's columns of --input, read with the data's settings if the checkpoint has any."""
    source, keep = command.config.input, command.config.keep
    if (data := command.own_data) is None:
        return read_usual_input(source, schema, keep)
    data.schema = schema
    return data.read_input(source, keep)
