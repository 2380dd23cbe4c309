"""A normalising flow as down density."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lit_pso.core.precision import without_autocast
from lit_pso.core.tensors import chunks
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.likelihood import Descent, held_out_score, maximise_likelihood
from lit_pso.pso.down.zuko_import import zuko

_CHUNK = 4096


class Flow(DownDensity):
    """A zuko flow from a standard normal, fitted by maximum likelihood.

    Args:
        features: The dimension d.
        architecture: A masked autoregressive flow, or a neural spline flow.
        transforms: The number of autoregressive transforms.
        hidden_features: The hidden widths of each transform's network.
        passes: At most this many sequential passes draw a sample through one transform.
        steps: Gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: Passes over the training points at most.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.

    Example:
        >>> Flow(2).sample(5).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        features: int,
        architecture: Literal["MAF", "NSF"] = "MAF",
        transforms: int = 5,
        hidden_features: Sequence[int] = (96, 96),
        passes: int = 12,
        steps: int = 4000,
        epochs: int = 100,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__(features)
        self.descent = Descent(steps, epochs, learning_rate, weight_decay)
        self.transform = getattr(zuko.flows, architecture)(
            features=features,
            transforms=transforms,
            hidden_features=tuple(hidden_features),
            passes=min(passes, features),
            activation=torch.nn.SiLU,
        ).transform

    @without_autocast
    def log_prob(self, x: Tensor) -> Tensor:
        mapped = [self.transform().call_and_ladj(rows) for rows in chunks(x, _CHUNK)]
        z, log_det = map(torch.cat, zip(*mapped, strict=True))
        return log_det - (z.square() + math.log(2 * math.pi)).sum(-1) / 2

    @without_autocast
    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        z = next(self.parameters()).new_empty(count, self.features).normal_()
        return torch.cat([self.transform().inv(rows) for rows in z.split(_CHUNK)])

    def fit(self, train: Tensor, val: Tensor) -> None:
        def score(done: float) -> float:
            return held_out_score(self, val)

        maximise_likelihood("flow", self, self.log_prob, train, score, self.descent)
