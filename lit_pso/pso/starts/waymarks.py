"""A path of distributions between two samples that barely overlap."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lit_pso.core.precision import without_autocast
from lit_pso.pso.starts.gaussians import Moments, quadratic

_SHARES = (0.0, 0.1, 0.3, 0.6, 1.0)

# Given a side, 0 for up or 1 for down, and some rows: as many draws from that side's density.
Draw = Callable[[int, Tensor], Tensor]


class Waymarks(nn.Module):
    """Distributions that lead from each sample to a Gaussian with its moments.

    The gap between the two Gaussians has no rows to learn from, but its log-ratio has a closed
    form. Both take their few-valued columns from either sample alike, so those cancel in it.

    Args:
        features: The number of columns.
    """

    mean: Tensor
    root: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2, features))
        self.register_buffer("root", torch.eye(features).repeat(2, 1, 1))

    def fit(self, moments: Moments, val: list[Tensor]) -> Tensor:
        """Shrink the moments as held-out rows prefer, and give the two Gaussians' log-ratio."""

        def likelihood(candidate: Moments) -> float:
            sides = zip(candidate.log_densities(), val, strict=True)
            return sum(float(quadratic(form, x).mean()) for form, x in sides)

        shrunk = (moments.pooled(a).decorrelated(b) for a in _SHARES for b in _SHARES)
        best = max(shrunk, key=likelihood)
        self.mean.copy_(best.mean)
        self.root.copy_(torch.linalg.cholesky(best.covariance))
        return best.log_ratio()

    @without_autocast
    def forward(
        self,
        up: Tensor,
        down: Tensor,
        bridge: Tensor,
        bridges: int,
        continuous: Tensor,
        draw: Draw | None = None,
    ) -> Tensor:
        """Points at the up end of each row's bridge, followed by points at its down end.

        Args:
            up: N up samples.
            down: N down samples.
            bridge: The (N,) bridges, from 0 at the up sample.
            bridges: Their number, of which `on_up_side` lead to up's Gaussian.
            continuous: A mask of the columns to mix. The others are taken whole.
            draw: Samples fitted densities that stand in for the Gaussians. Noise would blur their
                detail, so a waymark is then a mixture of the sample and its density.
        """
        first, bridge = on_up_side(bridges), bridge[:, None]
        is_up = bridge < first
        own, other = up.where(is_up, down), down.where(is_up, up)
        mean = self.mean[0].where(is_up, self.mean[1])
        if draw:
            drawn, swap = draw(0, up).where(is_up, draw(1, down)), torch.rand_like(up[:, :1])
        else:
            up_noise, down_noise = torch.randn_like(up) @ self.root.mT
            noise = up_noise.where(is_up, down_noise)
        coin, ends = torch.rand_like(up[:, :1]), []
        for end in (bridge, bridge + 1):
            t = torch.where(is_up, end / first, (bridges - end) / (bridges - first)).to(up)
            if draw:
                mixed = drawn.where(swap < t, own)
            else:
                mixed = mean + (1 - t).sqrt() * (own - mean) + t.sqrt() * noise
            ends.append(mixed.where(continuous, other.where(coin < t / 2, own)))
        return torch.cat(ends)


def on_up_side(bridges: int) -> int:
    """How many of so many bridges lie between the up sample and its Gaussian."""
    return (bridges + 1) // 2
