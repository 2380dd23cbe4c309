"""The five commands."""

import json
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from lit_pso.callbacks.checkpoints import RunCheckpoints
from lit_pso.callbacks.interrupt import GracefulInterrupt
from lit_pso.callbacks.predictions import write_predictions
from lit_pso.cli.command import Command
from lit_pso.data import Schema
from lit_pso.data.batches import Piece
from lit_pso.data.datamodule import read_usual_input
from lit_pso.data.tables.encoding import decode
from lit_pso.data.tables.writing import write_csv
from lit_pso.errors import UserError, require_positive
from lit_pso.files import replacing, write_error
from lit_pso.modules.trainer_checks import check_trainer
from lit_pso.training import new_run_folder

# Trainer settings that a resumed run does not inherit: its limits, and what could name any class.
_NOT_RESUMED = {"max_time", "max_steps", "max_epochs", "logger", "profiler", "plugins", "strategy"}

_say = rank_zero_only(print)


class Fit(Command):
    """Train a model, or resume a run from its last checkpoint."""

    needs_checkpoint = False

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.set_defaults({"trainer.default_root_dir": "runs"})

    def stored_config(self) -> dict[str, Any]:
        saved = self.checkpoint.get("callbacks", {}).get(RunCheckpoints.__qualname__, {})
        config: dict[str, Any] = saved.get("config", {})
        return config | super().stored_config()

    def execute(self) -> None:
        if self.model.progress.finished:
            if changed := self.changed("model") + self.changed("data"):
                raise UserError(f"This fit has finished, so {changed[0]} comes too late. Fit anew.")
            _say(f"The fit in {self.ckpt_path} has finished, so there is nothing to resume.")
            return
        minutes = self.config.checkpoint_minutes
        require_positive(**{"--checkpoint_minutes": minutes})
        self.data.split("train")
        self.data.split("val")
        check_trainer(self.make_trainer())
        folder = self._run_folder()
        trainer = self.make_trainer(folder, self._resumable_config(), minutes)
        if trainer.is_global_zero:
            with replacing(folder / "config.yaml") as scratch:
                config = {
                    k: v
                    for k, v in self.settings.items()
                    if k not in ("ckpt_path", "trust", "base")
                }
                scratch.write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
        watch = f"tensorboard --logdir {_quote(folder.parent)} --samples_per_plugin images=100"
        _say(f"Watch the run with: {watch}", flush=True)
        try:
            trainer.fit(self.model, self.data, ckpt_path=self.ckpt_path, weights_only=True)
        except OSError as error:  # From TensorBoard's writer.
            raise write_error(folder, error) from error
        except UserError:
            if trainer.global_step == 0 and trainer.is_global_zero and not self.ckpt_path:
                shutil.rmtree(folder, ignore_errors=True)  # It holds nothing but the mistake.
            raise
        self._summarise(trainer, watch)
        if number := _callbacks(trainer, GracefulInterrupt)[0].received:
            raise SystemExit(128 + number)

    def _run_folder(self) -> Path:
        """A run goes on in its own folder when resumed from its last checkpoint, and not moved."""
        root, name = self.settings["trainer"]["default_root_dir"], self.settings["name"]
        stored = self.stored_config() if self.checkpoint else {}
        if self.ckpt_path and self.ckpt_path.name == "last.ckpt" and "name" in stored:
            folder = self.ckpt_path.absolute().parents[1]
            unmoved = (root, name) == (stored["trainer"]["default_root_dir"], stored["name"])
            if unmoved and (folder / "config.yaml").exists():
                return folder
        return new_run_folder(root or "runs", name)

    def _resumable_config(self) -> dict[str, Any]:
        trainer = {k: v for k, v in self.settings["trainer"].items() if k not in _NOT_RESUMED}
        own = "name", "seed_everything", "checkpoint_minutes"
        return {"trainer": trainer} | {key: self.settings[key] for key in own}

    def _summarise(self, trainer: Trainer, watch: str) -> None:
        progress = self.model.progress
        saver = next(iter(_callbacks(trainer, RunCheckpoints)), None)
        _say(
            f"\n{'Finished' if progress.finished else 'Stopped'} after {trainer.global_step} steps."
        )
        _print_metrics(saver.best_metrics if saver else progress.metrics)
        if saver is None or not saver.best_path.exists():
            return
        best = f"--ckpt_path {_quote(saver.best_path)}"
        commands = [f"test {best}"]
        if self.model.predicts:
            commands.append(f"predict {best} --input new.csv --output predictions.csv")
        if hasattr(self.model, "sample"):
            how_many = "--input conditions.csv" if self.model.schema.given else "--count 1000"
            commands.append(f"sample {best} {how_many} --output draws.csv")
        if not progress.finished:
            commands.append(f"fit --ckpt_path {_quote(saver.last_path)}")
        _say(f"Checkpoint: {saver.best_path}\nNext:")
        _say("".join(f"  {self.program} {command}\n" for command in commands) + f"  {watch}")


