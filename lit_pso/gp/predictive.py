"""Predictive distributions of a regression's target, in the data's units."""

import functools
import math
from dataclasses import dataclass

import torch
from numpy.polynomial.hermite_e import hermegauss
from scipy import stats
from torch import Tensor
from torch.distributions import NegativeBinomial, StudentT
from torch.nn.functional import softplus

from lit_pso.gp.balance import Balance

_NODES, _WEIGHTS = (torch.from_numpy(part) for part in hermegauss(24))


def warp(y: Tensor, knee: float) -> Tensor:
    """log(exp(y / knee) - 1): a logarithm well below the knee, and linear above. 0 is no warp."""
    if not knee:
        return y
    y = (y / knee).clamp_min(1e-30)
    return y + (-(-y).expm1()).log()


def unwarp(t: Tensor, knee: float) -> Tensor:
    """The inverse of `warp`."""
    return knee * softplus(t) if knee else t


@functools.lru_cache(32)
@torch.inference_mode(False)  # The cached tensors must serve later calls that take gradients.
def student_scales(dof: float) -> tuple[Tensor, Tensor]:
    """Student's t as a mixture of Gaussians: their variances and log-weights. 0 is a Gaussian."""
    with torch.device("cpu"):
        if not dof:
            return torch.ones(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
        logs = torch.linspace(-3, min(14, 2 + 24 / dof), 32, dtype=torch.float64)
    return logs.exp(), (-dof / 2 * (logs + (-logs).exp())).log_softmax(0)


@dataclass(frozen=True)
class Continuous:
    """A target y with warp(y) = f + noise, for a Gaussian f and Gaussian or Student-t noise.

    Attributes:
        centre: The mean of f.
        variance: That of f.
        noise: The square of the noise's scale.
        dof: The noise's degrees of freedom, or 0 for a Gaussian.
        knee: That of the warp.

    Example:
        >>> predicted = Continuous(torch.zeros(1), torch.zeros(1), torch.ones(1), dof=4)
        >>> predicted.icdf(0.975).round(decimals=2)
        tensor([2.7800])
    """

    centre: Tensor
    variance: Tensor
    noise: Tensor
    dof: float = 0.0
    knee: float = 0.0

    @property
    def mean(self) -> Tensor:
        return self._warped_moments()[0] if self.knee else self.centre

    @property
    def stddev(self) -> Tensor:
        if self.knee:
            return self._warped_moments()[1].sqrt()
        scales, log_weights = self._mixture()
        return (scales.square() * log_weights.exp()).sum(-1).sqrt()

    @property
    def bias_unit(self) -> Tensor:
        """What a bias of the mean is proportional to, should the noise have another shape."""
        return self.mean if self.knee else self.noise.sqrt()

    def log_prob(self, y: Tensor) -> Tensor:
        """The log-density."""
        scales, log_weights = self._mixture()
        errors = ((t := warp(y, self.knee)) - self.centre)[..., None] / scales
        each = log_weights - errors.square() / 2 - (scales * math.sqrt(2 * math.pi)).log()
        mixed = each.logsumexp(-1)
        if self.dof:  # The mixture's tails end with its widest Gaussian, and Student's go on.
            tails = StudentT(self.dof, self.centre, self.noise.sqrt(), validate_args=False)
            mixed = mixed.maximum(tails.log_prob(t)).where(errors[..., -1].abs() > 2, mixed)
        return mixed + (softplus(-t) - math.log(self.knee) if self.knee else 0)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of no more than y."""
        return self._below(warp(y, self.knee) - self.centre)

    def icdf(self, level: float) -> Tensor:
        """The quantile, by bisection where the noise is Student-t."""
        low, high = (stats.norm.ppf(level) * s for s in self._mixture()[0].aminmax(dim=-1))
        low, high = low.minimum(high), low.maximum(high)
        for _ in range(40 if self.dof else 0):
            short = self._below(middle := (low + high) / 2) < level
            low, high = middle.where(short, low), high.where(short, middle)
        return unwarp(self.centre + high, self.knee)

    def _mixture(self) -> tuple[Tensor, Tensor]:
        factors, log_weights = (part.to(self.centre) for part in student_scales(self.dof))
        return (self.variance[..., None] + self.noise[..., None] * factors).sqrt(), log_weights

    def _below(self, error: Tensor) -> Tensor:
        scales, log_weights = self._mixture()
        return (torch.special.ndtr(error[..., None] / scales) * log_weights.exp()).sum(-1)

    def _warped_moments(self) -> tuple[Tensor, Tensor]:
        scale = (self.variance + self.noise).sqrt()
        weights = (_WEIGHTS / _WEIGHTS.sum()).to(self.centre)
        values = unwarp(self.centre[..., None] + scale[..., None] * _NODES.to(scale), self.knee)
        mean = values @ weights
        return mean, (values - mean[..., None]).square() @ weights


@dataclass(frozen=True)
class Counts:
    """The negative binomial with the moments of y, whose mean is exp(f) for a Gaussian f.

    Attributes:
        centre: The mean of f.
        variance: That of f.
        noise: The dispersion a, in Var(y | f) = exp(f) + a exp(2 f). 0 is Poisson's.
    """

    centre: Tensor
    variance: Tensor
    noise: Tensor

    @property
    def mean(self) -> Tensor:
        return (self.centre + self.variance / 2).clamp(-40, 40).exp()

    @property
    def stddev(self) -> Tensor:
        return (self.mean + self._dispersion * self.mean.square()).sqrt()

    @property
    def bias_unit(self) -> Tensor:
        """What a bias of the mean is proportional to, should the counts have another shape."""
        return self.mean

    def log_prob(self, y: Tensor) -> Tensor:
        """The logarithm of the mass."""
        logits = (self._dispersion * self.mean).log()
        counts = NegativeBinomial(1 / self._dispersion, logits=logits, validate_args=False)
        return counts.log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of no more than y."""
        return self.centre.new_tensor(stats.nbinom.cdf(y.numpy(force=True), *self._arguments()))

    def icdf(self, level: float) -> Tensor:
        """The least count that has so much probability at or below it."""
        return self.centre.new_tensor(stats.nbinom.ppf(level, *self._arguments()))

    @property
    def _dispersion(self) -> Tensor:
        return ((1 + self.noise) * self.variance.clamp(max=20).exp() - 1).clamp_min(1e-8)

    def _arguments(self) -> list[object]:
        size, chance = 1 / self._dispersion, 1 / (1 + self._dispersion * self.mean)
        return [size.numpy(force=True), chance.numpy(force=True)]


@dataclass(frozen=True)
class Prediction:
    """A predictive distribution whose mean is balanced, and whose quantiles respect the floor.

    Attributes:
        raw: The distribution that the likelihood gives.
        balance: The model's.
    """

    raw: Continuous | Counts
    balance: Balance

    @property
    def mean(self) -> Tensor:
        return self.balance(self.raw.mean, self.raw.bias_unit)

    @property
    def stddev(self) -> Tensor:
        return self.raw.stddev

    def log_prob(self, y: Tensor) -> Tensor:
        """The likelihood's log-density, or the logarithm of a count's mass."""
        return self.raw.log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of no more than y."""
        return self.raw.cdf(y) * (self.balance.bounded(y) == y)

    def icdf(self, level: float) -> Tensor:
        """The quantile."""
        return self.balance.bounded(self.raw.icdf(level))
