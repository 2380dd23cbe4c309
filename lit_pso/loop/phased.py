"""The training loop that every model shares, in the order in which Lightning calls it.

Lightning does not iterate the given loader itself. Each of its epochs iterates `_round`, which asks
`self.data` for the batches that the current phase needs, up to the next validation.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase
from lit_pso.core.private import ask_for_sigterm_only_if, start_a_new_epoch
from lit_pso.core.seeding import seeded
from lit_pso.data import Batch
from lit_pso.data.sampling import Round
from lit_pso.io.checkpoint import KEY
from lit_pso.loop.averaging import restart_averages, validated_model
from lit_pso.loop.base import BaseModule
from lit_pso.loop.lr_search import search_phase
from lit_pso.loop.modes import all_in_eval, start_training, users_layers_in_eval
from lit_pso.loop.optimizer import PhaseOptimizer
from lit_pso.loop.progress import Progress
from lit_pso.loop.sources import feed_rounds
from lit_pso.loop.stepping import Steps
from lit_pso.loop.trainer_checks import (
    callbacks_of,
    check_trainer,
    check_unspent,
    warn_of_early_end,
)
from lit_pso.loop.verdict import Verdict, reach_verdict

_CHECKED_ROWS = 256
_POLL_EVERY = 10

log = logging.getLogger(__name__)


class PhasedModule(BaseModule):
    """A model that is fitted by a list of phases, and stops when the last one ends.

    Each step's rows and random numbers follow from (seed, phase, step, rank), so devices differ
    from each other and a resumed fit repeats nothing. The parameters in use change from phase to
    phase, which DDP's reducer cannot follow, so gradients are averaged here.

    Args:
        lr_scheduler: Makes a scheduler for the main phase, in place of its own schedule. It steps
            with the optimiser.
        compile: Compile each phase's gradient step, and on a GPU capture it as a CUDA graph.

    Attributes:
        verdict: After a fit, on the first device, its baselines and the reasons to doubt it.
        shard: The place of this batch among all that make up the step, on all devices.
    """

    # The validation metric that ranks checkpoints, and which way is better.
    monitor: ClassVar[str] = "val/log_likelihood"
    mode: ClassVar[Literal["min", "max"]] = "max"
    # The phase that `lr_scheduler` and `lr_find` act on. By default the last with an optimiser.
    main_phase: ClassVar[str | None] = None
    # TensorBoard's custom layout: section, then chart, then patterns of the tags that it shows.
    charts: ClassVar[dict[str, dict[str, list[str]]]] = {}

    def __init__(
        self, lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None, compile: bool = False
    ) -> None:
        super().__init__()
        self._make_scheduler, self._compiles = lr_scheduler, compile
        self.progress = Progress()
        self.verdict: Verdict | None = None
        self.shard = 0
        self._phases: list[Phase] = []
        self._steps: Steps | None = None
        self._score: float | None = None
        self._searching = self._cut_short = self._is_last_part = False

    @abstractmethod
    def phases(self) -> list[Phase]:
        """The phases of a fit. Resuming calls it again, so it must change nothing."""

    def training_input(self, batch: Batch) -> Any:
        """What the phases' steps are given for a batch."""
        return batch

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        """Add baselines and doubts to the verdict on a fit. The rows are on the CPU."""

    @property
    def phase(self) -> Phase | None:
        """The phase that is running, if any."""
        running = self._phases and not self.progress.finished
        return self._phases[self.progress.phase] if running else None

    @property
    def signed_monitor(self) -> float | None:
        """The monitor at the last validation, signed so that higher is better."""
        value = self.progress.metrics.get(self.monitor)
        return value if value is None or self.mode == "max" else -value

    merit = signed_monitor  # Its released name.

    @property
    def is_within_round(self) -> bool:
        """Whether the last step left its round unfinished."""
        return not (self.phase and self.progress.awaits_validation(self.phase))

    @property
    def reporting(self) -> bool:
        """Whether this step is one on which `report` logs."""
        return self._steps is not None and self._steps.reporting

    @property
    def polling(self) -> bool:
        """Whether devices may now ask each other whether to stop, which makes them wait."""
        if self.trainer.world_size == 1 or not (self.phase and self.phase.descends):
            return True
        return self.progress.step % _POLL_EVERY == 0 or not self.is_within_round

    def steps_within(self, steps: int, epochs: int) -> int:
        """So many steps, or fewer if they would make more than so many passes over the rows."""
        rows, batches = self.data.train_rows, self.team.size * self.trainer.accumulate_grad_batches
        return min(steps, math.ceil(epochs * rows / min(rows, self.data.batch_size * batches)))

    def report(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Log training scalars, on this device's batch. Other steps pay nothing for them."""
        if self._steps:
            self._steps.report(scalars)

    def cut_round_short(self) -> None:
        """Validate within two steps. The round then goes on, and the fit ends as it would have."""
        self._cut_short = True

    def divergence(self, symptom: str) -> UserError:
        """The error for a fit that has blown up."""
        name = self._phases[self.progress.phase].name
        return UserError(
            f"Training diverged by step {self.progress.step} of the {name} phase: {symptom}. Lower "
            "that phase's learning rate. Checkpoints from before the divergence are unchanged."
        )

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_trainer(self.trainer)
            if self.progress.finished and callbacks_of(self.trainer, LearningRateFinder):
                raise UserError("lr_find would start this fitted model afresh. Give it a new one.")
        super().setup(stage)
        if stage == "fit":
            self._phases = []
            feed_rounds(self.trainer, self._round)
            restart_averages(self, active=True)

    def goes_on(self) -> bool:
        """An unfinished fit goes on, given its own rows. Any other starts afresh."""
        if not self.is_built or self.progress.finished:
            return False
        if (known := self.progress.checksum) is None:
            return True
        if same_columns := self.data.schema.reading == self.schema.reading:
            self.data.schema = self.schema
        return same_columns and self._checksum() == known

    def start_afresh(self) -> None:
        check_unspent(self.trainer)
        self.progress = Progress(self.trainer.strategy.broadcast(int(torch.randint(2**62, ()))))
        super().start_afresh()
        self.progress.checksum = self._checksum()

    def configure_optimizers(self) -> PhaseOptimizer:
        return PhaseOptimizer(self.trainer.strategy.root_device)

    def on_fit_start(self) -> None:
        self._plan()
        self.trainer.should_stop = self.progress.finished
        if self.progress.finished:
            log.warning(
                "Warning: the checkpoint's fit has finished, so there is nothing to resume."
            )

    def on_train_start(self) -> None:
        if isinstance(self.trainer.model, torch.nn.parallel.DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = False
            ask_for_sigterm_only_if(self.trainer, lambda: self.polling)

    def _round(self) -> Iterator[Batch]:
        """An epoch's batches: those of the steps up to the next validation."""
        if not self._phases or self._searching != bool(self.trainer.lr_scheduler_configs):
            self._plan()
        if (phase := self.phase) is None:
            return
        progress, accumulate = self.progress, self.trainer.accumulate_grad_batches
        if progress.awaits_validation(phase):  # Resumed from just before one: take no step.
            if self._steps and self._steps.phase is phase:
                raise UserError(
                    "No validation ended the round. An overridden hook must call super()."
                )
            yield self.data.split("train")[:0]
            return
        first, parts = progress.step, accumulate if phase.accumulates else 1
        steps = range(first, phase.round_end(first))
        stream, self._cut_short = f"{progress.seed}/{progress.phase}", False
        plan = Round(stream, steps, phase.batch_size, phase.ordered, phase.shared_rows, parts)
        source = self.data.training_batches(plan)
        for step in steps:
            for _ in range(parts):
                # Lightning counts `accumulate` batches to a step, also where the phase needs one.
                yield from [next(source)] * (accumulate // parts)
            if self._loader_data and self.data.train_rows != progress.train_rows:
                progress.train_rows = self.data.train_rows
                self._plan()  # A pass has found the end of a stream.
            if self._cut_short or step + 1 >= self._phases[progress.phase].steps:
                return

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        phase, progress = self._phases[self.progress.phase], self.progress
        if self._steps is None or self._steps.phase is not phase:
            self._steps = self._enter(phase)
        every, step = self.trainer.log_every_n_steps, self.trainer.global_step + 1  # type: ignore[attr-defined]
        is_last = progress.step + 1 == phase.round_end(progress.step)
        self._steps.reporting = self._searching or is_last or (every > 0 and step % every == 0)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert self._steps
        steps, phase, step = self._steps, self._steps.phase, self.progress.step
        accumulate, loss = self.trainer.accumulate_grad_batches, None
        self._is_last_part = (batch_idx + 1) % accumulate == 0
        # A step that cannot be summed over batches is taken whole, on the last of them.
        part = batch_idx % accumulate if phase.accumulates else 0
        self.shard = self.global_rank + self.trainer.world_size * part
        if (phase.accumulates or self._is_last_part) and not self.progress.awaits_validation(phase):
            with self._seeded(step, part if phase.shared_noise else self.shard), steps.work():
                loss = self._compute(steps.take, self.training_input(batch), step)
        if scalars := steps.pop_scalars():
            self.log_dict({f"train/{name}": value for name, value in scalars.items()})
        if loss is None:
            return 0 * self._optimizer.idle
        return loss if phase.accumulates else accumulate * loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._compute(loss.backward)
        if self._is_last_part and self.trainer.world_size > 1:
            self._optimizer.average_gradients()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # Here a gradient scaler has already unscaled the gradients.
        if self._steps and (self._steps.phase.guarded or self._steps.phase.max_grad_norm):
            self._steps.check_gradients(self._optimizer.parameters())

    def optimizer_step(self, *args: Any) -> None:
        phase, progress = self._phases[self.progress.phase], self.progress
        self._compute(super().optimizer_step, *args)
        if self._is_last_part and not progress.awaits_validation(phase):
            progress.step, progress.validated = progress.step + 1, False
            if progress.step < phase.steps and not self._searching:
                self._optimizer.set_rates(phase, progress.step)
        if self.trainer.global_step + 1 == self.trainer.max_steps and not self._searching:
            self.trainer.should_stop = True  # Unlike max_steps alone, this ends with a validation.

    def on_validation_epoch_start(self) -> None:
        if phase := self._validated_phase():
            self.zero_grad()
            with self._seeded("settle"):
                self._compute(phase.settle)
            self._score = phase.score() if phase.score and not self.is_within_round else None
        super().on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        metrics, progress = self._metric_values("val"), self.progress
        if phase := self._validated_phase():
            finite = all(bool(parameter.isfinite().all()) for parameter in self.parameters())
            if not finite or math.isnan(metrics[self.monitor]):
                raise self.divergence(f"{self.monitor if finite else 'a weight'} is not a number")
            if self._steps and self._steps.keep_failing():
                raise self.divergence("its gradient is not finite, even with more jitter")
            ends_round = progress.awaits_validation(phase)
            progress.metrics, progress.validated = metrics, True
            if ends_round:
                self._end_round(phase)
            metrics = progress.metrics  # Those of the weights that a checkpoint would now hold.
        self._log_metrics(metrics)

    def on_train_end(self) -> None:
        trainer = self.trainer
        if not (trainer.is_global_zero and self.progress.metrics) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.phase:
            warn_of_early_end(trainer, self._phases[self.progress.phase :])
        with torch.no_grad(), self._seeded("judge"), all_in_eval(self):
            self.verdict = self._compute(reach_verdict, self.judge, self.data, self.progress)

    def teardown(self, stage: str) -> None:
        self._phases, self._steps = [], None  # They hold the data.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if phase := self.phase:
            phase.gather()
        checkpoint[KEY]["progress"] = dict(vars(self.progress))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.progress, self._phases = Progress(**checkpoint[KEY]["progress"]), []
        if "fit_loop" in checkpoint.get("loops", {}):
            start_a_new_epoch(checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_phases": [], "_steps": None}

    @property
    def _optimizer(self) -> PhaseOptimizer:
        if not isinstance(optimizer := self.trainer.optimizers[0], PhaseOptimizer):
            raise UserError(
                "Each phase makes its own optimiser, so configure_optimizers cannot be replaced. "
                "Use the model's `optimizer` and `lr_scheduler` arguments."
            )
        return optimizer

    def _plan(self) -> None:
        """Make the phases. Only Lightning's search for a rate gives the Trainer a scheduler."""
        progress, self._searching = self.progress, bool(self.trainer.lr_scheduler_configs)
        if self._loader_data and progress.train_rows:
            self._loader_data.set_train_rows(progress.train_rows)
        progress.train_rows = self.data.train_rows
        start_training(self)
        self._phases = self.phases()
        if self._searching:
            batch = self.data.split("train")[: self.data.batch_size].to(self.device)
            self._phases = [search_phase(self._phases, self._main(), self.training_input(batch))]
            self.progress = Progress(progress.seed, train_rows=progress.train_rows)
        elif self._make_scheduler and self._main() is None:
            raise UserError(
                "lr_scheduler needs gradient steps at the rate `lr`. This fit has none."
            )
        elif phase := self.phase:  # A resumed one may have been shortened to below its steps done.
            ended = progress.awaits_validation(phase)
            phase.steps = max(phase.steps, progress.step + (not ended))

    def _main(self) -> Phase | None:
        fitting = (
            p for p in self._phases[::-1] if p.descends and self.main_phase in (None, p.name)
        )
        return next(fitting, None)

    def _enter(self, phase: Phase) -> Steps:
        """Begin a phase, or take it up again after a checkpoint."""
        progress, optimizer = self.progress, self._optimizer
        phase.state.update(progress.phase_state)
        progress.phase_state = phase.state
        rows = (phase.batch_size or self.data.batch_size) * self.trainer.world_size
        if phase.ordered and progress.step and rows != progress.rows_per_step:
            raise UserError(
                f"The {phase.name} phase stopped partway, at {progress.rows_per_step} "
                "rows a step. To go on, --data.batch_size times --trainer.devices must equal that."
            )
        progress.rows_per_step = rows
        if progress.step == 0:
            if phase.score is None and self.signed_monitor is not None:
                progress.record(phase, self.signed_monitor, self)
            with torch.no_grad(), self._seeded("start"), users_layers_in_eval(self):
                self._compute(phase.start)
            self._synchronise()
        if progress.step == 0 or not phase.descends:
            restart_averages(self, active=phase.descends)
        self.zero_grad()
        searched_rate = optimizer.param_groups[0]["lr"]
        scheduled = phase is self._main() and not self._searching
        optimizer.use(phase.optimizers(), self._make_scheduler if scheduled else None)
        if self._searching:
            optimizer.expose_first(searched_rate)
        else:
            optimizer.set_rates(phase, min(progress.step, phase.steps - 1))
        steps = Steps(phase, self)
        if self._compiles and phase.descends and not self._searching:
            steps.compile([p for group in optimizer.param_groups for p in group["params"]])
        return steps

    def _end_round(self, phase: Phase) -> None:
        """Keep the weights if they are the best, and go on to the next phase if it is time."""
        progress, validated = self.progress, validated_model(self)
        score = self.signed_monitor if self._score is None else self._score
        progress.record(phase, self.trainer.strategy.broadcast(score or 0.0), validated)
        if progress.phase_is_over(phase):
            progress.end_phase(self, validated, len(self._phases))
            self._synchronise()
            progress.pass_over_unwanted(self._phases)
            restart_averages(self, active=False)
            self._optimizer.use(())
            self.trainer.should_stop |= progress.finished

    def _validated_phase(self) -> Phase | None:
        """The phase that a validation belongs to. Only those between a fit's steps have one."""
        in_fit = self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking
        return self.phase if in_fit and self.progress.step and not self._searching else None

    def _seeded(self, *key: int | str) -> AbstractContextManager[None]:
        return seeded(self.device, self.progress.seed, self.progress.phase, *key)

    def _checksum(self) -> int:
        return self.data.split("train").checksum(_CHECKED_ROWS)

    def _synchronise(self) -> None:
        """Copy the first device's weights to all, so that rounding cannot part them."""
        if self.trainer.world_size > 1:
            weights = {name: value.cpu() for name, value in self.state_dict().items()}
            self.load_state_dict(self.trainer.strategy.broadcast(weights))
