"""The commands that use a fitted model: validate, test and predict."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

import pandas as pd
from lightning.pytorch.cli import LightningArgumentParser

from lit_pso.callbacks.predictions import write_predictions
from lit_pso.cli.command import Command
from lit_pso.cli.output import (
    add_output_arguments,
    checked_output,
    report_written,
    say,
    say_metrics,
)
from lit_pso.core.errors import UserError
from lit_pso.data import Schema
from lit_pso.data.datamodule import read_usual_input
from lit_pso.data.sampling import InputChunk
from lit_pso.io.files import replacing
from lit_pso.io.tables.writing import table_writer, writer_for


class Test(Command):
    """Score a checkpoint on its test rows, or on the file that --data.test_path names."""

    split: ClassVar[Literal["val", "test"]] = "test"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        add_output_arguments(parser, "A JSON file or table for the metrics.")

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
        report_written("the metrics", output)


class Validate(Test):
    """Score a checkpoint on its validation rows, or on the file that --data.val_path names."""

    split = "val"


class Predict(Command):
    """Write a checkpoint's predictions for each row of a file."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=Path | None, help="The table to predict for.")
        add_output_arguments(parser, "The table to write.")
        parser.add_argument("--keep", type=list[int | str], default=[], help="Columns to copy.")

    def execute(self) -> None:
        source = self.config.input
        if not self.model.predicts:
            raise UserError(f"A {type(self.model).__name__} model does not predict. Use sample.")
        if source is None:
            raise UserError("Name the table to predict for with --input FILE.")
        output = checked_output(self, source)
        size = self.own_data.eval_batch_size if self.own_data else 4096
        trainer, pieces = self.make_trainer(logger=False), input_pieces(self, self.model.schema)
        rows = write_predictions(trainer, self.model, pieces, output, size)
        report_written(f"{rows:,} rows", output)


def input_pieces(command: Command, schema: Schema) -> Iterator[InputChunk]:
    """A schema's columns of --input, read with the data's settings if the checkpoint has any."""
    source, keep = command.config.input, command.config.keep
    if (data := command.own_data) is None:
        return read_usual_input(source, schema, keep)
    data.schema = schema
    return data.read_input(source, keep)
