"""A Bayesian neural network with a prior over functions."""

import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Normal
from torchmetrics import Metric

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.optim import descend
from lit_pso.core.seeding import generator
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.scaling import InputScaling
from lit_pso.gp.balance import Balance
from lit_pso.gp.calibration import variance_scale
from lit_pso.gp.objectives import gaussian_log_density
from lit_pso.gp.replicates import first_copies, has_replicates
from lit_pso.metrics import RMSE, IntervalCoverage, LogLikelihood
from lit_pso.modules.base import BaseModule
from lit_pso.modules.judging import judge_regression
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import BayesianNet
from lit_pso.priors import FunctionPrior, GPPrior
from lit_pso.score import kl_surrogate
from lit_pso.score.surrogates import FewSamplesWarning

_PRIOR_ROWS, _CALIBRATION_ROWS = 256, 2048
_PREDICTION_DRAWS, _PREDICTION_ROWS = 256, 128
_FIRST_JITTER = 0.3
_LEAST_NOISE = 1e-6


class FunctionalBNN(BaseModule):
    """y = f(x) + Gaussian noise, where f is a network with random weights (Sun et al., 2019).

    It maximises the log-likelihood less KL(q(f_X) || p(f_X)), where X is the batch and some random
    measurement points. SSGE gives the gradient of q's entropy, and of an implicit prior's term.

    Args:
        prior: Makes the prior over functions, given the number of inputs.
        net: Makes the network, given the number of inputs.
        steps: The network's gradient steps.
        lr: Their peak learning rate.
        functions: Functions drawn in a step, on each device.
        measurement_points: Random points in a step.
        margin: They are uniform on the box around the data, widened on each side by this share of
            its width. The prior holds only that far.
        jitter: The standard deviation of the noise on the function values, in the target's. It
            keeps the KL finite, and starts larger.
        prior_steps: Gradient steps on a GP prior's evidence, which set its kernel and the noise.
            The noise is then learnt with the network, unless a batch holds all the rows.

    Attributes:
        variance_scale: A factor on the predictions' variance, fitted on validation rows.
    """

    adjustable = frozenset(
        {"steps", "lr", "functions", "measurement_points", "margin", "jitter", "lr_scheduler"}
    )
    batch_keys = "x", "target"
    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "RMSE": ["val/rmse"]},
        "Calibration": {"coverage of the 95% interval": ["val/coverage"]},
        "Training": {"noise": ["train/noise"]},
    }
    needs_full_precision = True
    lr: float
    box: Tensor
    variance_scale: Tensor

    def __init__(
        self,
        prior: Callable[[int], FunctionPrior] = GPPrior,
        net: Callable[[int], BayesianNet] = BayesianNet,
        steps: int = 1500,
        lr: float = 0.03,
        functions: int = 100,
        measurement_points: int = 40,
        margin: float = 0.25,
        jitter: float = 0.01,
        prior_steps: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(steps=steps, lr=lr, measurement_points=measurement_points, jitter=jitter)
        if functions < 2:
            raise UserError(f"functions is {functions}, but their entropy needs two or more.")
        self._make_prior, self._make_net = as_factory(prior), as_factory(net)
        self.steps, self.lr, self.prior_steps = steps, lr, prior_steps
        self.functions, self.measurement_points = functions, measurement_points
        self.margin, self.jitter = margin, jitter

    def build(self, schema: Schema) -> None:
        if len(schema.targets) != 1 or schema.targets[0].categories:
            raise UserError(
                "A functional BNN needs one numeric target. Use datamodules.RegressionTable with "
                "--data.target, or load batches of (x, y)."
            )
        self.input_scaling, self.target_scaling = InputScaling(schema.features), Standardiser(1)
        self.prior, self.net = self._make_prior(schema.features), self._make_net(schema.features)
        self._prior_names = [name for name, p in self.prior.named_parameters() if p.requires_grad]
        self.prior.requires_grad_(False)  # The warm start fits it.
        self.balance = Balance()
        self.log_noise = nn.Parameter(torch.tensor(math.log(0.05), dtype=torch.float64))
        self.register_buffer("variance_scale", torch.ones((), dtype=torch.float64))
        self.register_buffer("box", torch.zeros(2, schema.features, dtype=torch.float64))

    def initialise(self, train: Batch) -> None:
        assert train.y is not None
        self.input_scaling.fit(train.x)
        self.target_scaling.fit(train.y)
        self.balance.start(train.y)
        self.box.copy_(torch.stack(self.scaled(train)[0].aminmax(dim=0)))

    @property
    def noise(self) -> Tensor:
        """The variance of the noise, in standardised units."""
        return self.log_noise.exp() + _LEAST_NOISE

    def sample_posterior(self, x: Tensor | ArrayLike, count: int = _PREDICTION_DRAWS) -> Tensor:
        """The (count, N) values of f at N rows. Every call draws the same functions."""
        require_positive(count=count)
        x = self.rows(x).reshape(-1, self.schema.features)
        noise = torch.randn(count, self.net.size, generator=generator("functions"), device="cpu")
        noise = noise.to(self.net.mean)
        blocks = self.input_scaling(x).to(noise).split(_PREDICTION_ROWS)
        return self.target_scaling.inverse(torch.cat([self.net(z, noise) for z in blocks], 1))

    def latent(self, x: Tensor | ArrayLike) -> Normal:
        """The (N,) mean and spread of f, without the noise, in the data's units."""
        values = self.sample_posterior(x)
        return Normal(values.mean(0), (values - values.mean(0)).square().mean(0).sqrt(), False)

    def forward(self, x: Tensor | ArrayLike) -> Normal:
        """The (N,) prediction, noise included, in the data's units."""
        return self._with_noise(self.latent(x))

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        latent = self.latent(x)
        noisy = self._with_noise(latent)
        return {"mean": noisy.mean, "std": noisy.stddev, "latent_std": latent.stddev}

    def scaled(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """The standardised (N, d) inputs and (N,) targets of some rows, on the model's device."""
        rows = rows.to(self.device)
        return self.input_scaling(rows.x), self.target_scaling(rows.y)[:, 0]

    def warm_start(self, train: Batch, val: Batch) -> None:
        """Fit a GP prior's kernel, and the noise, by their evidence."""
        prior = self.prior
        if not isinstance(prior, GPPrior) or not self.prior_steps:
            return
        replicated = has_replicates(*self.scaled(train[:_CALIBRATION_ROWS]))
        prior.start(*self.scaled(train[:_PRIOR_ROWS]), self.noise)

        def negative_evidence() -> Tensor:
            x, y = self.scaled(train[torch.randperm(len(train), device="cpu")[:_PRIOR_ROWS]])
            covariance = prior.covariance(x, self.noise)[None]
            mask = None if replicated else first_copies(x, y)
            return -gaussian_log_density(covariance, y[None, :, None], mask)

        named = {name: prior.get_parameter(name) for name in self._prior_names}
        # A step as long as the others' would throw a period off its narrow peak.
        groups = [
            {"params": [parameter], "lr": 0.002 if "period" in name else 0.1}
            for name, parameter in (named | {"noise": self.log_noise}).items()
        ]
        descend("prior", negative_evidence, torch.optim.Adam(groups, fused=True), self.prior_steps)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # The evidence's noise suits the exact posterior, which is the aim only if X has all rows.
        exact = isinstance(self.prior, GPPrior) and self.prior_steps > 0
        exact &= self.data.train_rows <= self.data.batch_size
        x, y = self.scaled(self.data.split("train") if exact else batch)
        with self.guard(self.device):
            noise = self.noise.lerp(self.noise.detach(), float(exact))
            values, kl = self._functions_and_kl(x)
            fit = Normal(values, noise.sqrt(), validate_args=False).log_prob(y).mean()
        self.report({"log_likelihood": fit.detach(), "noise": noise.detach()})
        return kl / self.data.train_rows - fit

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.lr, betas=(0.9, 0.99), fused=True)

    def make_metrics(self) -> dict[str, Metric]:
        return {"log_likelihood": LogLikelihood(), "rmse": RMSE(), "coverage": IntervalCoverage()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        assert batch.y is not None
        predicted, y = self(batch.x), batch.y[:, 0]
        metrics["log_likelihood"].update(predicted.log_prob(y))
        metrics["rmse"].update(y - predicted.mean)
        metrics["coverage"].update(y - predicted.mean, predicted.stddev)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_regression(verdict, train, val, self.schema, lambda x: self(x).mean)

    def _with_noise(self, latent: Normal) -> Normal:
        variance = latent.variance + self.noise * self.target_scaling.std.square()
        std = (self.variance_scale * variance).sqrt()
        return Normal(self.balance(latent.mean), std, validate_args=False)

    def calibrate(self, val: Batch) -> None:
        held_out = val[:_CALIBRATION_ROWS].to(self.device)
        assert held_out.y is not None
        train = self.data.split("train")
        assert train.y is not None
        x, y = (part[:_CALIBRATION_ROWS].to(self.device) for part in (train.x, train.y))
        self.balance.start(train.y)
        self.balance.fit(self.latent(x).mean[:, None], y, average=train.y.mean(0))
        self.variance_scale.fill_(1)
        predicted = self(held_out.x)
        errors = held_out.y[:, 0] - predicted.mean
        self.variance_scale.copy_(variance_scale(errors, predicted.variance))

    def _functions_and_kl(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draws of f at x, and a surrogate of the KL there and at random measurement points."""
        # Against a narrow jitter the first steps would only chase the prior's stiffest parts.
        early = max(0, 1 - 2 * self.steps_done / self.progress.steps)
        jitter = x.new_full((), self.jitter * max(1, _FIRST_JITTER / self.jitter) ** early)
        low, high = self.box
        shares = x.new_empty(self.measurement_points, len(low))
        shares.uniform_(-self.margin, 1 + self.margin)
        points = torch.cat([x, low + (high - low) * shares])
        noise = self.net.mean.new_empty(self.functions, self.net.size).normal_()
        values = self.net(points.to(noise), noise).double()
        blurred = values + jitter * torch.randn_like(values)
        # Function values vary in far fewer directions than there are points.
        with warnings.catch_warnings(action="ignore", category=FewSamplesWarning):
            kl = kl_surrogate(blurred, self.prior.marginal(points, jitter))
        return values[:, : len(x)], kl
