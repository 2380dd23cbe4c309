"""The log-ratios of Gaussians, in closed form, for a surface to start from."""

import torch
from torch import Tensor, nn

from lit_pso.precision import without_autocast


class GaussianStart(nn.Module):
    """A quadratic in x for each bridge, from the Gaussians with the moments of its two ends.

    Args:
        features: The dimension d.
        bridges: The most bridges that it will serve.
    """

    coefficients: Tensor

    def __init__(self, features: int, bridges: int) -> None:
        super().__init__()
        shape = bridges, features + 1, features + 1
        self.register_buffer("coefficients", torch.zeros(shape, dtype=torch.float64))

    @without_autocast
    def forward(self, x: Tensor, bridges: int) -> Tensor:
        """The (N, bridges) log-ratios."""
        padded = nn.functional.pad(x.double(), (0, 1), value=1.0)
        return ((padded @ self.coefficients[:bridges]) * padded).sum(-1).T.to(x.dtype)

    @staticmethod
    def candidates(up: Tensor, down: Tensor, used: Tensor, bridges: int) -> list[Tensor]:
        """Coefficients from none, through linear ones, to the full quadratic.

        Args:
            up: Standardised up samples.
            down: Standardised down samples.
            used: A mask of the columns to look at.
            bridges: The number of equal steps from the one sample's moments to the other's.
        """
        sides = [side.double() * used for side in (up, down)]
        means = [side.mean(0) for side in sides]
        # The ridge is the same on both sides, so a direction in which neither varies cancels.
        ridge = torch.eye(len(used), device=up.device) / min(map(len, sides))
        spreads = [(s - m).T @ (s - m) / len(s) + ridge for s, m in zip(sides, means, strict=True)]
        t = torch.linspace(0, 1, bridges + 1, dtype=torch.float64, device=up.device)
        mean = means[0].lerp(means[1], t[:, None])
        spread = spreads[0].lerp(spreads[1], t[:, None, None])
        linear = -_log_gaussian(mean, spread.mean(0).expand_as(spread)).diff(dim=0)
        quadratic = -_log_gaussian(mean, spread).diff(dim=0)
        return [0 * linear, linear / 2, linear, quadratic / 2, (linear + quadratic) / 2, quadratic]


def _log_gaussian(mean: Tensor, covariance: Tensor) -> Tensor:
    """Matrices A for which [x, 1] A [x, 1]^T is the log-density, less a constant of d alone."""
    eye = torch.eye(mean.shape[1], dtype=mean.dtype, device=mean.device).expand_as(covariance)
    centring = torch.cat([eye, -mean[..., None]], 2)
    form = centring.mT @ torch.linalg.solve(covariance, centring)
    form[:, -1, -1] += covariance.logdet()
    return -form / 2
