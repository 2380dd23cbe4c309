"""Conditionals and marginals of any density that can be sampled, by importance sampling."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.quasirandom import SobolEngine

CANDIDATES = 256
_POINTS, _ROWS, _WIDENING = 2**15, 1024, 1.15


class Completer:
    """Proposes the missing cells from a Gaussian mixture, and weighs them by the density.

    The proposals come from a fixed quasi-random sequence, so a row's answer never changes.

    Args:
        log_prob: The density, on (N, d) rows.
        draws: Rows from it, to which the mixture is fitted.
        warp: A map of each column by itself, with an `inverse` and `log_slopes`.
    """

    def __init__(self, log_prob: Callable[[Tensor], Tensor], draws: Tensor, warp: Any) -> None:
        self.log_prob, self.warp = log_prob, warp
        count = max(1, min(16, len(draws) // (20 * draws.shape[1]), 20_000 // draws.shape[1] ** 2))
        with warnings.catch_warnings(action="ignore"):  # A proposal need not converge.
            mixture = GaussianMixture(count, max_iter=30, random_state=0, reg_covar=1e-7)
            mixture.fit(warp(draws).numpy(force=True))
        parts = mixture.weights_, mixture.means_, mixture.covariances_
        self.weights, self.means, self.covariances = map(draws.new_tensor, parts)

    def log_marginal(self, x: Tensor) -> Tensor:
        """The (N,) log-densities of the cells that are not NaN."""
        sums = [self._candidates(rows)[1].logsumexp(1) for rows in x.split(_ROWS)]
        return torch.cat(sums) - math.log(CANDIDATES)

    def conditionals(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The (N, M) values and probabilities of each column, given the known cells."""
        points, log_weights = self._candidates(x)
        return [(values, log_weights.softmax(1)) for values in points.unbind(2)]

    def complete(self, x: Tensor, count: int) -> Tensor:
        """(N, count, d) draws of the cells that are NaN, given each row's others."""
        each, draws = math.ceil(count / 8), []  # Pools for each row, so that few draws repeat.
        for rows in x.split(max(1, _ROWS // each)):
            pools = self._candidates(rows.repeat_interleave(each, 0), fresh=True)
            points, log_weights = (t.unflatten(0, (-1, each)).flatten(1, 2) for t in pools)
            picks = log_weights.softmax(1).multinomial(count, replacement=True)
            draws.append(points.take_along_dim(picks[..., None], 1))
        return torch.cat(draws)

    @torch.no_grad()
    def _candidates(self, x: Tensor, fresh: bool = False) -> tuple[Tensor, Tensor]:
        """(N, M, d) completions of rows with NaN, and log-weights whose mean is the marginal."""
        points = x.new_empty(len(x), CANDIDATES, x.shape[1])
        log_weights = x.new_empty(len(x), CANDIDATES)
        patterns, groups = x.isnan().unique(dim=0, return_inverse=True)
        for index, empty in enumerate(patterns):
            for rows in (groups == index).nonzero()[:, 0].split(_POINTS // CANDIDATES):
                points[rows], log_weights[rows] = self._proposed(x[rows], empty, fresh)
        return points, log_weights

    def _proposed(self, x: Tensor, empty: Tensor, fresh: bool) -> tuple[Tensor, Tensor]:
        if not empty.any():
            return x[:, None], self.log_prob(x)[:, None].to(x)
        z = self.warp(x.nan_to_num())
        logits, mean, scale = self._conditional(z, empty)
        with torch.device("cpu"):
            sequence = SobolEngine(1 + mean.shape[2], scramble=True, seed=0).draw(CANDIDATES)
        noise = sequence.to(x).expand(len(x), -1, -1)
        noise = torch.rand_like(noise) if fresh else noise
        chosen = (logits.exp().cumsum(1)[:, None, :-1] < noise[..., :1]).sum(2)
        normal = torch.special.ndtri(noise[..., 1:].clamp(1e-9, 1 - 1e-9))
        by_part = mean[:, None] + torch.einsum("kij,nmj->nmki", scale, normal)
        drawn = by_part.take_along_dim(chosen[..., None, None], 2)
        parts = MultivariateNormal(mean[:, None], scale_tril=scale, validate_args=False)
        log_proposal = (parts.log_prob(drawn) + logits[:, None]).logsumexp(2)

        z = z[:, None].repeat(1, CANDIDATES, 1)
        z[..., empty] = drawn[:, :, 0]
        points = self.warp.inverse(z.flatten(0, 1)).view(z.shape).where(empty, x[:, None])
        slopes = self.warp.log_slopes(points.flatten(0, 1))[:, empty].sum(1)
        log_weights = (self.log_prob(points.flatten(0, 1)) - slopes).view(len(x), -1) - log_proposal
        return points, log_weights.nan_to_num(-math.inf).clamp(min=-1e30)

    def _conditional(self, z: Tensor, empty: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mixture's log-weights, means and widened Cholesky factors, given the other cells."""
        known, solve = ~empty, partial(torch.linalg.solve_triangular, upper=False)
        root = torch.linalg.cholesky(self.covariances[:, known][..., known])
        white = solve(root, (z[:, None] - self.means)[..., known].permute(1, 2, 0))
        cross = solve(root, self.covariances[:, known][..., empty])
        log_scale = root.diagonal(dim1=1, dim2=2).log().sum(1)
        logits = self.weights.log() - white.square().sum(1).T / 2 - log_scale
        mean = self.means[:, empty] + (cross.mT @ white).permute(2, 0, 1)
        scale = torch.linalg.cholesky(self.covariances[:, empty][..., empty] - cross.mT @ cross)
        return logits.log_softmax(1).clamp(min=-6).log_softmax(1), mean, _WIDENING * scale
