"""The command that fits a model."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_pso.callbacks.checkpoints import RunCheckpoints
from lit_pso.callbacks.interrupt import GracefulInterrupt
from lit_pso.cli.command import Command
from lit_pso.cli.output import files_read, say, say_metrics, say_verdict
from lit_pso.core.errors import UserError, require_positive
from lit_pso.data import InMemoryDataModule
from lit_pso.io.checkpoint import KEY, read, require_trusted
from lit_pso.io.files import Place, exists, place, replacing, write_error
from lit_pso.io.permissions import keep_as_private
from lit_pso.modules.trainers import callbacks_of, check_trainer
from lit_pso.training import new_run_folder

# Trainer settings that a resumed run does not inherit: its time, and what could name any class.
_NOT_RESUMED = {"max_time", "logger", "profiler", "plugins", "strategy"}
_LIMITS = {"max_steps", "max_epochs"}  # It inherits these until it has reached them.


class Fit(Command):
    """Train a model, resume a run from its last checkpoint, or fine-tune a model."""

    needs_checkpoint = False

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--init_from", type=str | None, help="A checkpoint whose weights a new run starts from."
        )
        parser.set_defaults({"trainer.default_root_dir": "runs"})

    def stored_config(self) -> dict[str, Any]:
        config = self._saved_config | super().stored_config()
        if "trainer" in config and (self._was_finished or not self.ckpt_path):
            config["trainer"] = {k: v for k, v in config["trainer"].items() if k not in _LIMITS}
        if "data" in config and not self.ckpt_path:  # Held-out files belong to the earlier data.
            arguments = config["data"].get("init_args", {}).items()
            kept = {k: v for k, v in arguments if not k.endswith(("val_path", "test_path"))}
            config["data"] = config["data"] | {"init_args": kept}
        return config

    @property
    def _saved_config(self) -> dict[str, Any]:
        saved = self.checkpoint.get("callbacks", {}).get(RunCheckpoints.__qualname__, {})
        return dict(saved.get("config", {}))

    @property
    def _was_finished(self) -> bool:
        return bool(self.checkpoint[KEY]["progress"]["finished"])

    def execute(self) -> None:
        limited = _LIMITS & self._saved_config.get("trainer", {}).keys()
        if (
            self.ckpt_path
            and self._was_finished
            and not (limited or any(map(self.has_limit, _LIMITS)))
        ):
            if changed := self.changed("model") + self.changed("data"):
                raise UserError(
                    f"This fit has finished, so {changed[0]} comes too late. To go on from its "
                    "weights, use --init_from in place of --ckpt_path."
                )
            say(f"The fit in {self.ckpt_path} has finished, so there is nothing to resume.")
            return
        minutes = self.config.checkpoint_minutes
        require_positive(**{"--checkpoint_minutes": minutes})
        if isinstance(data := self.data, InMemoryDataModule):  # Its mistakes come before a folder.
            data.split("train")
            data.split("val")
        check_trainer(self.make_trainer())
        folder = self._run_folder()
        trainer = self.make_trainer(folder, self._resumable_config(), minutes)
        with _held(folder if trainer.is_global_zero else None):
            self._fit(trainer, folder)
        if number := callbacks_of(trainer, GracefulInterrupt)[0].received:
            raise SystemExit(128 + number)

    def _fit(self, trainer: Trainer, folder: Place) -> None:
        if trainer.is_global_zero:
            keep_as_private(folder, files_read(self))
            with replacing(place(folder, "config.yaml")) as scratch:
                config = {
                    k: v
                    for k, v in self.settings.items()
                    if k not in ("ckpt_path", "init_from", "trust", "base")
                }
                scratch.write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
        watch = f"tensorboard --logdir {_quote(_above(folder))} --samples_per_plugin images=100"
        say(f"Watch the run with: {watch}", flush=True)
        try:
            trainer.fit(self.model, self.data, ckpt_path=self.ckpt_path, weights_only=True)
        except OSError as error:  # From TensorBoard's writer.
            raise write_error(folder, error) from error
        except UserError:
            if trainer.global_step == 0 and trainer.is_global_zero and not self.ckpt_path:
                shutil.rmtree(folder, ignore_errors=True)  # It holds nothing but the mistake.
            raise
        self._summarise(trainer, watch)

    def _run_folder(self) -> Place:
        """A run goes on in its own folder when resumed from its last checkpoint, and not moved."""
        root, name = self.settings["trainer"]["default_root_dir"], self.settings["name"]
        stored = self.stored_config() if self.checkpoint else {}
        if self.ckpt_path and Path(self.ckpt_path).name == "last.ckpt" and "name" in stored:
            folder = _above(_above(self.ckpt_path))
            unmoved = (root, name) == (stored["trainer"]["default_root_dir"], stored["name"])
            if unmoved and exists(place(folder, "config.yaml")):
                return folder
        return new_run_folder(root or "runs", name)

    def _resumable_config(self) -> dict[str, Any]:
        unset = {name for name in _LIMITS if not self.has_limit(name)}
        settings = self.settings["trainer"].items()
        trainer = {k: v for k, v in settings if k not in _NOT_RESUMED | unset}
        own = "name", "seed_everything", "checkpoint_minutes"
        return {"trainer": trainer} | {key: self.settings[key] for key in own}

    def _names_users_code(self) -> bool:
        specs = [self.settings["model"], self.settings["data"], self._resumable_config()]
        try:
            require_trusted(specs, lambda _: False)
        except UserError:
            return True
        return False

    def _summarise(self, trainer: Trainer, watch: str) -> None:
        saver = next(iter(callbacks_of(trainer, RunCheckpoints)), None)
        steps = trainer.global_step
        if saver and not steps and exists(saver.last_path):  # Spawned processes did the fit.
            self.model.restore(last := read(saver.last_path))
            saver.load_state_dict(last["callbacks"][saver.state_key])
            steps = last["global_step"]
        progress = self.model.progress
        ending = "Finished" if progress.finished else "Stopped"
        say(f"\n{ending} after {steps} step{'s' * (steps != 1)}.")
        kept, monitor = saver.best_metrics if saver else progress.metrics, self.model.monitor
        if (end := progress.metrics.get(monitor)) is not None and end != kept.get(monitor, end):
            say(f"It ended at a {monitor} of {end:.4g}. The checkpoint is of this earlier model:")
        say_metrics(kept)
        if self.model.verdict:
            say_verdict(self.model.verdict)
        if saver is None or not exists(saver.best_path):
            return
        trust = " --trust true" * self._names_users_code()
        best = f"--ckpt_path {_quote(saver.best_path)}{trust}"
        commands = [f"test {best}"]
        if self.model.predicts:
            new = "new_images" if self.model.schema.image_shape else "new.csv"
            commands.append(f"predict {best} --input {new} --output predictions.csv")
        if hasattr(self.model, "sample"):
            how_many = "--input conditions.csv" if self.model.schema.given else "--count 1000"
            commands.append(f"sample {best} {how_many} --output draws.csv")
        if hasattr(self.model, "impute") and any(c.gaps for c in self.model.schema.inputs):
            commands.append(f"impute {best} --input gaps.csv --output filled.csv")
        if not progress.finished:
            commands.append(f"fit --ckpt_path {_quote(saver.last_path)}{trust}")
        say(f"Checkpoint: {saver.best_path}\nNext:")
        say("".join(f"  {self.program} {command}\n" for command in commands) + f"  {watch}")


@contextmanager
def _held(folder: Place | None) -> Iterator[None]:
    """Keep other fits out of a run's folder. The lock ends with the process, however that ends."""
    if not isinstance(folder, Path):
        yield
        return
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another fit is running in {folder}. Wait for it, or resume elsewhere with --name."
        ) from None
    except OSError as error:
        raise write_error(folder, error) from error
    with lock:
        yield


def _above(path: Place) -> Place:
    if isinstance(path, str):
        return path.rpartition("/")[0]
    return path.parent if path.parts[1:] else path.absolute().parent


def _quote(path: Place) -> str:
    return shlex.quote(str(path))
