"""The training loop that every model shares."""

import logging
import math
import zlib
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lit_pso.checkpoint import KEY
from lit_pso.data import Batch
from lit_pso.data.batches import Round
from lit_pso.errors import UserError
from lit_pso.modules.base import BaseModule
from lit_pso.modules.judging import Verdict
from lit_pso.modules.optimizer import PhaseOptimizer
from lit_pso.modules.progress import Progress
from lit_pso.modules.trainer_checks import check_trainer, check_unspent
from lit_pso.phase import Phase
from lit_pso.precision import without_autocast
from lit_pso.seeding import seeded

_JUDGED_ROWS = 200_000

log = logging.getLogger(__name__)


class PhasedModule(BaseModule):
    """A model that is fitted by a list of phases, and stops when the last one ends.

    Each step's rows and random numbers follow from (seed, phase, step, rank), so devices differ
    from each other and a resumed fit repeats nothing. The parameters in use change from phase to
    phase, which DDP's reducer cannot follow, so gradients are averaged here.

    Attributes:
        verdict: After a fit, on the first device, its baselines and the reasons to doubt it.
    """

    # The validation metric that ranks checkpoints, and which way is better.
    monitor: ClassVar[str] = "val/log_likelihood"
    mode: ClassVar[Literal["min", "max"]] = "max"
    # TensorBoard's custom layout: section, then chart, then patterns of the tags that it shows.
    charts: ClassVar[dict[str, dict[str, list[str]]]] = {}

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.progress = Progress()
        self.verdict: Verdict | None = None
        self._phases: list[Phase] = []
        self._optimizer: PhaseOptimizer | None = None
        self._entered: int | None = None
        self._at_round_end = False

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
    def merit(self) -> float | None:
        """The monitor at the last validation, signed so that higher is better."""
        value = self.progress.metrics.get(self.monitor)
        return value if value is None or self.mode == "max" else -value

    @property
    def reporting(self) -> bool:
        """Whether this step is one of every `log_every_n_steps`, on which `report` writes."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return every > 0 and self.trainer.global_step % every == 0

    @property
    def is_within_round(self) -> bool:
        """Whether the last step left its round unfinished, so a fit can go on from here."""
        return not self._at_round_end

    def steps_within(self, steps: int, epochs: int) -> int:
        """So many steps, or fewer if they would make more than so many passes over the rows."""
        rows = len(self.data.split("train"))
        together = min(rows, self.data.batch_size * self.trainer.world_size)
        return min(steps, math.ceil(epochs * rows / together))

    def report(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Log training scalars, on this device's batch. Other steps pay nothing for them."""
        if self.reporting:
            values = {
                f"train/{k}": torch.as_tensor(v, device="cpu").item() for k, v in scalars.items()
            }
            for logger in self.loggers:
                logger.log_metrics(values, self.trainer.global_step)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_trainer(self.trainer)
        super().setup(stage)

    def goes_on(self) -> bool:
        """An unfinished fit goes on, given its own rows. Any other starts afresh."""
        if not self.is_built or self.progress.finished:
            return False
        known = self.progress.checksum
        return known is None or (self.data.schema == self.schema and self._checksum() == known)

    def start_afresh(self) -> None:
        check_unspent(self.trainer)
        self.progress = Progress(self.trainer.strategy.broadcast(int(torch.randint(2**62, ()))))
        super().start_afresh()
        self.progress.checksum = self._checksum()

    def configure_optimizers(self) -> PhaseOptimizer:
        self._optimizer = PhaseOptimizer()
        return self._optimizer

    def on_fit_start(self) -> None:
        self.train()
        self._phases, self._entered = self.phases(), None
        self.trainer.should_stop = self.progress.finished

    def next_round(self) -> Round:
        """The steps up to the next validation, for the datamodule."""
        if (phase := self.phase) is None:
            return Round("", range(0))
        # A resumed phase may have been shortened to below the steps that it has done.
        phase.steps = max(phase.steps, self.progress.step + 1)
        steps = range(self.progress.step, phase.round_end(self.progress.step))
        stream = f"{self.progress.seed}/{self.progress.phase}"
        return Round(stream, steps, phase.batch_size, phase.ordered, phase.shared_rows)

    def cut_round_short(self) -> None:
        """Validate after this step. The round then goes on, and the fit ends as it would have."""
        self.trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        phase, progress, optimizer = (
            self._phases[self.progress.phase],
            self.progress,
            self._optimizer,
        )
        assert optimizer is not None
        if self._entered != progress.phase:
            self._enter(phase, optimizer)
        optimizer.scale_rates(phase.schedule((progress.step + 0.5) / phase.steps))
        with self._seeded(progress.step, 0 if phase.shared_noise else self.global_rank):
            loss = self._compute(phase.step, self.training_input(batch), progress.step)
        if loss is None:
            # A gradient scaler refuses a step with no gradients, but Lightning must count it.
            self.optimizers()._on_after_step()  # type: ignore[union-attr]
        else:
            self._compute(self._descend, loss, optimizer)
        self._at_round_end = progress.step + 1 == phase.round_end(progress.step)
        progress.step += 1
        if self.trainer.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # Unlike max_steps alone, this ends with a validation.

    def on_validation_epoch_start(self) -> None:
        if phase := self._validated_phase():
            with self._seeded("settle"):
                self._compute(phase.settle)
        super().on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        metrics = self._log_metrics("val")
        if (phase := self._validated_phase()) is None:
            return
        finite = all(bool(parameter.isfinite().all()) for parameter in self.parameters())
        if not finite or math.isnan(metrics[self.monitor]):
            raise self.divergence(f"{self.monitor if finite else 'a weight'} is not a number")
        self.progress.metrics = metrics
        if not self._at_round_end:
            return
        score = phase.score() if phase.score else self.merit
        self.progress.record(phase, self.trainer.strategy.broadcast(score or 0.0), self)
        if self.progress.phase_is_over(phase):
            self.progress.end_phase(self, len(self._phases))
            self._synchronise()
            self.trainer.optimizers[0].use(())  # type: ignore[attr-defined]
            self.trainer.should_stop |= self.progress.finished

    def on_train_end(self) -> None:
        if not (self.trainer.is_global_zero and self.progress.metrics):
            return
        train, val = self.data.split("train"), self.data.split("val")
        train = train[:: math.ceil(len(train) / _JUDGED_ROWS)]
        metrics = {name.removeprefix("val/"): v for name, v in self.progress.metrics.items()}
        self.verdict, training = Verdict(len(val), metrics), self.training
        with torch.no_grad(), self._seeded("judge"):
            self._compute(self.eval().judge, self.verdict, train, val)
        self.train(training)
        early = "" if self.progress.finished else " The fit was also stopped before its end."
        for doubt in self.verdict.doubts:
            log.warning(f"Warning: {doubt}{early}")

    def teardown(self, stage: str) -> None:
        self._phases = []  # They hold the data, and closures that cannot be pickled.

    def divergence(self, symptom: str) -> UserError:
        """The error for a fit that has blown up."""
        name = self._phases[self.progress.phase].name
        return UserError(
            f"Training diverged by step {self.progress.step} of the {name} phase: {symptom}. Lower "
            "that phase's learning rate. Checkpoints from before the divergence are unchanged."
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if phase := self.phase:
            phase.gather()
        checkpoint[KEY]["progress"] = dict(vars(self.progress))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.progress = Progress(**checkpoint[KEY]["progress"])
        if loop := checkpoint.get("loops", {}).get("fit_loop"):
            _start_a_new_epoch(loop)

    def _seeded(self, *key: int | str) -> AbstractContextManager[None]:
        return seeded(self.device, self.progress.seed, self.progress.phase, *key)

    def _checksum(self) -> int:
        """A number that tells these training rows from others, by the first of them."""
        train = self.data.split("train")
        parts = (
            part[:256].numpy(force=True).tobytes()
            for part in (train.x, train.y)
            if part is not None
        )
        return zlib.crc32(b"".join(parts), len(train))

    def _validated_phase(self) -> Phase | None:
        """The phase that a validation belongs to. A sanity check or a lone one has none."""
        in_fit = self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking
        return self.phase if in_fit and self.progress.step else None

    def _enter(self, phase: Phase, optimizer: PhaseOptimizer) -> None:
        """Begin a phase, or take it up again after a checkpoint."""
        progress = self.progress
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
            if phase.score is None and self.merit is not None:
                progress.record(phase, self.merit, self)
            with torch.no_grad(), self._seeded("start"):
                self._compute(phase.start)
            self._synchronise()
        self.zero_grad()
        optimizer.use(phase.optimizers())
        self._entered = progress.phase

    @without_autocast
    def _descend(self, loss: Tensor, optimizer: PhaseOptimizer) -> None:
        strategy = self.trainer.strategy
        parallel = isinstance(strategy, ParallelStrategy)
        with strategy.block_backward_sync() if parallel else nullcontext():  # type: ignore[attr-defined]
            self.manual_backward(loss)
        if self.trainer.world_size > 1:
            optimizer.average_gradients()
        self.optimizers().step()  # type: ignore[union-attr]
        optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # Here a gradient scaler has already unscaled the gradients.
        if (phase := self.phase) and phase.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(
                optimizer.parameters(), phase.max_grad_norm, foreach=True
            )

    def _synchronise(self) -> None:
        """Copy the first device's weights to all, so that rounding cannot part them."""
        if self.trainer.world_size > 1:
            weights = {name: value.cpu() for name, value in self.state_dict().items()}
            self.load_state_dict(self.trainer.strategy.broadcast(weights))


def _start_a_new_epoch(loop: dict[str, Any]) -> None:
    """`Progress` knows where to go on, so keep Lightning from replaying or skipping batches."""
    for counts in loop["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, counts["started"]))
    for key in ("epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"):
        loop[key]["current"] = dict.fromkeys(loop[key]["current"], 0)
        loop[key]["total"] = dict.fromkeys(loop[key]["total"], loop[key]["total"]["ready"])
        loop[key]["is_last_batch"] = False
    steps = loop["epoch_loop.batch_progress"]["total"]["ready"]
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = steps
