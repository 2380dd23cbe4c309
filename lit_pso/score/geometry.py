"""The coordinates that estimators work in, and the order in which they take the samples."""

import math

import torch
from torch import Tensor

from lit_pso.core.seeding import generator
from lit_pso.core.tensors import even_steps, nanmedian
from lit_pso.score.gram import square_distances

_LEAST_SHRINKAGE = 1e-6  # Keeps the whitening of collinear columns finite.
_DISTANCE_ROWS = 1024


def whitening(centred: Tensor) -> Tensor:
    """Return the (..., d, d) W for which W W' is the precision of a Gaussian fit to the rows.

    Correlations are shrunk towards zero by the share of them that is sampling noise (Schafer and
    Strimmer, 2005). So W exists for any number of rows, and does not depend on the columns' units.
    """
    rows, features = centred.shape[-2:]
    eye = torch.eye(features, dtype=centred.dtype, device=centred.device)
    std = centred.square().mean(-2, keepdim=True).sqrt()
    std = std.where(std > 0, 1)
    z = centred / std
    between = z.mT @ z / rows * (1 - eye)
    fourth = z.square().mT @ z.square() / rows * (1 - eye)
    signal = between.square().sum((-2, -1), keepdim=True)
    noise = (fourth.sum((-2, -1), keepdim=True) - signal) / max(1, rows - 1)
    shrinkage = (noise / signal).nan_to_num(1).clamp(_LEAST_SHRINKAGE, 1)
    root = torch.linalg.cholesky_ex(eye + (1 - shrinkage) * between, upper=True).L
    return torch.linalg.solve_triangular(root, eye, upper=True) / std.mT


def median_distance(x: Tensor) -> Tensor:
    """Return the (..., 1, 1) median distance between different rows, from a spread of them."""
    x = spread(x, _DISTANCE_ROWS)
    squares = square_distances(x, x).flatten(-2)
    apart = squares > 1e-12 * squares.mean(-1, keepdim=True)
    median = nanmedian(squares.where(apart, math.nan), -1)
    return median.nan_to_num(1).sqrt()[..., None, None]


def spread(x: Tensor, count: int) -> Tensor:
    """Return at most `count` rows, at even steps."""
    rows = x.shape[-2]
    return x if rows <= count else x[..., even_steps(rows, count, x.device), :]


def shuffled(x: Tensor) -> Tensor:
    """Return the rows in a random order that is fixed by their values, with copies side by side.

    Any stretch of it is a fair sample. A fold that held a copy of a training row would reward an
    estimate for putting a spike there.
    """
    rows, features = x.shape[-2:]
    noise = generator("score")
    direction = torch.randn(features, generator=noise, dtype=x.dtype, device="cpu").to(x.device)
    std, mean = torch.std_mean(x, -2, keepdim=True)
    heights, order = ((x - mean) / std * direction).sum(-1).sort(-1)
    ranks = (heights.diff(prepend=heights[..., :1]) > 1e-12).cumsum(-1)
    places = torch.randperm(rows, generator=noise, device="cpu").to(x.device)[ranks]
    return x.take_along_dim(order.gather(-1, places.argsort(stable=True))[..., None], -2)
