"""GP regression."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Normal
from torchmetrics import Metric

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.calibration import variance_scale
from lit_pso.loop.verdict import Verdict
from lit_pso.metrics import RMSE, IntervalCoverage, LogLikelihood
from lit_pso.modules.gp import GPModule
from lit_pso.modules.judging import judge_regression


class GPRegression(GPModule):
    """y = f(x) + Gaussian noise, with f a SOLVE-GP. Several targets share a kernel and its points.

    Args:
        tighter: Take gradient steps on the tighter bound, not on the usual ELBO.

    Attributes:
        variance_scale: The calibration's factor on each target's variances.
    """

    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "RMSE": ["val/rmse"]},
        "Calibration": {"coverage of the 95% interval": ["val/coverage"]},
        "Training": {"objective": ["train/(evidence|elbo)"], "noise": ["train/noise"]},
    }
    batch_keys = "x", "target"
    variance_scale: Tensor

    def __init__(
        self,
        inducing: Sequence[int] = (2048, 2048),
        kernel: Callable[[], Kernel] = RQKernel,
        covariance: Covariance | list[Covariance] = "full",
        float64: bool = True,
        tighter: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(inducing, kernel, covariance, float64, **kwargs)
        self.tighter = tighter

    def build(self, schema: Schema) -> None:
        if not schema.targets or schema.targets[0].categories:
            raise UserError(
                "Regression needs numbers to predict. Use datamodules.RegressionTable, give "
                "TensorData a floating-point y, or load batches of (x, y)."
            )
        count = len(schema.targets)
        self.build_gp(schema, outputs=count, noises=count)
        self.target_scaling = Standardiser(count)
        self.register_buffer("variance_scale", torch.ones(count, dtype=torch.float64))

    def initialise(self, train: Batch) -> None:
        assert train.y is not None
        self.target_scaling.fit(train.y)
        super().initialise(train)

    def forward(self, x: Tensor | ArrayLike) -> Normal:
        """The prediction for each (row, target), noise included, in the data's units."""
        return self._with_noise(self.latent(x))

    def latent(self, x: Tensor | ArrayLike) -> Normal:
        """The posterior of f at each (row, target), without the noise, in the data's units."""
        return self._in_units(*self.marginals(self.scaled(x)))

    def decompose(self, x: Tensor | ArrayLike) -> tuple[Normal, Normal]:
        """The parallel and orthogonal parts of `latent`: independent, and adding up to it."""
        strategy = self.gp.variational_strategy
        parts = strategy.q.function_parts(strategy.project(self.scaled(x)))
        parallel, rest = (self._in_units(mean.T, variance.T) for mean, variance in parts)
        return parallel, _normal(rest.mean - self.target_scaling.mean, rest.variance)

    def sample_posterior(self, x: Tensor | ArrayLike, count: int) -> Tensor:
        """Joint draws of f at N rows, with shape (count, N, targets). They cost N^3."""
        require_positive(count=count)
        mean, draws = self.latent(x).mean, gp.sample_posterior(self.gp, self.scaled(x), count)
        return mean + (self.target_scaling.inverse(draws) - mean) * self.variance_scale.sqrt()

    def sample_prior(self, x: Tensor | ArrayLike, count: int, terms: int | None = None) -> Tensor:
        """Draws of the fitted prior at N rows, with shape (count, N, targets).

        They are sums of `terms` eigenfunctions of the kernel, estimated on the inducing points.
        """
        require_positive(count=count, terms=terms)
        x, support = self.scaled(x), self.gp.variational_strategy.inducing_points
        targets = len(self.schema.targets)
        draws = gp.sample_prior(self.gp.covar_module, support, count * targets, terms)(x)
        draws = draws.reshape(count, targets, len(x)) + self.gp.mean_module(x)
        return self.target_scaling.inverse(draws.mT)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        latent = self.latent(x)
        columns = {
            "mean": latent.mean,
            "std": self._with_noise(latent).stddev,
            "latent_std": latent.stddev,
        }
        return {
            name + suffix: values[:, index]
            for index, suffix in enumerate(self._suffixes())
            for name, values in columns.items()
        }

    def regression_targets(self, y: Tensor) -> Tensor:
        return self.target_scaling(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        targets = self.regression_targets(y).to(x)
        return gp.gaussian_elbo(self.gp, x, targets, self.noise, rows, self.tighter)

    def recalibrate(self, held_out: Batch) -> None:
        x, y = self.training_input(held_out)
        mean, variance = self.marginals(x)
        errors = self.regression_targets(y) - mean
        self.variance_scale.copy_(variance_scale(errors, variance + self.noise))

    def phases(self) -> list[Phase]:
        # Minibatches leave q noisy, and one more pass gives the best q for the new points.
        return [*super().phases(), self.closed_form_phase()] if self.steps else super().phases()

    def make_metrics(self) -> dict[str, Metric]:
        each = {f"rmse{suffix}": RMSE() for suffix in ["", *self._suffixes()]}
        return {"log_likelihood": LogLikelihood(), **each, "coverage": IntervalCoverage()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        predicted = self(batch.x)
        errors = batch.y - predicted.mean
        metrics["log_likelihood"].update(predicted.log_prob(batch.y).sum(1))
        metrics["coverage"].update(errors, predicted.stddev)
        each = dict(zip(self._suffixes(), errors.T, strict=True))
        for suffix, values in (each | {"": errors}).items():
            metrics[f"rmse{suffix}"].update(values)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_regression(verdict, train, val, self.schema, lambda x: self(x).mean)

    def _suffixes(self) -> list[str]:
        targets = self.schema.targets
        return [f"_{target.name}" for target in targets] if len(targets) > 1 else [""]

    def _in_units(self, mean: Tensor, variance: Tensor) -> Normal:
        return _normal(self.target_scaling.inverse(mean), variance * self._variance_unit())

    def _with_noise(self, latent: Normal) -> Normal:
        return _normal(latent.mean, latent.variance + self.noise * self._variance_unit())

    def _variance_unit(self) -> Tensor:
        return self.variance_scale * self.target_scaling.std.square()


def _normal(mean: Tensor, variance: Tensor) -> Normal:
    return Normal(mean, variance.clamp(min=0).sqrt(), validate_args=False)
