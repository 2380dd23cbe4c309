"""The LightningModule under every model. Its hooks stand in the order in which a fit calls them."""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Timer
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lit_pso.core.collectives import ProcessGroup
from lit_pso.core.errors import UserError
from lit_pso.core.optim import warmup_cosine
from lit_pso.core.precision import in_full_precision
from lit_pso.core.progress import watched
from lit_pso.core.seeding import seed_of, seeded
from lit_pso.core.spec import Recorded
from lit_pso.core.waits import StepGuard
from lit_pso.data import Batch, InMemoryDataModule, Schema
from lit_pso.data.collating import Keys, as_batch
from lit_pso.data.dequantising import log_noise
from lit_pso.data.inputs import model_rows, require_width
from lit_pso.data.loaders import LoaderData
from lit_pso.data.schema import Coding
from lit_pso.io import checkpoint as checkpoints
from lit_pso.modules import checkpointing, length, trainers
from lit_pso.modules.closed_form import NoLoss
from lit_pso.modules.evaluation import computed
from lit_pso.modules.modes import all_in_eval, start_training, users_layers_in_eval
from lit_pso.modules.optimizer import add_later_layers, step_on_plateau, with_scheduler
from lit_pso.modules.progress import Progress
from lit_pso.modules.verdict import Verdict, reach_verdict

_CHECKED_ROWS = 256


