"""How far a fit has come through its phases, and the best weights of the current one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lit_pso.core.phase import Phase


@dataclass
class Progress:
    """Everything beside weights and optimiser state that a fit needs to go on. All plain data.

    Attributes:
        seed: The root of the fit's random streams.
        phase: The index of the current phase.
        step: Steps done in it.
        rows_per_step: The rows in each of those steps, on all devices together.
        finished: Whether the last phase has ended.
        metrics: What the last validation gave for the weights as they stand.
        best_score: The highest score of the phase's rounds so far.
        best_metrics: The metrics of that round.
        best_weights: The weights of that round, where the phase keeps its best.
        stale_rounds: Rounds since then.
        phase_state: The phase's own `state`.
        checksum: Tells the fit's training rows from others. Checkpoints of format 1 have none.
        train_rows: Their number, which for a stream only a pass may have found.
        validated: Whether a validation has followed the last step.
    """

    seed: int = 0
    phase: int = 0
    step: int = 0
    rows_per_step: int = 0
    finished: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    best_score: float | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    stale_rounds: int = 0
    phase_state: dict[str, Any] = field(default_factory=dict)
    checksum: int | None = None
    train_rows: int = 0
    validated: bool = True

    def record(self, phase: Phase, score: float, model: nn.Module) -> None:
        """Take note of the score of the model as it stands."""
        if self.best_score is not None and not score > self.best_score:
            self.stale_rounds += 1
            return
        self.best_score, self.best_metrics, self.stale_rounds = score, self.metrics, 0
        if phase.keep_best:
            self.best_weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}

    def phase_is_over(self, phase: Phase) -> bool:
        """Whether the phase has used up its steps or its patience."""
        return self.step >= phase.steps or self.stale_rounds == phase.patience

    def awaits_validation(self, phase: Phase) -> bool:
        """Whether the last step ended a round, and no validation has followed."""
        return not self.validated and self.step == phase.round_end(self.step - 1)

    def end_phase(self, model: nn.Module, validated: nn.Module, phases: int) -> None:
        """Take the best weights, or else those last validated, and go on to the next phase."""
        if self.best_weights:
            self.metrics = self.best_metrics
        if self.best_weights or validated is not model:
            model.load_state_dict(self.best_weights or validated.state_dict())
        self.phase, self.step, self.stale_rounds = self.phase + 1, 0, 0
        self.best_score, self.best_metrics, self.best_weights, self.phase_state = None, {}, {}, {}
        self.finished = self.phase == phases

    def pass_over_unwanted(self, phases: Sequence[Phase]) -> None:
        """Go on to the first phase that is wanted."""
        while self.phase < len(phases) and not phases[self.phase].wanted():
            self.phase += 1
        self.finished = self.phase == len(phases)
