"""Maps from a file's units to numbers near one, kept in float64 whatever the model's precision."""

import torch
from torch import Tensor, nn

_FIT_ROWS = 5000
_WARP_GAIN = 0.02  # Nats a row that a warp must gain to be used; more where rows are few.
_DEPENDENT = 0.02  # A column is dependent if the ones before it leave this much of its spread.


class Standardiser(nn.Module):
    """Shift and scale each column to mean 0 and standard deviation 1. A constant one is shifted.

    Example:
        >>> scaling = Standardiser(1)
        >>> scaling.fit(torch.tensor([[10.0], [30.0]]))
        >>> scaling(torch.tensor([[40.0]])).item()
        2.0
    """

    mean: Tensor
    std: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("std", torch.ones(features, dtype=torch.float64))

    def fit(self, x: Tensor) -> None:
        """Take the moments of (N, features) rows."""
        std, mean = torch.std_mean(x.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(x.amax(0) > x.amin(0), std, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, z: Tensor) -> Tensor:
        """Back to the file's units."""
        return z * self.std + self.mean


class DensityScaling(nn.Module):
    """An invertible map that makes a table's density easier to fit, with its Jacobian.

    A column that is nearly a linear function of the ones before it is replaced by its residual.
    A skewed or heavy-tailed one goes through asinh((x - centre) / width), with the centre and
    width under which it is most Gaussian (Johnson's SU family). All are then standardised.
    """

    unmixing: Tensor
    warped: Tensor
    centre: Tensor
    width: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.before, self.after = Standardiser(features), Standardiser(features)
        self.register_buffer("unmixing", torch.eye(features, dtype=torch.float64))
        self.register_buffer("warped", torch.zeros(features, dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("width", torch.ones(features, dtype=torch.float64))

    def fit(self, x: Tensor) -> None:
        """Choose the map for (N, features) rows in which no column is constant."""
        typical = typical_rows(x)
        self.before.fit(typical)
        self.unmixing.copy_(_unmixing(self.before(typical)))
        unmixed = self.before(x) @ self.unmixing
        ranks = torch.linspace(0, len(x) - 1, min(len(x), _FIT_ROWS), dtype=torch.float64)
        for index, values in enumerate(unmixed.T):
            column = values.sort().values[ranks.round().long()]  # The extremes are among them.
            gain, self.centre[index], self.width[index] = _best_warp(column)
            self.warped[index] = gain > _WARP_GAIN + 20 / len(column)
        self.after.fit(self._warp(unmixed))

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self._warp(self.before(x) @ self.unmixing))

    def log_det(self, x: Tensor) -> Tensor:
        """The (N,) log-determinants of the map's Jacobian: add them to a scaled log-density."""
        slope = torch.hypot(self.before(x) @ self.unmixing - self.centre, self.width).reciprocal()
        linear = (self.unmixing.diagonal() / (self.before.std * self.after.std)).log().sum()
        return linear + torch.where(self.warped, slope.log(), 0.0).sum(-1)

    def inverse(self, z: Tensor) -> Tensor:
        """Back to the file's units."""
        warped = self.after.inverse(z)
        unmixed = torch.where(self.warped, self.centre + self.width * warped.sinh(), warped)
        x = torch.linalg.solve_triangular(self.unmixing, unmixed, upper=True, left=False)
        return self.before.inverse(x)

    def _warp(self, x: Tensor) -> Tensor:
        return torch.where(self.warped, ((x - self.centre) / self.width).asinh(), x)


def typical_rows(x: Tensor) -> Tensor:
    """The rows without a wild value, such as 999999 for a gap, which would swamp all moments."""
    distance = (x - x.median(0).values).abs()
    reach = distance.kthvalue(max(1, int(0.9 * len(x))), dim=0).values
    typical = ((distance <= 100 * reach) | (reach == 0)).all(1)
    return x[typical] if typical.sum() > len(x) / 2 else x


def linear_residuals(z: Tensor) -> Tensor:
    """For standardised rows, the upper triangular W that makes the columns of z @ W white.

    Column j of z @ W is the residual of column j on the ones before it, and 1 / W[j, j] is that
    residual's standard deviation.
    """
    eye = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    root = torch.linalg.cholesky(z.T @ z / len(z) + 1e-10 * eye, upper=True)
    return torch.linalg.solve_triangular(root, eye, upper=True)


def _unmixing(z: Tensor) -> Tensor:
    whitening = linear_residuals(z)
    dependent = whitening.diagonal() > 1 / _DEPENDENT
    return torch.where(dependent, whitening, torch.eye(z.shape[1], device=z.device))


def _best_warp(column: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gain in Gaussian log-likelihood, the centre and the width of the best warp on a grid."""
    levels = column.new_tensor([0, 0.01, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.99, 1])
    centres = column.quantile(levels)
    spread = centres[8] - centres[4] + 1e-12
    widths = spread * 2.0 ** torch.arange(-10, 2, dtype=column.dtype, device=column.device)
    # A width below the spacing of the rows around its centre would fit those rows, not the density.
    spacing = (column - centres[:, None]).abs().kthvalue(min(10, len(column)), dim=1).values
    widths = torch.maximum(widths, spacing[:, None])
    offset, width = (column - centres[:, None])[:, None], widths[..., None]
    fit = -(offset / width).asinh().std(-1).log() - torch.hypot(offset, width).log().mean(-1)
    best = fit.argmax()
    return fit.max() + column.std().log(), centres[best // fit.shape[1]], widths.flatten()[best]
