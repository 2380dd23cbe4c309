"""Importance weights from log-ratios."""

import math

import torch
from torch import Tensor, nn

_GROUPS = 2048


class ImportanceWeights(nn.Module):
    """w = min(c z, clip), with c such that w averages one over a sample of the denominator.

    It keeps that sample's ratios as the means of groups of neighbours, so any clip can be chosen
    afterwards.

    Example:
        >>> weights, log_ratio = ImportanceWeights(), torch.tensor([1.0, 1.0, 2.0, 12.0]).log()
        >>> weights.fit(log_ratio)
        >>> weights(log_ratio, clip=2).exp()
        tensor([0.5000, 0.5000, 1.0000, 2.0000])
    """

    share: Tensor
    log_mass: Tensor

    def __init__(self) -> None:
        super().__init__()
        # For each group, from the largest ratios down: its share of the rows, and of the mean of z.
        self.register_buffer("share", torch.full((_GROUPS,), 1 / _GROUPS, dtype=torch.float64))
        self.register_buffer("log_mass", self.share.log())

    def fit(self, log_ratio: Tensor, weight: Tensor | None = None) -> None:
        """Take the (N,) log-ratios of the denominator's sample, and its rows' own weights."""
        ranked, order = log_ratio.double().sort(descending=True)
        share = torch.ones_like(ranked) if weight is None else weight.to(ranked)[order]
        share = share / share.sum()
        self.share.copy_(torch.stack([group.sum() for group in share.tensor_split(_GROUPS)]))
        masses = (ranked + share.log()).tensor_split(_GROUPS)
        self.log_mass.copy_(torch.stack([group.logsumexp(0) for group in masses]))

    def forward(self, log_ratio: Tensor, clip: float | None = None) -> Tensor:
        """The logarithms of the weights."""
        if clip is None:
            return log_ratio - self.log_mass.logsumexp(0)
        # Each number of clipped groups implies a c, and the right number implies the largest.
        left = 1 - clip * (self.share.cumsum(0) - self.share)
        log_scales = left.log() - self.log_mass.flip(0).logcumsumexp(0).flip(0)
        return (log_ratio + log_scales.nan_to_num(-math.inf).max()).clamp_max(math.log(clip))
