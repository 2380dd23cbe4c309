"""The log-ratio of two Gaussians, in closed form, for a surface to start from."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from lit_pso.core.precision import without_autocast


class Moments(NamedTuple):
    """The (2, d) means and (2, d, d) covariances of an up and a down Gaussian."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, up: Tensor, down: Tensor, used: Tensor, weights: Sequence[Tensor]) -> Self:
        """Those of two standardised samples, in which columns outside the mask `used` are zero.

        Each side's `weights` sum to its effective number of rows.
        """
        sides = [side.double() * used for side in (up, down)]
        rows, means, covariances = [w.sum().clamp_min(1) for w in weights], [], []
        for x, weight, count in zip(sides, weights, rows, strict=True):
            means.append(mean := weight @ x / count)
            covariances.append((x - mean).T * weight @ (x - mean) / count)
        # The ridge is the same on both sides, so a direction in which neither varies cancels.
        ridge = torch.eye(len(used), device=up.device).double() / torch.minimum(*rows)
        return cls(torch.stack(means), torch.stack(covariances) + ridge)

    def pooled(self, share: float) -> Self:
        """With each covariance moved a share of the way to the mean of the two."""
        return self._replace(covariance=self.covariance.lerp(self.covariance.mean(0), share))

    def decorrelated(self, share: float) -> Self:
        """With a share of each correlation taken away."""
        diagonal = self.covariance.diagonal(dim1=1, dim2=2).diag_embed()
        return self._replace(covariance=self.covariance.lerp(diagonal, share))

    def log_densities(self) -> Tensor:
        """Two matrices A for which [x, 1] A [x, 1]' is the log-density."""
        eye = torch.ones_like(self.mean).diag_embed()
        centring = torch.cat([eye, -self.mean[..., None]], 2)
        form = centring.mT @ torch.linalg.solve(self.covariance, centring)
        form[:, -1, -1] += (2 * math.pi * self.covariance).logdet()
        return -form / 2

    def log_ratio(self) -> Tensor:
        """The same matrix for up's density over down's."""
        up, down = self.log_densities()
        return up - down

    def parts(self) -> Tensor:
        """Such matrices for the means alone, for all the moments, and for the correlations."""
        full = self.log_ratio()
        return torch.stack(
            [self.pooled(1).log_ratio(), full, full - self.decorrelated(1).log_ratio()]
        )

    def starts(self) -> list[Tensor]:
        """Such matrices from none, through linear ones, to the full quadratic."""
        linear, full = self.pooled(1).log_ratio(), self.log_ratio()
        return [0 * linear, linear / 2, linear, full / 2, (linear + full) / 2, full]


@without_autocast
def quadratic(coefficients: Tensor, x: Tensor) -> Tensor:
    """[x, 1] A [x, 1]' at N points, summed in float64."""
    padded = nn.functional.pad(x.double(), (0, 1), value=1.0)
    return ((padded @ coefficients) * padded).sum(-1).to(x.dtype)
