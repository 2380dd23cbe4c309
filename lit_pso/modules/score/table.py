"""The score of a table's density, by a kernel estimator or by a network."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.outlying import inlier_limits, outlying_cells
from lit_pso.core.solvers import cautious_choice
from lit_pso.core.spec import as_factory
from lit_pso.core.squeezing import Squeeze
from lit_pso.core.tensors import register_optional, thinned
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.inputs import require_spread
from lit_pso.metrics import RowMean
from lit_pso.modules.base import BaseModule
from lit_pso.modules.judging import judge_score
from lit_pso.modules.optimizer import AdamW, new_optimizer
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import SmoothSurface
from lit_pso.score import SSGE, ScoreEstimator, score_matching_loss
from lit_pso.score.geometry import whitening

_EXACT_COLUMNS = 32  # Beyond this many columns, the metrics' divergence is sliced.
_VALIDATIONS, _HELD_OUT_ROWS, _JUDGED_ROWS = 20, 10_000, 50_000
_DOUBT = 2  # The standard errors that are added to a held-out loss.
_KINKED = nn.ReLU, nn.LeakyReLU

log = logging.getLogger("lit_pso.score")


class ScoreModule(BaseModule):
    """A model of grad log q in the data's own units. A subclass gives it for standardised rows.

    The monitor is the loss in standardised units, since in the data's own the column with the
    smallest unit would decide alone. Rows with a code such as -999 are left out, however many: the
    score of the others does not depend on them.
    """

    monitor = "val/standardised_loss"
    mode = "min"
    batch_keys = ("x",)
    charts: ClassVar = {
        "Fit": {
            "score-matching loss": ["val/score_matching_loss"],
            "squared error": ["val/score_error"],
        }
    }

    limits: Tensor

    @abstractmethod
    def standardised_score(self, z: Tensor) -> Tensor:
        """The score of the standardised rows' density, from and to (N, d) in float64."""

    @property
    def held_out_slices(self) -> int | None:
        """The slices of a held-out loss, or None where its divergence is exact."""
        return None if self.schema.features <= _EXACT_COLUMNS else _EXACT_COLUMNS

    def build(self, schema: Schema) -> None:
        if not schema.features or schema.targets or schema.given:
            raise UserError(
                "A score needs a datamodules.Table, with no target and no --data.given."
            )
        self.squeeze, self.scaling = Squeeze(), Standardiser(schema.features)
        register_optional(self, "limits")

    def initialise(self, train: Batch) -> None:
        require_spread(train.x, self.schema)
        if (limits := inlier_limits(self.data.noiseless("train").x)).isfinite().any():
            self.limits = limits.to(self.limits)
        self.squeeze.fit(x := self.inliers(train.x))
        self.scaling.fit(self.squeeze(x))

    def scaled(self, x: Tensor) -> Tensor:
        """Standardised rows, with any far values brought near the others."""
        return self.scaling(self.squeeze(x))

    def inliers(self, x: Tensor) -> Tensor:
        """The rows without a outlying cell, on the model's device."""
        x = x.to(self.device)
        return x[~outlying_cells(x, self.limits).any(1)] if len(self.limits) else x

    def score(self, x: Tensor | ArrayLike) -> Tensor:
        """The scores at (..., d) points in the data's units, in float64 and differentiable."""
        x = self.rows(x)
        scores = self.standardised_score(self.scaled(x).reshape(-1, x.shape[-1]))
        return scores.reshape(x.shape) * self.squeeze.slopes(x) / self.scaling.std

    def forward(self, x: Tensor) -> Tensor:
        return self.score(x)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        names = [f"score_{name}" for name in self.schema.feature_names]
        return dict(zip(names, self(x).T, strict=True))

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        z, held_out = (
            self.scaled(self.inliers(rows.x)).cpu() for rows in (train[:_JUDGED_ROWS], val)
        )
        judge_score(verdict, z, held_out, self.scaling.std.cpu(), self.schema)

    def make_metrics(self) -> dict[str, Metric]:
        return {n: RowMean() for n in ("score_matching_loss", "standardised_loss", "score_error")}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        if not len(batch := Batch(self.inliers(batch.x))):
            return
        slices, z = self.held_out_slices, self.scaled(batch.x)
        metrics["score_matching_loss"].update(score_matching_loss(self, batch.x, slices))
        metrics["standardised_loss"].update(score_matching_loss(self.standardised_score, z, slices))
        if log_prob := getattr(self.data, "log_prob", None):
            truth = torch.func.grad(lambda x: log_prob(x).sum())(batch.x)
            metrics["score_error"].update((self(batch.x) - truth).square().mean(1))


