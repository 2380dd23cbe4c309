"""GP regression."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, get_args

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Normal
from torchmetrics import Metric

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.weighting import resampled
from lit_pso.gp.balance import Balance
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.calibration import likeliest_scale, variance_scale
from lit_pso.gp.exact import Exact
from lit_pso.gp.noise import Noise
from lit_pso.gp.outliers import is_skewed
from lit_pso.gp.predictive import Prediction
from lit_pso.gp.search import Likelihood
from lit_pso.metrics import RMSE, LogLikelihood, RowMean
from lit_pso.modules.gp import GPModule
from lit_pso.modules.gp_search import described
from lit_pso.modules.gp_series import catch_up, forget_latest
from lit_pso.modules.judging import judge_regression
from lit_pso.modules.verdict import Verdict

_REFITS, _BALANCE_ROWS = 2, 2048
_NOISE_ROWS = 400  # The validation rows that it takes to refit a varying noise.


class GPRegression(GPModule):
    """y scattered around f(x), with f a SOLVE-GP. Several targets share a kernel and its points.

    Args:
        tighter: Take gradient steps on the tighter bound, not on the usual ELBO.
        likelihood: How y scatters. By default the fit chooses. Several targets are Gaussian.

    Attributes:
        variance_scale: The calibration's factor on each target's variances.
        forecast_rmse: After a fit to a series, the error of a forecast of its latest rows.
    """

    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "RMSE": ["val/rmse"]},
        "Calibration": {"coverage of the 95% interval": ["val/coverage"]},
        "Training": {"objective": ["train/(evidence|elbo)"], "noise": ["train/noise"]},
    }
    batch_keys = "x", "target"
    takes_weights = True
    variance_scale: Tensor
    scatter: Tensor
    spread: Tensor
    forecast_rmse: float | None = None

    def __init__(
        self,
        inducing: Sequence[int] = (2048, 2048),
        kernel: Callable[[], Kernel] = RQKernel,
        covariance: Covariance | list[Covariance] = "full",
        float64: bool = True,
        tighter: bool = True,
        likelihood: Likelihood = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(inducing, kernel, covariance, float64, **kwargs)
        if likelihood not in get_args(Likelihood):
            raise UserError(f"likelihood is {likelihood!r}, and not one of {get_args(Likelihood)}.")
        self.tighter, self.likelihood, self._law = tighter, likelihood, Noise()
        self.register_load_state_dict_post_hook(_read_law)

    def build(self, schema: Schema) -> None:
        if not schema.targets or schema.targets[0].categories:
            raise UserError(
                "Regression needs numbers to predict. Use datamodules.RegressionTable, give "
                "TensorData a floating-point y, or load batches of (x, y)."
            )
        count = len(schema.targets)
        if count > 1 and self.likelihood not in ("auto", "gaussian"):
            raise UserError(f"--model.likelihood {self.likelihood} takes one target, not {count}.")
        self.wanted_law, self._law = "gaussian" if count > 1 else self.likelihood, Noise()
        self.build_gp(schema, outputs=count, noises=count)
        register_optional(self, "scatter")
        register_optional(self, "spread")
        self.target_scaling, self.balance = Standardiser(count), Balance()
        self.register_buffer("variance_scale", torch.ones(count, dtype=torch.float64))

    def initialise(self, train: Batch) -> None:
        assert train.y is not None
        self.target_scaling.fit(train.y)
        self.balance.start(train.y)
        super().initialise(train)

    @property
    def law(self) -> Noise:
        scaling, spread = self.target_scaling, self.spread if len(self.spread) else None
        return replace(self._law, centre=scaling.mean, scale=scaling.std, spread=spread)

    def adopt(self, model: Exact) -> None:
        super().adopt(model)
        self._keep(model.law)

    def predictive(self, x: Tensor | ArrayLike) -> Prediction:
        """The law of each (row, target): its mean, stddev, log_prob, cdf and icdf."""
        return self._predictive(scaled := self.scaled(x), *self.marginals(scaled))

    def forward(self, x: Tensor | ArrayLike) -> Normal:
        """The Gaussian with the moments of `predictive`, noise included, in the data's units."""
        law = self.predictive(x)
        return Normal(law.mean, law.stddev, validate_args=False)

    def latent(self, x: Tensor | ArrayLike) -> Normal:
        """The posterior of f at each (row, target), without the noise, in the data's units."""
        return self._in_units(*self.marginals(self.scaled(x)))

    def decompose(self, x: Tensor | ArrayLike) -> tuple[Normal, Normal]:
        """The parallel and orthogonal parts of f: independent, and adding up to `latent`.

        For counts or a warped target, they are parts of the logarithm or of the warp.
        """
        strategy, scaling = self.gp.variational_strategy, self.target_scaling
        parts = strategy.q.function_parts(strategy.project(self.scaled(x)))
        unit = self.variance_scale * scaling.std.square()
        parallel, rest = (_normal(mean.T * scaling.std, v.T * unit) for mean, v in parts)
        return _normal(parallel.mean + scaling.mean, parallel.variance), rest

    def sample_posterior(self, x: Tensor | ArrayLike, count: int) -> Tensor:
        """Joint draws of f at N rows, with shape (count, N, targets). They cost N^3."""
        require_positive(count=count)
        mean, draws = self.marginals(x := self.scaled(x))[0], gp.sample_posterior(self.gp, x, count)
        return self.law.in_units(mean + (draws - mean) * self.variance_scale.sqrt())

    def sample_prior(self, x: Tensor | ArrayLike, count: int, terms: int | None = None) -> Tensor:
        """Draws of the fitted prior at N rows, with shape (count, N, targets).

        They are sums of `terms` eigenfunctions of the kernel, estimated on the inducing points.
        """
        require_positive(count=count, terms=terms)
        x, support = self.scaled(x), self.gp.variational_strategy.inducing_points
        targets = len(self.schema.targets)
        draws = gp.sample_prior(self.gp.covar_module, support, count * targets, terms)(x)
        draws = draws.reshape(count, targets, len(x)) + self.gp.mean_module(x)
        return self.law.in_units(draws.mT)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        marginals = self.marginals(scaled := self.scaled(x))
        law = self._predictive(scaled, *marginals)
        columns = {
            "mean": law.mean,
            "std": law.stddev,
            "latent_std": self._in_units(*marginals).stddev,
            "lower": law.icdf(0.025),
            "upper": law.icdf(0.975),
        }
        return {
            name + suffix: values[:, index]
            for index, suffix in enumerate(self._suffixes())
            for name, values in columns.items()
        }

    def regression_targets(self, y: Tensor) -> Tensor:
        """The values of f that targets stand for."""
        return self.law.targets(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        targets, noise = self.regression_targets(y).to(x), self.noise
        if self.law.iterations > 1:
            targets, variance = self.law.sites(x, y, self.marginals(x)[0], noise.detach())
            noise = variance.T
        return gp.gaussian_elbo(self.gp, x, targets, noise, rows, self.tighter)

    def recalibrate(self, held_out: Batch) -> None:
        x, y, weight, *_ = self.scaled_rows(held_out)
        law, (mean, variance) = self.law, self.marginals(x)
        noise = self.noise if weight is None else self.noise / weight[:, None]
        if law.dof or law.counts:
            scale = likeliest_scale(
                lambda s: law.predictive(x, mean, variance, noise, s).log_prob(y)
            )
        else:
            scale = variance_scale(law.targets(y) - mean, variance + noise * law.factor(x, mean))
        self.variance_scale.copy_(scale)

    def refinements(self) -> list[Phase]:
        def unsettled() -> bool:
            return self.law.iterations > 2

        refits = 0 if self.wanted_law == "gaussian" else _REFITS
        return [self.closed_form_phase(wanted=unsettled) for _ in range(refits)]

    def phases(self) -> list[Phase]:
        val, is_free = self.held_out(), self.wanted_law == "auto"

        @torch.no_grad()
        def refit_spread(batch: object, index: int) -> None:
            """The errors of the whole model are not those of the subset's."""
            x, y, *_ = self.scaled_rows(val)
            # Heavy tails would gain by narrowing onto a spike of zeros, and lose the spread.
            tails = is_free and bool((y == 0).double().mean() < 0.1)
            self._keep(self.law.refitted(x, y, *self.marginals(x), self.noise, tails))

        def varies() -> bool:
            may_vary = (is_free and not self.law.counts) or self.law.spread is not None
            return may_vary and val.weight is None and len(val) >= _NOISE_ROWS

        noise = Phase("noise", 1, refit_spread, settle=self._calibrate, wanted=varies)
        # Minibatches leave q noisy, and one more pass gives the best q for the new points.
        again = [self.closed_form_phase()] if self.steps else []
        latest = [Phase("latest rows", 1, lambda *_: catch_up(self))] * bool(self.schema.time)
        return [*super().phases(), *again, *[noise] * (self.wanted_law != "gaussian"), *latest]

    def on_test_start(self) -> None:
        self._recall = forget_latest(self)

    def on_test_end(self) -> None:
        vars(self).pop("_recall")()

    def make_metrics(self) -> dict[str, Metric]:
        each = {f"rmse{suffix}": RMSE() for suffix in ["", *self._suffixes()]}
        return {"log_likelihood": LogLikelihood(), **each, "coverage": RowMean()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        batch = resampled(batch)
        assert batch.y is not None
        predicted = self.predictive(batch.x)
        errors = batch.y - predicted.mean
        metrics["log_likelihood"].update(predicted.log_prob(batch.y).sum(1))
        metrics["coverage"].update(
            (predicted.icdf(0.025) <= batch.y) & (batch.y <= predicted.icdf(0.975))
        )
        each = dict(zip(self._suffixes(), errors.T, strict=True))
        for suffix, values in (each | {"": errors}).items():
            metrics[f"rmse{suffix}"].update(values)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        if self.forecast_rmse is not None:
            verdict.notes.append(
                f"A forecast of the latest rows has an rmse of {self.forecast_rmse:.4g}. "
                "The validation figures are for rows between known ones."
            )
        verdict.notes.append(
            f"Model: {described(self.exact, self.inputs, self.scaling)}; {self.law}."
        )
        latest = self.data.latest_rows()
        self.note_rows(verdict, Batch.cat([train, latest]) if latest else train)

        def means(x: Tensor) -> Tensor:
            scaled = self.scaling(x.to(self.device)).to(self.placed)
            return self._predictive(scaled, *self.marginals(scaled)).mean

        rows = resampled(train), resampled(val)
        judge_regression(verdict, *rows, self.schema, means, self.wanted_law == "gaussian")

    def _calibrate(self) -> None:
        super()._calibrate()
        if not self.calibrate:
            return
        train = self.data.split("train")
        assert train.y is not None
        x, y, weight, *_ = self.scaled_rows(train[:_BALANCE_ROWS])
        raw = self._predictive(x, *self.marginals(x)).raw
        if self.law.dof and not is_skewed((y - raw.mean)[:, 0]):  # Outliers would only add noise.
            self.balance.shift.zero_()
        else:
            average = (train.y if train.weight is None else train.y * train.weight[:, None]).mean(0)
            self.balance.fit(raw.mean, y, raw.bias_unit, weight, average)

    def _predictive(self, x: Tensor, mean: Tensor, variance: Tensor) -> Prediction:
        raw = self.law.predictive(x, mean, variance, self.noise, self.variance_scale)
        return Prediction(raw, self.balance)

    def _suffixes(self) -> list[str]:
        targets = self.schema.targets
        return [f"_{target.name}" for target in targets] if len(targets) > 1 else [""]

    def _in_units(self, mean: Tensor, variance: Tensor) -> Normal:
        law = replace(self.law, dof=0.0, spread=None)
        noiseless = law.predictive(
            mean, mean, variance, torch.zeros_like(self.noise), self.variance_scale
        )
        excess = noiseless.mean if law.counts else 0  # Less Poisson's own variance.
        return _normal(noiseless.mean, noiseless.stddev.square() - excess)

    def _keep(self, law: Noise) -> None:
        self.target_scaling.mean[:], self.target_scaling.std[:] = law.centre, law.scale
        self.scatter = self.scatter.new_tensor([law.counts, law.dof, law.knee])
        self.spread = self.spread[:0] if law.spread is None else law.spread.to(self.spread)
        _read_law(self)


def _read_law(model: GPRegression, *_: object) -> None:
    """Keep the law's settings as numbers too, which a step can read without a wait."""
    counts, dof, knee = model.scatter.tolist() or (0, 0.0, 0.0)
    model._law = Noise(counts=bool(counts), dof=dof, knee=knee)


def _normal(mean: Tensor, variance: Tensor) -> Normal:
    return Normal(mean, variance.clamp(min=0).sqrt(), validate_args=False)
