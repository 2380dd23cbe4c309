"""How a regression's targets scatter around f, in a form that the closed form can fit.

Each noise model turns a row into a Gaussian *site*: a target for f and its variance, given an
estimate of f. Refitting to the sites until they settle is iteratively reweighted least squares.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lit_pso.gp.linalg import add_diagonal, cholesky, log_determinant
from lit_pso.gp.outliers import robust_std
from lit_pso.gp.predictive import Continuous, Counts, unwarp, warp

LEAST_GAIN = 4.0  # In nats, over all rows.
_BUMPS, _REACH, _WIDEST = 9, 2.4, 40
_BULK = 3.0  # Under heavy tails, a standardised target beyond this may be an outlier.
_RIDGES = 0.5, 3.0, 20.0
_LIGHT_TAILS, _HEAVY_TAILS = 10.0, (6.0, 3.0)


@dataclass(frozen=True)
class Noise:
    """The distribution of y given f. With no arguments it is Gaussian, on y as it is.

    Attributes:
        centre: What f is shifted by, on its way to the warped target or to a count's logarithm.
        scale: What it is scaled by before that.
        counts: Whether y is negative binomial. The noise variance is then its dispersion.
        dof: The degrees of freedom of Student-t noise, or 0 for Gaussian.
        knee: That of a positive target's `warp`, or 0 for none.
        spread: The weights of the noise's log-variance on bumps along f and each input, if any.
    """

    centre: Tensor | float = 0.0
    scale: Tensor | float = 1.0
    counts: bool = False
    dof: float = 0.0
    knee: float = 0.0
    spread: Tensor | None = None

    @property
    def iterations(self) -> int:
        """How often to refit to the sites, from a start that knows nothing."""
        return 8 if self.dof else 5 if self.counts else 1 if self.spread is None else 2

    def standardising(self, y: Tensor) -> Self:
        """A copy with the centre and scale under which f is near one for (N, C) targets."""
        if self.counts:
            return replace(self, centre=(y.mean(0) + 1e-3).log(), scale=torch.ones_like(y[0]))
        std, mean = torch.std_mean(warp(y, self.knee), 0, correction=0)
        if self.dof:
            std = robust_std(y - (mean := y.quantile(0.5, dim=0)))
        return replace(self, centre=mean, scale=std.where(std > 0, 1.0))

    def in_units(self, f: Tensor) -> Tensor:
        """The typical y at f."""
        t = f * self.scale + self.centre
        return t.exp() if self.counts else unwarp(t, self.knee)

    def targets(self, y: Tensor) -> Tensor:
        """The values of f that y stands for."""
        t = (y + 0.5).log() if self.counts else warp(y, self.knee)
        return (t - self.centre) / self.scale

    def bulk_targets(self, y: Tensor) -> Tensor:
        """The same for starting values and spectra, which no outlier may decide."""
        return self.targets(y).clamp(-_BULK, _BULK) if self.dof else self.targets(y)

    def sites(self, x: Tensor, y: Tensor, f: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's target and variance. Of the gradients, only that by the noise is kept."""
        targets = self.targets(y).to(x)
        if self.counts:
            # Among overdispersed counts a zero says little, and a start far too low overshoots.
            f = ((targets / 2).maximum(-1 / noise) if f is None else f).detach().clamp(-12, 12)
            mean = self.in_units(f).to(x)
            return f + (y.to(x) / mean - 1).clamp(max=100), 1 / mean + noise
        if f is None:
            return targets, noise + (targets - self.bulk_targets(y).to(x)).square()
        variance = noise * self.factor(x, f.detach())
        if self.dof:
            squares = ((targets - f).square() / variance).detach()
            variance = variance * (self.dof + squares) / (self.dof + 1)
        return targets, variance

    def factor(self, x: Tensor, f: Tensor) -> Tensor:
        """The noise variance at each row, relative to the usual one."""
        if self.spread is None:
            return torch.ones_like(f)
        return (_bumps(x, f) @ self.spread.to(x)).clamp(-9, 9).exp()[:, None]

    def predictive(
        self, x: Tensor, mean: Tensor, variance: Tensor, noise: Tensor, widening: Tensor | float = 1
    ) -> Continuous | Counts:
        """The distribution of y at rows where f has these (N, C) marginals."""
        unit, noise = widening * self.scale**2, noise * self.factor(x, mean)
        moments = mean.double() * self.scale + self.centre, variance.clamp(min=0).double() * unit
        if self.counts:
            return Counts(*moments, noise.double() * unit)
        return Continuous(*moments, noise.double() * unit, self.dof, self.knee)

    def varying(
        self, x: Tensor, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor
    ) -> tuple[Self, float]:
        """The model with a `spread` fitted to held-out marginals, and the nats that choice costs.

        Fisher scoring finds the weights under each of a few ridges, and Laplace's estimate of the
        evidence picks one. The errors count as Student-t's, so that a few cannot decide it.
        """
        bumps, squares = _bumps(x, mean).double(), (self.targets(y) - mean)[:, 0].square()
        dof, found = min(self.dof or _LIGHT_TAILS, _LIGHT_TAILS), []
        squares = squares if self.dof else squares * dof / (dof - 2)
        for ridge in _RIDGES:
            weights = bumps.new_zeros(bumps.shape[1])
            for _ in range(10):
                own = noise * (bumps @ weights).clamp(-9, 9).exp()
                share, z2 = own / (total := own + variance[:, 0]), squares / total
                slope = bumps.T @ (share * ((dof + 1) * z2 / (dof + z2) - 1) / 2) - ridge * weights
                information = (bumps.T * share.square()) @ bumps * dof / (2 * dof + 6)
                factor = cholesky(add_diagonal(information / ridge, 1.0))
                step = torch.cholesky_solve(slope[:, None], factor)[:, 0] / ridge
                weights = weights + step / (bumps @ step).abs().max().clamp_min(1)
            model = replace(self, spread=weights)
            price = float(ridge * weights.square().sum() + log_determinant(factor)) / 2
            fit = float(model.predictive(x, mean, variance, noise).log_prob(y).sum())
            found.append((fit - price if math.isfinite(fit) else -math.inf, price, model))
        _, price, model = max(found, key=lambda entry: entry[0])
        return model, price

    def refitted(
        self, x: Tensor, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor, tails: bool
    ) -> Self:
        """A copy with the `spread`, and perhaps the heavier `tails`, that held-out errors pay for.

        This is for a finished model: it changes the intervals, and leaves f as it is.
        """

        def fit(model: Self) -> float:
            return float(model.predictive(x, mean, variance, noise).log_prob(y).nan_to_num().sum())

        toll = least_gain(len(x))  # For each thing that the model gains.
        options = [(fit(self) + toll * (self.spread is None), self)]
        for dof in (self.dof, *_HEAVY_TAILS * (tails and not self.dof and not self.knee)):
            model, price = replace(self, dof=dof).varying(x, y, mean, variance, noise)
            options.append((fit(model) - price - toll * (dof != self.dof), model))
        return max(options, key=lambda option: option[0])[1]

    def __str__(self) -> str:
        if self.counts:
            return "counts, negative binomial around exp(f)"
        student = f"Student-t noise with {self.dof:g} degrees of freedom"
        tails = student if self.dof else "Gaussian noise"
        varying = " that varies with the inputs" * (self.spread is not None)
        return tails + varying + ", on a warped positive target" * bool(self.knee)


def least_gain(rows: int, each: float = 0.01) -> float:
    """The nats by which a richer noise model must beat a plainer one, on so many held-out rows."""
    return LEAST_GAIN + each * rows


def _bumps(x: Tensor, f: Tensor) -> Tensor:
    """A constant, a slope and Gaussian bumps along f and along each input, unless they are many."""
    axes = torch.cat([f.to(x), x], 1) if x.shape[1] <= _WIDEST else f.to(x)
    axes = axes.clamp(-_REACH - 1, _REACH + 1)[..., None]
    centres = torch.linspace(-_REACH, _REACH, _BUMPS, dtype=x.dtype, device=x.device)
    each = torch.cat(
        [axes, (-((axes - centres) * (_BUMPS - 1) / (2 * _REACH)).square() / 2).exp()], 2
    )
    # Together the inputs may vary the noise about as much as f alone does.
    inputs = each[:, 1:].flatten(1) / math.sqrt(x.shape[1])
    return torch.cat([3 * torch.ones_like(each[:, 0, :1]), each[:, 0], inputs], 1)