class BaseModule(Recorded, LightningModule, ABC):
    """A LightningModule whose layers are made once the data's columns are known.

    The constructor only keeps its arguments. With the schema they are all that a checkpoint needs
    to rebuild the model without the data, and `hparams` has them as plain data.

    A subclass writes `build`, `training_step`, `make_metrics`, `evaluate` and `predict`. Its steps
    get a `Batch`, whatever the loader gave.

    Args:
        lr_scheduler: Makes a scheduler, in place of the model's own schedule. It steps with the
            optimiser, except that `ReduceLROnPlateau` follows the validations.
        compile: Pass `training_step` through `torch.compile`.

    Attributes:
        steps: The fit's length, where the Trainer has no `max_steps` or `max_epochs`. A model with
            0 steps is fitted in closed form, in one epoch.
        epochs: If set, the most passes over the rows that those steps may make.
        lr: The peak learning rate.
        guard: A context for a GP's step, which skips it if a factorisation fails.
        no_loss: What a step of a closed form returns.
        progress: How far the fit has come, and its best weights.
        started: Whether the warm start has run. Resuming and fine-tuning then skip it.
        verdict: After a fit, on the first device, its baselines and the reasons to doubt it.
    """

    # The validation metric that ranks checkpoints, and which way is better.
    monitor: ClassVar[str] = "val/log_likelihood"
    mode: ClassVar[Literal["min", "max"]] = "max"
    # The parts of a batch from a user's loader: see `lit_pso.data.collating.Keys`.
    batch_keys: Keys = "x", "y"
    # Whether splits and a closed-form pass have their row weights, or are resampled by them.
    takes_weights: ClassVar[bool] = False
    # Whether to hold rows out of a training loader that comes without a validation loader.
    needs_held_out: ClassVar[bool] = True
    # Whether to ignore mixed precision and TF32 throughout, backward passes included.
    needs_full_precision: ClassVar[bool] = False
    # Scale the gradient down to this norm where it is longer.
    max_grad_norm: ClassVar[float | None] = None
    # Arguments that flags may change once there is a checkpoint. Others are refused by name.
    adjustable: ClassVar[frozenset[str]] = frozenset()
    # Whether the `predict` command has anything to write.
    predicts: ClassVar[bool] = True
    # TensorBoard's custom layout: section, then chart, then patterns of the tags that it shows.
    charts: ClassVar[dict[str, dict[str, list[str]]]] = {}

    schema: Schema
    dtype: torch.dtype
    steps: int = 0
    epochs: int | None = None
    lr: float | None = None
    # End a fit of the model's own length once this share of it has passed without a better score.
    patience: float | None = None

    def __init__(
        self, lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None, compile: bool = False
    ) -> None:
        super().__init__()
        self.spec = checkpointing.spec_of(self)
        self.save_hyperparameters(copy.deepcopy(self.spec["init_args"]))
        self._make_scheduler, self._compiles = lr_scheduler, compile
        self.no_loss, self.guard = NoLoss(), StepGuard()
        self.started, self.progress = False, Progress()
        self.verdict: Verdict | None = None
        self.data_spec: dict[str, Any] | None = None
        self._loader_data: LoaderData | None = None
        self._metrics: dict[str, Metric] = {}
        self._fitting = False  # It stays false while Lightning searches for a learning rate.

    # What a model writes.

    def coding(self, schema: Schema) -> Coding:
        """How a fresh fit wants these columns in `x`: see `Schema.coding`."""
        return "features"

    @abstractmethod
    def build(self, schema: Schema) -> None:
        """Make the layers, and freeze those that `training_step` does not reach.

        It must not need the data, since loading a checkpoint calls it too.
        """

    def initialise(self, train: Batch) -> None:
        """Fit the scaling, and whatever decides which parameters exist. The rows are on the CPU."""

    def warm_start(self, train: Batch, val: Batch) -> None:
        """Fit what the training starts from, in place and once. The rows are on the CPU."""

    @abstractmethod
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The loss of a batch. It must not read a value back from the device."""

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        """The optimiser of all the parameters that need a gradient."""
        return torch.optim.Adam(parameters, self.lr or 1e-3, fused=True)

    def lr_factor(self, done: float) -> float:
        """The multiplier of the learning rate, once this share of the steps is done."""
        return warmup_cosine(done)

    def calibrate(self, val: Batch) -> float | None:
        """Make the model usable as it stands, before each validation.

        Returns:
            A held-out score, if the fit should end with the weights that had the highest.
        """
        return None

    def finish(self, train: Batch, val: Batch) -> None:
        """Do the work that is too slow for every validation, at the end of a fit."""

    @abstractmethod
    def make_metrics(self) -> dict[str, Metric]:
        """Fresh metrics, by name. They are logged under `val/` or `test/`, unless never updated."""

    @abstractmethod
    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        """Update the metrics with a batch of held-out rows."""

    @abstractmethod
    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        """The columns that the `predict` command writes, for inputs in the file's units."""

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        """Add baselines and doubts to the verdict on a fit. The rows are on the CPU."""

    # What a model may use.

    @property
    def data(self) -> InMemoryDataModule:
        """The data of the current run: one of our datamodules, or a sample of a user's loaders."""
        if (data := self._data) is None:
            raise UserError(f"This {type(self).__name__} is in no run that has data.")
        return data

    @property
    def device(self) -> torch.device:
        """Where the weights are.

        Lightning's own record is wrong during `setup`, and once a plain parent module has moved.
        """
        return self.no_loss.weight.device

    @property
    def process_group(self) -> ProcessGroup:
        """The devices of the current run."""
        return ProcessGroup(self.global_rank, self.trainer.world_size)

    @property
    def is_built(self) -> bool:
        """Whether the layers exist, from a fit or from a checkpoint."""
        return "schema" in vars(self)

    @property
    def has_training_rows(self) -> bool:
        """Whether the current run's data has the rows that the model was fitted to."""
        return self.data.split("train").checksum(_CHECKED_ROWS) == self.progress.checksum

    @property
    def steps_done(self) -> int:
        """The optimiser steps that this fit has taken."""
        return self.trainer.global_step - self.progress.first_step

    @property
    def total_steps(self) -> int:
        """The steps that this fit will take: the Trainer's limit, or else the model's own."""
        return length.total_steps(self)

    def own_steps(self, per_epoch: int) -> int:
        """The length of a fit under a Trainer without limits, given the steps in an epoch."""
        return min(self.steps, (self.epochs or self.steps) * per_epoch) or per_epoch

    def validation_interval(self, steps: int) -> int:
        """The steps between validations that `make_trainer` asks for, in a fit of so many."""
        return max(20, math.ceil(steps / 10))

    @property
    def signed_monitor(self) -> float | None:
        """The monitor at the last validation, signed so that higher is better."""
        value = self.progress.metrics.get(self.monitor)
        return value if value is None or self.mode == "max" else -value

    def tolerance(self, best: float) -> float:
        """How far the monitor may end behind its best, before `best.ckpt` keeps the earlier model.

        Most models go back to their best weights by themselves, and so need no limit.
        """
        return math.inf

    @property
    def reporting(self) -> bool:
        """Whether the loggers write this step, so that `report` logs."""
        every, step = self.trainer.log_every_n_steps, self.trainer.global_step + 1  # type: ignore[attr-defined]
        last = self.steps_done + 1 == self.progress.steps
        return last or not self._fitting or (every > 0 and step % every == 0)

    @torch.compiler.disable
    def report(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Log scalars under `train/`. Steps that the loggers skip pay nothing for them."""
        if self.reporting:
            self.log_dict({f"train/{name}": value for name, value in scalars.items()})

    def rows(self, x: Tensor | ArrayLike, names: list[str] | None = None) -> Tensor:
        """A caller's (..., columns) points as the tensor that the model takes, on its device.

        A dataframe's columns are matched by their names, and its labels and empty cells are coded.
        The result has the columns `names`, which by default are `schema.feature_names`.
        """
        wanted = self.schema.feature_names if names is None else names
        return model_rows(x, self.schema, wanted).to(self.device)

    def divergence(self, symptom: str) -> UserError:
        """The error for a fit that has blown up."""
        return UserError(
            f"Training diverged by step {self.steps_done}: {symptom}. Lower the learning rate. "
            "Checkpoints from before the divergence are unchanged."
        )

    # Setting up.

    def configure_callbacks(self) -> list[Callback]:
        return trainers.start_before_its_users(self.trainer)

    def setup(self, stage: str) -> None:
        self._loader_data = trainers.loader_data(
            self.trainer, stage, self.batch_keys, self.needs_held_out
        )
        if data := self._data:
            data.gives_weights, data.one_pass = self.takes_weights, not self.steps
            if self.is_built:
                data.schema = self.schema
        if stage != "fit":
            return
        trainers.check_trainer(self.trainer)
        seed = self.trainer.strategy.broadcast(int(torch.randint(2**62, ())))
        self.progress = Progress(seed, self.trainer.global_step)
        self._fitting, self.guard, self.verdict = False, StepGuard(), None
        if not self.is_built:
            schema = self.data.own_schema()
            self.data.schema = schema = dataclasses.replace(schema, coding=self.coding(schema))
            self.make_layers(schema)
            log_noise(schema)
            self.to(self.trainer.strategy.root_device)
            self._set_up(self.initialise, self.data.split("train"))
        require_width(train := self.data.split("train"), self.schema)
        self.progress.checksum = train.checksum(_CHECKED_ROWS)
        self.no_loss.requires_grad_(not self.steps)
        start_training(self)

    def make_layers(self, schema: Schema) -> None:
        """Take a schema, and `build` for it."""
        self.schema = schema
        try:
            self.build(schema)
        except BaseException as error:
            del self.schema
            if isinstance(error, TypeError):
                raise UserError(f"The model's arguments do not fit together: {error}") from error
            raise
        self.no_loss.requires_grad_(not self.steps)

    def configure_optimizers(self) -> Any:
        parameters = [p for p in self.parameters() if p.requires_grad]
        if not self.steps:
            return torch.optim.SGD(parameters, lr=0.0)
        if not parameters:
            raise UserError("Every parameter is frozen, so there is nothing to train.")
        self.progress.steps = self.total_steps
        return with_scheduler(self, self.make_optimizer(parameters), self._make_scheduler)

    def on_fit_start(self) -> None:
        length.check_limits(self.trainer, closed_form=not self.steps)
        add_later_layers(self)
        self.start()
        self._fitting = True

    def start(self) -> None:
        """Run the warm start, unless it has run. One that `max_time` cut short will run again."""
        if not self.started:
            rows = self.data.split("train"), self.data.split("val")
            self.started = self._set_up(self.warm_start, *rows)

    # Training.

    def on_train_start(self) -> None:
        progress = self.progress
        progress.steps, progress.finished, progress.final = self.total_steps, False, False
        if self.trainer.world_size > 1 or self.steps_done:  # Or they would repeat random numbers.
            torch.manual_seed(seed_of(progress.seed, self.global_rank, self.steps_done))
        if self._compiles and "training_step" not in vars(self):
            self.training_step = torch.compile(self.training_step)  # type: ignore[method-assign]
        if self._fitting and self.steps_done >= progress.steps:  # Resumed from its end.
            progress.finished = self.trainer.should_stop = True

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Make any batch a `Batch`. Lightning warns of the public hook beside a datamodule."""
        if self._loader_data:
            batch = self._loader_data.convert(batch, self.trainer.training, dataloader_idx)
        elif not isinstance(batch, Batch):  # Rows to predict for.
            batch = as_batch(batch, self.batch_keys[: 1 + ("given" in self.batch_keys)])
        return super()._on_before_batch_transfer(batch, dataloader_idx)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._precision():
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.guard.skip_if_failed(self.parameters())
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm, foreach=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        length.count_stream(self, batch_idx)
        if self._fitting and length.is_at_its_end(self):  # Unlike a limit, it ends in a validation.
            self.progress.finished = self.trainer.should_stop = True

    def on_train_end(self) -> None:
        vars(self).pop("training_step", None)  # A compiled one cannot be pickled.
        if not self._fitting:
            return
        progress, trainer = self.progress, self.trainer
        if trainer.is_global_zero and progress.metrics and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with self._held_out("judge"):
                self.verdict = reach_verdict(self.judge, self.data, progress)
        if not progress.final:  # It ended without a validation, or a callback set the weights.
            self._calibrate(last=True)
        self._fitting = False

    def on_fit_end(self) -> None:
        """Finish a fit that was resumed at the Trainer's limit, whose loop Lightning skips."""
        if self._fitting:
            self.progress.finished = self.steps_done >= self.progress.steps
            self.progress.final = False
            self.to(self.trainer.strategy.root_device)
            self.on_train_end()
            self.cpu()

    # Evaluating.

    def val_dataloader(self) -> Iterable[Batch]:
        """The rows held out of a training loader that came without a validation loader."""
        return self.data.val_dataloader()

    def on_validation_epoch_start(self) -> None:
        if self._in_fit:
            self._calibrate(last=False)
        self._start_metrics()

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if len(batch):  # There may be fewer rows than devices.
            with seeded(self.device, "evaluation", self.global_rank, batch_idx), self._precision():
                self.evaluate(batch, self._metrics)

    def on_validation_epoch_end(self) -> None:
        if self._loader_data and not len(self.data.split("val")):
            return  # There is no validation loader, and the model holds no rows out.
        metrics = self._log_metrics(self._metric_values("val"))
        if self._in_fit:
            if (logged := self.trainer.callback_metrics.get(self.monitor)) is not None:
                value = metrics.setdefault(self.monitor, float(logged))  # A subclass may log it.
                if math.isnan(value):
                    raise self.divergence(f"{self.monitor} is not a number")
                step_on_plateau(self.trainer, value)
            self.progress.metrics = metrics

    def on_test_epoch_start(self) -> None:
        self._start_metrics()

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        BaseModule.validation_step(self, batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._log_metrics(self._metric_values("test"))

    def predict_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor | list[str]]:
        self._require_layers()
        with self._precision():
            if len(batch):
                return self.predict(batch.x)
            # No usable rows, or fewer than devices. Not every layer takes an empty batch.
            columns = self.predict(batch.x.new_zeros(1, *batch.x.shape[1:]))
        return {name: column[:0] for name, column in columns.items()}

    # Checkpoints.

    def get_extra_state(self) -> Tensor:
        """With this a state dict can make the layers, as it must after `ddp_spawn`."""
        schema = dataclasses.asdict(self.schema) if self.is_built else None
        return checkpointing.as_bytes({"schema": schema, "started": self.started})

    def set_extra_state(self, state: Tensor) -> None:
        stored = checkpointing.from_bytes(state)
        self.started = stored["started"]
        if stored["schema"] and not self.is_built:
            self.make_layers(Schema.from_dict(stored["schema"]))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        state_dict = {"_extra_state": self.get_extra_state(), **state_dict}
        self.set_extra_state(state_dict["_extra_state"])
        self._require_layers()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = self._data
        own = data.spec() if data and not self._loader_data else self.data_spec
        checkpointing.save(self, checkpoint, own)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpointing.load(self, checkpoint)
        if self._data:
            self._data.schema = self.schema

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Become the model that a checkpoint holds."""
        self.on_load_checkpoint(checkpoint)
        strict = checkpoint.get("strict", True)
        self.load_state_dict(checkpointing.weights(self, checkpoint), strict=strict)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """As Lightning's, but in eval mode, and `weights_only` by default. See `lit_pso.load`."""
        if hparams_file is not None:
            raise UserError("hparams_file is not supported. Pass its values as keywords.")
        checkpoint = checkpoints.read(checkpoint_path, weights_only is not False)
        checkpoint["strict"] = strict is not False
        model: Self = checkpoints.rebuilt(checkpoint, cls, trust, kwargs)
        if isinstance(map_location, Mapping):
            map_location = map_location.get("cpu")
        return model if map_location is None or callable(map_location) else model.to(map_location)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loader_data": None}

    @property
    def _data(self) -> InMemoryDataModule | None:
        try:
            data = self._loader_data or self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # There is no Trainer.
            return None
        return data if isinstance(data, InMemoryDataModule) else None

    @property
    def _in_fit(self) -> bool:
        return self._fitting and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def _require_layers(self) -> None:
        if not self.is_built:
            raise UserError(f"This {type(self).__name__} has no layers yet. Fit it, or load one.")

    def _precision(self) -> Any:
        return in_full_precision() if self.needs_full_precision else nullcontext()

    def _set_up(self, work: Callable[..., None], *rows: Batch) -> bool:
        """Do work that precedes training, and say whether it ran to its end.

        Every device does it with the same random numbers, and then takes the first one's result.
        """
        timers = trainers.callbacks_of(self.trainer, Timer) if self.process_group.size == 1 else []
        bar = self.trainer.progress_bar_callback
        shown = bar is not None and self.trainer.is_global_zero

        def out_of_time() -> bool:
            return any((timer.time_remaining() or 1) < 0 for timer in timers)

        with ExitStack() as stack, torch.no_grad(), self._precision():
            stack.enter_context(seeded(self.device, self.progress.seed, work.__name__))
            stack.enter_context(users_layers_in_eval(self))
            stack.enter_context(watched(shown, out_of_time))
            work(*rows)
        self._synchronise()
        return not out_of_time()

    @contextmanager
    def _held_out(self, purpose: str) -> Iterator[None]:
        """The context of work on held-out rows. It draws the same random numbers each time."""
        stream = seeded(self.device, self.progress.seed, purpose)
        with stream, torch.no_grad(), all_in_eval(self), self._precision():
            yield

    def _calibrate(self, last: bool) -> None:
        """Calibrate, keep the weights if they are the best, and at the end finish the best."""
        progress, trainer = self.progress, self.trainer
        if not all(bool(parameter.isfinite().all()) for parameter in self.parameters()):
            raise self.divergence("a weight is not a number")
        if self.guard.keeps_failing():
            raise self.divergence("its gradient is not finite, even with more jitter")
        with self._held_out("calibrate"):
            score = self.calibrate(self.data.split("val"))
        averaged = trainers.averages_weights(trainer)  # Then the callback chooses the weights.
        if score is not None and not averaged:
            progress.record(trainer.strategy.broadcast(float(score)), self.steps_done, self)
            if length.is_out_of_patience(self):
                progress.finished = trainer.should_stop = True
        if last or (progress.finished and not averaged):
            progress.restore_best(self)
            with self._held_out("finish"):
                self.finish(self.data.split("train"), self.data.split("val"))
            self._synchronise()
            progress.final = True

    def _synchronise(self) -> None:
        """Copy the first device's weights to all, so that rounding cannot part them."""
        if self.trainer.world_size > 1:
            weights = {name: value.cpu() for name, value in self.state_dict().items()}
            self.load_state_dict(self.trainer.strategy.broadcast(weights))

    def _start_metrics(self) -> None:
        self._require_layers()
        self._metrics = {name: m.to(self.device) for name, m in self.make_metrics().items()}

    def _metric_values(self, stage: str) -> dict[str, float]:
        values, self._metrics = computed(self._metrics, self.process_group, self.device), {}
        return {f"{stage}/{name}": value for name, value in values.items()}

    def _log_metrics(self, values: dict[str, float]) -> dict[str, float]:
        self.log_dict(values, sync_dist=True, reduce_fx="max")  # They are equal on all devices.
        return values
