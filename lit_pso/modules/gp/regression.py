"""GP regression."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, get_args

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Normal
from torchmetrics import Metric

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.weighting import resampled
from lit_pso.gp.balance import Balance
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.calibration import likeliest_scale, variance_scale
from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.frozen import FrozenRegression
from lit_pso.gp.noise import Noise
from lit_pso.gp.noise_search import Likelihood
from lit_pso.gp.outliers import is_skewed
from lit_pso.gp.passes import Pass
from lit_pso.gp.predictive import Prediction
from lit_pso.metrics import RMSE, LogLikelihood, RowMean
from lit_pso.modules.gp import series
from lit_pso.modules.gp.columns import described
from lit_pso.modules.gp.reporting import TRAINING_CHARTS
from lit_pso.modules.gp.start import privacy_notes
from lit_pso.modules.gp.table import HELD_OUT_ROWS, GPModule
from lit_pso.modules.judging import judge_regression
from lit_pso.modules.verdict import Verdict

_BALANCE_ROWS = 2048
_NOISE_ROWS = 400  # The validation rows that it takes to refit a varying noise.


class GPRegression(GPModule):
    """y scattered around f(x), with f a SOLVE-GP. Several targets share a kernel and its points.

    The `training_step` is that of `GPModule` in `table.py`, and calls `elbo` below.

    Args:
        tighter: Take gradient steps on the tighter bound, not on the usual ELBO.
        likelihood: How y scatters. By default the fit chooses. Several targets are Gaussian.

    Attributes:
        variance_scale: The calibration's factor on each target's variances.
        unrefitted: The noise's degrees of freedom and `spread`, before validation rows refit them.
        forecast_rmse: After a fit to a series, the error of a forecast of its latest rows.
    """

    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "RMSE": ["val/rmse"]},
        "Calibration": {"coverage of the 95% interval": ["val/coverage"]},
        "Training": TRAINING_CHARTS,
    }
    batch_keys = "x", "target"
    takes_weights = True
    variance_scale: Tensor
    scatter: Tensor
    spread: Tensor
    unrefitted: Tensor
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
        if likelihood != "gaussian" and not self.hyper_steps:
            raise UserError("With hyper_steps at 0, set the likelihood to gaussian.")
        self.tighter, self.likelihood, self._scatter = tighter, likelihood, Noise()
        self.register_load_state_dict_post_hook(_read_scatter)

    def build(self, schema: Schema) -> None:
        if not schema.targets or schema.targets[0].categories:
            raise UserError(
                "Regression needs numbers to predict. Use datamodules.RegressionTable, give "
                "TensorData a floating-point y, or load batches of (x, y)."
            )
        count = len(schema.targets)
        if count > 1 and self.likelihood not in ("auto", "gaussian"):
            raise UserError(f"--model.likelihood {self.likelihood} takes one target, not {count}.")
        self.wanted_likelihood = "gaussian" if count > 1 else self.likelihood
        self.build_gp(schema, outputs=count, noises=count)
        for name in "scatter", "spread", "unrefitted":
            register_optional(self, name)
        self.target_scaling, self.balance = Standardiser(count), Balance()
        self.register_buffer("variance_scale", torch.ones(count, dtype=torch.float64))

    def initialise(self, train: Batch) -> None:
        assert train.y is not None
        self.target_scaling.fit(train.y)
        self.balance.start(train.y)
        super().initialise(train)

    def start(self) -> None:
        """A later fit undoes the refit of the noise, and its targets may have another sign."""
        y, own = self.data.split("train").y, self._before_refit()
        assert y is not None
        if (own.counts and (y < 0).any()) or (own.knee and (y <= 0).any()):
            raise UserError(f"The model has {own}, which rules out {y.min():g}. Fit a new one.")
        self._keep(own)
        self.unrefitted, self.forecast_rmse = self.unrefitted[:0], None
        self.balance.start(y)
        series.stop_walk(self)
        super().start()

    @property
    def noise_model(self) -> Noise:
        scaling, spread = self.target_scaling, self.spread if len(self.spread) else None
        return replace(self._scatter, centre=scaling.mean, scale=scaling.std, spread=spread)

    def adopt(self, model: Exact) -> None:
        super().adopt(model)
        self._keep(model.noise_model)

    def predictive(self, x: Tensor | ArrayLike) -> Prediction:
        """The distribution of each (row, target): its mean, stddev, log_prob, cdf and icdf."""
        scaled = self.scaled(x)
        return self._predictive(scaled, *self.marginals(scaled))

    def forward(self, x: Tensor | ArrayLike) -> Normal:
        """The Gaussian with the moments of `predictive`, noise included, in the data's units."""
        predicted = self.predictive(x)
        return Normal(predicted.mean, predicted.stddev, validate_args=False)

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
        return self.noise_model.in_units(mean + (draws - mean) * self.variance_scale.sqrt())

    def sample_prior(self, x: Tensor | ArrayLike, count: int, terms: int | None = None) -> Tensor:
        """Draws of the fitted prior at N rows, with shape (count, N, targets).

        They are sums of `terms` eigenfunctions of the kernel, estimated on the inducing points.
        """
        require_positive(count=count, terms=terms)
        x, support = self.scaled(x), self.gp.variational_strategy.inducing_points
        targets = len(self.schema.targets)
        draws = gp.sample_prior(self.gp.covar_module, support, count * targets, terms)(x)
        draws = draws.reshape(count, targets, len(x)) + self.gp.mean_module(x)
        return self.noise_model.in_units(draws.mT)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        marginals = self.marginals(scaled := self.scaled(x))
        predicted = self._predictive(scaled, *marginals)
        columns = {
            "mean": predicted.mean,
            "std": predicted.stddev,
            "latent_std": self._in_units(*marginals).stddev,
            "lower": predicted.icdf(0.025),
            "upper": predicted.icdf(0.975),
        }
        return {
            name + suffix: values[:, index]
            for index, suffix in enumerate(self._suffixes())
            for name, values in columns.items()
        }

    def regression_targets(self, y: Tensor) -> Tensor:
        """The values of f that targets stand for."""
        return self.noise_model.targets(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        targets, noise = self.regression_targets(y).to(x), self.noise
        if self.noise_model.iterations > 1:
            targets, variance = self.noise_model.sites(x, y, self.marginals(x)[0], noise.detach())
            noise = variance.T
        return gp.gaussian_elbo(self.gp, x, targets, noise, rows, self.tighter)

    def calibrated_score(self, held_out: Rows) -> float:
        x, y, noise_model = held_out.x, held_out.y, self.noise_model
        (mean, variance), noise = self.marginals(x), held_out.noise(self.noise)

        def log_probs(scale: Tensor | float) -> Tensor:
            return noise_model.predictive(x, mean, variance, noise, scale).log_prob(y)

        if self.calibrates:
            if noise_model.dof or noise_model.counts:
                scale = likeliest_scale(log_probs)
            else:
                expected = variance + noise * noise_model.factor(x, mean)
                scale = variance_scale(noise_model.targets(y) - mean, expected)
            self.variance_scale.copy_(scale)
            self._balance(self.data.split("train"))
        return float(log_probs(self.variance_scale).sum(1).mean())

    def finish(self, train: Batch, val: Batch) -> None:
        held_out = self.prepared(val[:HELD_OUT_ROWS]).once()
        # Minibatches leave q noisy, and one more pass gives the best q for the new points.
        if passed := bool(self.steps) and self.closed_form and len(train) == self.data.train_rows:
            self.new_pass().over(self.batches(train)).solve()
        if self._refit_noise(held_out) or passed:
            self.calibrated_score(held_out)
        series.start_walk(self, train)
        if latest := series.latest_rows(self):
            iterations = self._before_refit().iterations
            self.forecast_rmse = series.catch_up(self, train, latest, iterations)

    def on_test_start(self) -> None:
        """A series is tested on a forecast, so q forgets its latest rows for the while."""
        if self.is_built and series.latest_rows(self):
            self._informed = series.forget_latest(self)

    def on_test_end(self) -> None:
        if informed := vars(self).pop("_informed", None):
            self.gp.load_state_dict(informed)

    def exportable(self) -> nn.Module:
        """A plain module from rows to (mean, variance), for `torch.export` and `torch.func`."""
        parts = self.noise_model, self.noise, self.variance_scale, self.balance
        return FrozenRegression(self.scaling, self.gp, *parts)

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
        kernel = described(self.gp.covar_module, self.inputs, self.scaling)
        verdict.notes.append(f"Model: {kernel}; {self.noise_model}.")
        latest = series.latest_rows(self)
        verdict.notes += privacy_notes(self, Batch.cat([train, latest]) if latest else train)

        def means(features: Tensor) -> Tensor:
            x = self.scaled_features(features)
            return self._predictive(x, *self.marginals(x)).mean

        rows = resampled(self.features(train)), resampled(self.features(val))
        judge_regression(verdict, *rows, self.schema, means, self.wanted_likelihood == "gaussian")

    def new_pass(self) -> Pass:
        """The noise that validation rows refit moves only the intervals, and never q."""
        return Pass(self.gp, self._before_refit(), self.noise)

    def _before_refit(self) -> Noise:
        if not len(self.unrefitted):
            return self.noise_model
        dof, spread = float(self.unrefitted[0]), self.unrefitted[1:]
        return replace(self.noise_model, dof=dof, spread=spread if len(spread) else None)

    def _refit_noise(self, held_out: Rows) -> bool:
        """Refit the noise's spread and tails, as the whole model's errors are not a subset's."""
        x, y, before = held_out.x, held_out.y, self.noise_model
        is_free = self.wanted_likelihood == "auto"
        may_vary = (is_free and not before.counts) or before.spread is not None
        if not may_vary or held_out.weight is not None or len(x) < _NOISE_ROWS:
            return False
        # Heavy tails would gain by narrowing onto a spike of zeros, and lose the spread.
        tails = is_free and bool((y == 0).double().mean() < 0.1)
        self.unrefitted = torch.cat([self.spread.new_tensor([before.dof]), self.spread])
        self._keep(before.refitted(x, y, *self.marginals(x), self.noise, tails))
        return True

    def _balance(self, train: Batch) -> None:
        assert train.y is not None
        rows = self.prepared(train[:_BALANCE_ROWS])
        raw = self._predictive(rows.x, *self.marginals(rows.x)).raw
        if self._before_refit().dof and not is_skewed((rows.y - raw.mean)[:, 0]):
            self.balance.shift.zero_()  # Outliers would only add noise.
            return
        y = train.y if train.weight is None else train.y * train.weight[:, None]
        average = y.mean(0) if len(train) > _BALANCE_ROWS else None
        self.balance.fit(raw.mean, rows.y, raw.bias_unit, rows.weight, average)

    def _predictive(self, x: Tensor, mean: Tensor, variance: Tensor) -> Prediction:
        raw = self.noise_model.predictive(x, mean, variance, self.noise, self.variance_scale)
        return Prediction(raw, self.balance)

    def _suffixes(self) -> list[str]:
        targets = self.schema.targets
        return [f"_{target.name}" for target in targets] if len(targets) > 1 else [""]

    def _in_units(self, mean: Tensor, variance: Tensor) -> Normal:
        plain = replace(self.noise_model, dof=0.0, spread=None)
        f = plain.predictive(
            mean, mean, variance, torch.zeros_like(self.noise), self.variance_scale
        )
        excess = f.mean if plain.counts else 0  # Less Poisson's own variance.
        return _normal(f.mean, f.stddev.square() - excess)

    def _keep(self, own: Noise) -> None:
        self.target_scaling.mean[:], self.target_scaling.std[:] = own.centre, own.scale
        self.scatter = self.scatter.new_tensor([own.counts, own.dof, own.knee])
        self.spread = self.spread[:0] if own.spread is None else own.spread.to(self.spread)
        _read_scatter(self)


def _read_scatter(model: GPRegression, *_: object) -> None:
    """Keep the noise model's settings as numbers too, which a step can read without a wait."""
    counts, dof, knee = model.scatter.tolist() or (0, 0.0, 0.0)
    model._scatter = Noise(counts=bool(counts), dof=dof, knee=knee)
    if model._before_refit().iterations > 1:  # The ELBO of reweighted rows has no gradient by it.
        model.log_noise.requires_grad_(False)


def _normal(mean: Tensor, variance: Tensor) -> Normal:
    return Normal(mean, variance.clamp(min=0).sqrt(), validate_args=False)