class KernelScore(ScoreModule):
    """One of the estimators of `lit_pso.score`, fitted to the training rows.

    Args:
        estimator: Makes the estimator. Settings that it is not given are tuned.

    Example:
        >>> from functools import partial
        >>> from lit_pso.score import NuMethod
        >>> model = KernelScore(partial(NuMethod, steps=30))
    """

    def __init__(self, estimator: Callable[[], ScoreEstimator] = SSGE) -> None:
        super().__init__()
        self._make_estimator = as_factory(estimator)

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.estimator = self._make_estimator()

    def standardised_score(self, z: Tensor) -> Tensor:
        return self.estimator(z) if self.estimator.is_fitted else -z

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.started &= stage != "fit"  # The estimator is its rows, so each fit makes it anew.

    def warm_start(self, train: Batch, val: Batch) -> None:
        self.estimator.fit(self.scaled(self.inliers(train.x)))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.no_loss()

    def own_steps(self, per_epoch: int) -> int:
        return 1

    def on_fit_end(self) -> None:
        super().on_fit_end()
        if self.trainer.is_global_zero and (estimator := self.estimator).is_fitted:
            rows = self.data.train_rows
            used = min(len(self.data.split("train")), estimator.max_samples or rows)
            settings = ", ".join(f"{name} {value}" for name, value in estimator.settings.items())
            log.info(f"{type(estimator).__name__} on {used:,} of {rows:,} rows: {settings}.")


class SlicedScoreMatching(ScoreModule):
    """The gradient of a surface, trained by sliced score matching (Song et al., 2019).

    The surface sees whitened rows and is added to a Gaussian fit's log-density. The estimate is
    curl-free, and a step's cost does not depend on the number of rows. The loss of a spiky surface
    is so noisy that it often looks best by luck, so validation rows choose the weights and a factor
    on the surface, by the loss plus two standard errors. The fewer they are, the sooner it stops.

    Args:
        surface: A network with second derivatives, or what makes one given the dimension.
        optimizer: Makes its optimiser. Its rate follows a warm-up and a cosine decay.
        steps: The gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: The passes over the training rows at most.
        slices: Random directions for each row in a step.
        lr: A peak learning rate in place of the optimiser's own.
    """

    adjustable = frozenset({"optimizer", "steps", "epochs", "slices", "lr", "lr_scheduler"})
    max_grad_norm = 1.0
    whitening: Tensor
    strength: Tensor

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = SmoothSurface,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 3000,
        epochs: int = 200,
        slices: int = 1,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(steps=steps, epochs=epochs, slices=slices, lr=lr)
        self._make_surface, self._make_optimizer = as_factory(surface), optimizer
        self.steps, self.epochs, self.slices, self.lr = steps, epochs, slices, lr

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.register_buffer("whitening", torch.eye(schema.features, dtype=torch.float64))
        self.register_buffer("strength", torch.tensor(1.0))
        self.surface = self._make_surface(schema.features)
        if any(isinstance(layer, _KINKED) for layer in self.surface.modules()):
            raise UserError(
                "Score matching takes second derivatives, which miss the kinks of a ReLU. Pass "
                "--model.surface.activation silu."
            )

    def initialise(self, train: Batch) -> None:
        super().initialise(train)
        self.whitening.copy_(whitening(self.scaled(self.inliers(train.x))))

    def standardised_score(self, z: Tensor) -> Tensor:
        u = (z @ self.whitening).to(self.dtype)
        return (self.strength * self._slope(u) - u).double() @ self.whitening.T

    def whitened(self, x: Tensor) -> Tensor:
        """Rows as the surface takes them."""
        return (self.scaled(self.inliers(x)) @ self.whitening).to(self.dtype)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.patience = max(4, len(self.data.split("val")) // 25) / _VALIDATIONS

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        u = self.whitened(batch.x)
        loss = score_matching_loss(lambda u: self._slope(u) - u, u, self.slices).mean()
        self.report({"sliced_loss": loss.detach()})
        # A slope has no gradient by the last bias, and DDP wants one for every parameter.
        return loss + 0 * sum(parameter.sum() for parameter in self.surface.parameters())

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return new_optimizer(self._make_optimizer, parameters, self.lr)

    def validation_interval(self, steps: int) -> int:
        return math.ceil(steps / _VALIDATIONS)

    def calibrate(self, val: Batch) -> float:
        """Set the factor on the surface, in which each row's loss is a parabola."""
        u = self.whitened(thinned(val.x, _HELD_OUT_ROWS))
        slope = self._slope(u)
        square = slope.square().sum(1) / 2
        divergence = score_matching_loss(self._slope, u, self.held_out_slices) - square
        factors = torch.linspace(0, 1, 21, device=u.device)[:, None]
        losses = factors * (divergence - (slope * u).sum(1)) + factors**2 * square
        bound, best = cautious_choice(losses, _DOUBT)
        self.strength.copy_(factors[best, 0])
        return -float(bound)

    def _slope(self, u: Tensor) -> Tensor:
        return torch.func.grad(lambda u: self.surface(u).sum())(u)
