"""Trainer defaults and run folders."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_only

from lit_pso.callbacks.checkpoints import CHECKPOINT_MINUTES, AtomicCheckpointIO, RunCheckpoints
from lit_pso.callbacks.dashboard import HParams, ScalarLayout
from lit_pso.callbacks.interrupt import GracefulInterrupt, PollingTimer
from lit_pso.callbacks.progress import StepProgressBar
from lit_pso.core.errors import UserError
from lit_pso.data import InMemoryDataModule
from lit_pso.io.files import Place, exists, place
from lit_pso.io.permissions import keep_as_private
from lit_pso.launch import join_launch, with_launchers_devices
from lit_pso.modules import BaseModule
from lit_pso.modules.length import steps_in_an_epoch

__all__ = ["fit", "make_trainer", "new_run_folder"]

DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
# Steps are logged across epochs, and a resumed epoch needs no particular rows.
# Lightning builds DDP on a CUDA stream of its own, of which torch then warns.
_UNHELPFUL = (
    "LeafSpec",
    "The AccumulateGrad node's stream",
    "smaller than the logging interval",
    "ended before the epoch ended",
)


def new_run_folder(root: str | Path, name: str) -> Any:
    """Make and return `<root>/<name>/version_N`. Runs that start together get different ones.

    It is a `Path`, or text if the root is an fsspec address.
    """
    parent = place(root, name)
    if isinstance(parent, str):
        free = (place(parent, f"version_{n}") for n in itertools.count())
        return next(folder for folder in free if not exists(folder))
    taken = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    for version in itertools.count(max((int(v) + 1 for v in taken if v.isdigit()), default=0)):
        folder = parent / f"version_{version}"
        try:
            if rank_zero_only.rank == 0:  # type: ignore[attr-defined]  # No other process writes.
                folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(
                f"Cannot make the run folder {folder}: {error.strerror}. Choose another place with "
                "--trainer.default_root_dir."
            ) from error
        break
    return folder


class _PrivateFolder(Callback):
    """Closes a run's folder to other users, unless they can all read the datamodule's files."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        arguments = getattr(trainer.datamodule, "arguments", {}).values()  # type: ignore[attr-defined]
        if trainer.is_global_zero and isinstance(self.folder, Path):
            self.folder.mkdir(parents=True, exist_ok=True)
            files = [path for path in arguments if isinstance(path, Path) and path.exists()]
            keep_as_private(self.folder, files)


class _PacedTrainer(Trainer):
    """A Trainer that takes its `val_check_interval` from the model and the data of each fit.

    An epoch of a small table is a step or two, and a large one may have more than the whole fit.
    """

    def fit(self, model: Any, *loaders: Any, **named: Any) -> None:
        data = next(
            (d for d in (*loaders, *named.values()) if isinstance(d, InMemoryDataModule)), None
        )
        paced: tuple[int | float, int | None] = 1.0, 1
        if isinstance(model, BaseModule) and model.steps and data:
            data.one_pass = False
            per_epoch = steps_in_an_epoch(self, data)
            limits = [n for n in (self.max_steps, per_epoch * (self.max_epochs or -1)) if n > 0]
            steps = model.validation_interval(min(limits, default=model.own_steps(per_epoch)))
            paced = steps * self.accumulate_grad_batches, None
        self.val_check_interval, self.check_val_every_n_epoch = paced
        super().fit(model, *loaders, **named)


def make_trainer(
    folder: Path | str | None = None,
    config: dict[str, Any] | None = None,
    checkpoint_minutes: float = CHECKPOINT_MINUTES,
    **options: Any,
) -> Trainer:
    """A Trainer for our modules: one progress bar, a clean stop on Ctrl-C, and no limit.

    Args:
        folder: The run folder, for TensorBoard events and checkpoints. None writes no files.
        config: Plain settings for the checkpoints to hold.
        checkpoint_minutes: The longest stretch of training without a checkpoint.
        **options: Arguments of Lightning's `Trainer`. A whole `val_check_interval` counts batches
            across epochs, and by default the model chooses it.
    """
    options = DEFAULTS | {name: value for name, value in options.items() if value is not None}
    callbacks = [*_as_list(options.get("callbacks")), GracefulInterrupt()]
    callbacks += [ScalarLayout(), HParams(config)]
    if "max_time" in options:
        callbacks.append(PollingTimer(options.pop("max_time")))
    plugins = _as_list(options.get("plugins"))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if options.get("accelerator", "auto") == "auto" and torch.backends.mps.is_available():
        options["accelerator"] = "cpu"  # MPS lacks float64.
    if options.get("logger", True) is True:
        options["logger"] = bool(folder) and TensorBoardLogger(
            folder or "", name="", version="", default_hp_metric=False
        )
    checkpointing = options.pop("enable_checkpointing", True)
    if folder:
        callbacks.append(_PrivateFolder(place(folder)))
    if folder and checkpointing:
        callbacks.append(RunCheckpoints(place(folder, "checkpoints"), config, checkpoint_minutes))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options.get("enable_progress_bar", True) and not has_bar:
        callbacks.append(StepProgressBar())
    options |= {"callbacks": callbacks, "plugins": plugins}
    options.setdefault("max_epochs", -1)
    by_epochs = options.get("check_val_every_n_epoch", 1) != 1 or options.get("fast_dev_run")
    interval = options.get("val_check_interval")
    if isinstance(interval, int) and not by_epochs:
        options["check_val_every_n_epoch"] = None
    saves = checkpointing and any(isinstance(callback, Checkpoint) for callback in callbacks)
    with quiet_lightning():
        kind = Trainer if by_epochs or interval is not None else _PacedTrainer
        trainer = kind(enable_checkpointing=saves, **with_launchers_devices(options))
    join_launch(trainer)
    return trainer


def fit(
    model: BaseModule, data: InMemoryDataModule, folder: Path | str | None = None, **options: Any
) -> Trainer:
    """Fit as the command line does, validating as often as suits the model, and give the Trainer.

    Args:
        model: The model to fit.
        data: One of our datamodules.
        folder: The run folder. None writes no files.
        **options: Further arguments of `make_trainer`.
    """
    trainer = make_trainer(folder, **options)
    with quiet_lightning():
        trainer.fit(model, data)
    return trainer


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's notices and adverts, and the warnings that a user cannot act on."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for message in _UNHELPFUL:
                warnings.filterwarnings("ignore", message=f".*{message}.*")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
