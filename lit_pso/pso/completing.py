"""Conditionals and marginals of any density that can be sampled, by importance sampling."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor
from torch.distributions import Categorical, MultivariateNormal
from torch.quasirandom import SobolEngine

CANDIDATES = 256
_POINTS, _WIDENING = 2**15, 1.15


class Completer:
    """Proposes the missing cells from a Gaussian mixture's conditionals, and weighs them by the density.

    The proposals come from a fixed quasi-random sequence, so that a row's answer is always the same.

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

    @torch.no_grad()
    def candidates(self, x: Tensor, fresh: bool = False) -> tuple[Tensor, Tensor]:
        """For rows with NaN: (N, M, d) completions, and (N, M) log-weights whose mean is the marginal."""
        points, log_weights = (
            x.new_empty(len(x), CANDIDATES, x.shape[1]),
            x.new_empty(len(x), CANDIDATES),
        )
        patterns, groups = x.isnan().unique(dim=0, return_inverse=True)
        for index, empty in enumerate(patterns):
            for rows in (groups == index).nonzero()[:, 0].split(_POINTS // CANDIDATES):
                points[rows], log_weights[rows] = self._proposed(x[rows], empty, fresh)
        return points, log_weights

    def _proposed(self, x: Tensor, empty: Tensor, fresh: bool) -> tuple[Tensor, Tensor]:
        if not empty.any():
            return x[:, None], self.log_prob(x)[:, None].to(x)
        z, known = self.warp(x.nan_to_num()), ~empty
        root = torch.linalg.cholesky(self.covariances[:, known][..., known])
        white = torch.linalg.solve_triangular(
            root, (z[:, None] - self.means)[..., known].permute(1, 2, 0), upper=False
        )
        cross = torch.linalg.solve_triangular(
            root, self.covariances[:, known][..., empty], upper=False
        )
        logits = (
            self.weights.log()
            - white.square().sum(1).T / 2
            - root.diagonal(dim1=1, dim2=2).log().sum(1)
        )
        mean = self.means[:, empty] + (cross.mT @ white).permute(2, 0, 1)
        scale = _WIDENING * torch.linalg.cholesky(
            self.covariances[:, empty][..., empty] - cross.mT @ cross
        )
        parts = Categorical(logits=logits.log_softmax(1).clamp(min=-6), validate_args=False)

        with torch.device("cpu"):
            noise = SobolEngine(1 + mean.shape[2], scramble=True, seed=0).draw(CANDIDATES).to(x)
        noise = noise.expand(len(x), -1, -1)
        noise = torch.rand_like(noise) if fresh else noise
        chosen = (parts.probs.cumsum(1)[:, None, :-1] < noise[..., :1]).sum(2)
        normal = torch.special.ndtri(noise[..., 1:].clamp(1e-9, 1 - 1e-9))
        drawn = (
            mean.take_along_dim(chosen[..., None], 1)
            + torch.einsum("kij,nmj->nmki", scale, normal).take_along_dim(
                chosen[..., None, None], 2
            )[:, :, 0]
        )
        each = MultivariateNormal(mean[:, None], scale_tril=scale, validate_args=False)
        log_proposal = (each.log_prob(drawn[:, :, None]) + parts.logits[:, None]).logsumexp(2)

        z = z[:, None].repeat(1, CANDIDATES, 1)
        z[..., empty] = drawn
        points = self.warp.inverse(z.flatten(0, 1)).view(z.shape).where(empty, x[:, None])
        slopes = self.warp.log_slopes(points.flatten(0, 1))[:, empty].sum(1)
        log_weights = (self.log_prob(points.flatten(0, 1)) - slopes).view(len(x), -1) - log_proposal
        return points, log_weights.nan_to_num(-math.inf).clamp(min=-1e30)
