"""Trivial models and statistics, for a fit to be compared with."""

import math

import torch
from sklearn.feature_selection import mutual_info_regression
from torch import Tensor
from torch.distributions import MultivariateNormal

_WORK = 10**10  # Rows times columns squared. A larger table is cut short.
_CONTRASTS, _PAIRED_COLUMNS = 1024, 8


def linear(x: Tensor, y: Tensor, new_x: Tensor) -> MultivariateNormal:
    """The distribution of y at new rows, by least squares on (N, c) inputs with Gaussian noise.

    With no input columns it is the Gaussian of the (N, d) targets.

    Example:
        >>> x = torch.arange(100.0)[:, None]
        >>> linear(x, 2 * x + 1, torch.tensor([[10.0]])).mean.round().item()
        21.0
    """
    count = max(2000, _WORK // (x.shape[1] + y.shape[1]) ** 2)
    (z, x_mean, x_std), (t, y_mean, y_std) = _standardised(x[:count]), _standardised(y[:count])
    weights = torch.linalg.solve(_covariance(z), z.T @ t / len(z))
    inflation = (len(z) + z.shape[1] + 1) / max(1, len(z) - z.shape[1] - 1)
    root = torch.linalg.cholesky(inflation * _covariance(t - z @ weights))
    mean = y_mean + y_std * (((new_x - x_mean) / x_std) @ weights)
    return MultivariateNormal(mean, scale_tril=y_std[:, None] * root, validate_args=False)


def gaussian(x: Tensor) -> MultivariateNormal:
    """The Gaussian with the moments of (N, d) rows."""
    return linear(x[:, :0], x, x[0, :0])


def gaussian_information(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> float:
    """The mutual information that a linear model of y shows on new rows.

    The density of y is the model's own mean over x, so this is a lower bound however the rows are
    distributed (InfoNCE). The usual -log(1 - r^2) / 2 would pass a few-valued column's entropy.
    """
    others = x[:_CONTRASTS]
    model = linear(x, y, torch.cat([others, new_x]))
    means, targets = (
        torch.linalg.solve_triangular(model.scale_tril[0].T, part, upper=True, left=False)
        for part in (model.mean, new_y.double())
    )
    own = -(targets - means[len(others) :]).square().sum(1) / 2
    parts = targets.split(4096)
    rest = [(-torch.cdist(t, means[: len(others)]).square() / 2).logsumexp(1) for t in parts]
    return float((own - torch.cat(rest).logaddexp(own)).mean()) + math.log(len(others) + 1)


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """Each class's log-probability, with half a row added to its count."""
    return (labels.bincount(minlength=classes).double() + 0.5).log().log_softmax(0)


def entropy(x: Tensor) -> float | None:
    """The entropy of (N, d) rows as symbols, unless they are too various to be counted."""
    counts = x.unique(dim=0, return_counts=True)[1].double()
    if 5 * len(counts) > len(x):
        return None
    return float(torch.special.entr(counts / len(x)).sum())


def neighbour_information(x: Tensor, y: Tensor) -> Tensor:
    """The mutual information of pairs of the first columns of x and y, by Kraskov's estimate."""
    x, y = x[:, :_PAIRED_COLUMNS], y[:, :_PAIRED_COLUMNS]
    pairs = [mutual_info_regression(x.numpy(), column.numpy(), random_state=0) for column in y.T]
    return torch.stack([torch.from_numpy(values) for values in pairs], 1)


def neighbour_residuals(known: Tensor, x: Tensor) -> Tensor:
    """Each of the first columns of x, less its mean over the known rows nearest in the others."""
    residuals = []
    for index in range(min(x.shape[1], _PAIRED_COLUMNS)):
        rest = torch.arange(x.shape[1], device=x.device) != index
        nearest = torch.cdist(x[:, rest], known[:, rest]).topk(16, largest=False).indices
        residuals.append(x[:, index] - known[nearest, index].mean(1))
    return torch.stack(residuals, 1)


def distribution_gaps(first: Tensor, second: Tensor) -> Tensor:
    """Each column's Kolmogorov-Smirnov distance between two samples."""
    samples = [x.T.sort().values.contiguous() for x in (first, second)]
    below = [torch.searchsorted(x, samples[0], right=True) / x.shape[1] for x in samples]
    return (below[0] - below[1]).abs().amax(1)


def _standardised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    centred = x.double() - (mean := x.double().mean(0))
    std = centred.square().mean(0).sqrt()
    std = std.where(std > 1e-12 * mean.abs(), 1)
    return centred / std, mean, std


def _covariance(z: Tensor) -> Tensor:
    """That of centred rows, with a ridge that grows as they get few beside their columns."""
    covariance = z.T @ z / len(z)
    return covariance + (1e-10 + (z.shape[1] / len(z)) ** 2 * covariance.diagonal()).diag_embed()
