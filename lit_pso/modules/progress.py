"""How far a fit has come, and its best weights."""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class Progress:
    """What a fit needs to resume, beside the weights and Lightning's own state. All plain data.

    Attributes:
        seed: The root of the fit's random streams.
        first_step: The Trainer's `global_step` when the fit began.
        steps: The number of steps that it is to take.
        finished: Whether it has taken them, or has run out of patience.
        final: Whether the model has its best weights, and has been through `finish`.
        metrics: What the last validation gave.
        checksum: Tells the fit's training rows from others. Checkpoints of format 1 have none.
        best_score: The highest score that `calibrate` has given.
        best_step: The step at which it did.
        best_weights: The weights at that step.
    """

    seed: int = 0
    first_step: int = 0
    steps: int = 1
    finished: bool = False
    final: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    checksum: int | None = None
    best_score: float | None = None
    best_step: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def record(self, score: float, step: int, model: nn.Module) -> None:
        """Keep the model's weights if this score is the highest so far."""
        if self.best_score is None or score > self.best_score:
            self.best_score, self.best_step = score, step
            self.best_weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}

    def restore_best(self, model: nn.Module) -> None:
        """Give the model the best weights, if any were kept, and forget them."""
        if self.best_weights:
            model.load_state_dict(self.best_weights)
        self.best_score, self.best_weights = None, {}
