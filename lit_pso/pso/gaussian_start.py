"""The log-ratio of two Gaussians, in closed form, for a surface to start from."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from lit_pso.core.precision import without_autocast


class Moments(NamedTuple):
    """The (2, d) means and (2, d, d) covariances of an up and a down Gaussian."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, up: Tensor, down: Tensor, used: Tensor) -> Self:
        """Those of two standardised samples, in which columns outside the mask `used` are zero."""
        sides = [side.double() * used for side in (up, down)]
        # The ridge is the same on both sides, so a direction in which neither varies cancels.
        ridge = torch.eye(len(used), device=up.device).double() / min(map(len, sides))
        covariances = [side.T.cov(correction=0) + ridge for side in sides]
        return cls(torch.stack([side.mean(0) for side in sides]), torch.stack(covariances))

    def pooled(self, share: float) -> Self:
        """With each covariance moved a share of the way to the mean of the two."""
        return self._replace(covariance=self.covariance.lerp(self.covariance.mean(0), share))

    def decorrelated(self, share: float) -> Self:
        """With a share of each correlation taken away."""
        diagonal = self.covariance.diagonal(dim1=1, dim2=2).diag_embed()
        return self._replace(covariance=self.covariance.lerp(diagonal, share))

    def log_densities(self) -> Tensor:
        """Two matrices A for which [x, 1] A [x, 1]' is the log-density, less a constant."""
        eye = torch.ones_like(self.mean).diag_embed()
        centring = torch.cat([eye, -self.mean[..., None]], 2)
        form = centring.mT @ torch.linalg.solve(self.covariance, centring)
        form[:, -1, -1] += self.covariance.logdet()
        return -form / 2

    def log_ratio(self) -> Tensor:
        """The same matrix for up's density over down's."""
        up, down = self.log_densities()
        return up - down

    def starts(self) -> list[Tensor]:
        """Such matrices from none, through linear ones, to the full quadratic."""
        linear, full = self.pooled(1).log_ratio(), self.log_ratio()
        return [0 * linear, linear / 2, linear, full / 2, (linear + full) / 2, full]


@without_autocast
def quadratic(coefficients: Tensor, x: Tensor) -> Tensor:
    """[x, 1] A [x, 1]' at N points, summed in float64."""
    padded = nn.functional.pad(x.double(), (0, 1), value=1.0)
    return ((padded @ coefficients) * padded).sum(-1).to(x.dtype)