class Test(Command):
    """Score a checkpoint on its test rows, or on the file that --data.test_path names."""

    split: ClassVar[Literal["val", "test"]] = "test"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--output", type=Path | None, help="A JSON file for the metrics.")

    def execute(self) -> None:
        output = _output(self) if self.config.output else None
        self.data.split(self.split)
        trainer = self.make_trainer(logger=False)
        run = trainer.test if self.split == "test" else trainer.validate
        metrics = dict(run(self.model, datamodule=self.data, verbose=False)[0])
        _print_metrics(metrics)
        if output and trainer.is_global_zero:
            with replacing(output) as scratch:
                scratch.write_text(json.dumps(metrics, indent=2) + "\n", "utf-8")


class Validate(Test):
    """Score a checkpoint on its validation rows, or on the file that --data.val_path names."""

    split = "val"


class Predict(Command):
    """Write a checkpoint's predictions for each row of a file, as CSV."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=Path | None, help="The table to predict for.")
        parser.add_argument("--output", type=Path | None, help="The CSV file to write.")
        parser.add_argument("--keep", type=list[int | str], default=[], help="Columns to copy.")

    def execute(self) -> None:
        source = self.config.input
        if not self.model.predicts:
            raise UserError(f"A {type(self.model).__name__} model does not predict. Use sample.")
        if source is None:
            raise UserError("Name the table to predict for with --input FILE.")
        output = _output(self, source)
        size = self.data.eval_batch_size if self.settings.get("data") else 4096
        trainer, pieces = self.make_trainer(logger=False), _input(self, self.model.schema)
        rows = write_predictions(trainer, self.model, pieces, output, size)
        _say(f"Wrote {rows:,} rows to {output}.")


class Sample(Command):
    """Write draws from a checkpoint as CSV. --seed_everything chooses other ones."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--count", type=int | None, help="The draws: 1000, or 1 for each row of --input."
        )
        parser.add_argument("--input", type=Path | None, help="A table of conditions to draw for.")
        parser.add_argument("--output", type=Path | None, help="The CSV file to write.")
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
        output = _output(self, source)
        trainer = self.make_trainer(logger=False)
        if trainer.world_size > 1:
            raise UserError("sample runs on one device. Leave out --trainer.devices.")
        self.model.to(trainer.strategy.root_device).eval()
        with torch.no_grad():
            if source:
                draws = pd.concat(self._draws_for(draw, p) for p in _input(self, schema.conditions))
            else:
                draws = decode(draw(self.config.count or 1000), schema)
        write_csv(draws, output)
        _say(f"Wrote {len(draws):,} draws to {output}.")

    def _draws_for(self, draw: Callable[..., torch.Tensor], piece: Piece) -> pd.DataFrame:
        """Each row's draws beside its conditions. A row that was dropped gets empty ones."""
        schema, count = self.model.schema, self.config.count or 1
        rows, copied = piece
        assert rows.row is not None
        draws = draw(count, rows.x).flatten(0, 1).cpu()
        table = decode(torch.cat([rows.x.repeat_interleave(count, 0), draws], 1), schema)
        table.index = (count * rows.row[:, None] + torch.arange(count)).flatten().numpy()
        copied = copied.drop(columns=table.columns, errors="ignore")
        return copied.loc[copied.index.repeat(count)].reset_index(drop=True).join(table)


def _input(command: Command, schema: Schema) -> Iterator[Piece]:
    """A schema's columns of --input, read with the data's settings if the checkpoint has any."""
    source, keep = command.config.input, command.config.keep
    if not command.settings.get("data"):
        return read_usual_input(source, schema, keep)
    command.data.schema = schema
    return command.data.read_input(source, keep)


def _output(command: Command, *inputs: Path) -> Path:
    """The file to write, which must be none of those that the command reads."""
    output: Path | None = command.config.output
    if output is None:
        raise UserError("Name the file to write with --output FILE.")
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Name a file.")
    data = (command.settings.get("data") or {}).get("init_args", {}).values()
    read = [command.ckpt_path, *inputs, *(value for value in data if isinstance(value, str))]
    if any(Path(file).resolve() == output.resolve() for file in read if file):
        raise UserError(
            f"--output {output} would overwrite one of the inputs. Choose another name."
        )
    return output


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    return [c for c in trainer.callbacks if isinstance(c, kind)]  # type: ignore[attr-defined]


def _print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        _say(f"  {name:<{max(map(len, metrics))}}  {value: .4f}")


def _quote(path: Path) -> str:
    return shlex.quote(str(path))
