"""The instances that learn a function of z = P^U / P^D from samples alone."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_pso.core.errors import UserError
from lit_pso.pso.instance import ANYWHERE, Instance, LogInstance, Points


class Exponential(LogInstance):
    """Boosting's loss: M^U = exp(-f / 2) and M^D = exp(f / 2). It learns log z."""

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return -surface / 2, surface / 2


class _OfRatio(Instance):
    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        return log_ratio.exp()


class ULSIF(_OfRatio):
    """M^U = 1 and M^D = f: least squares on z (Kanamori, Hido and Sugiyama, 2009)."""

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(surface), surface.log()


class KLIEP(_OfRatio):
    """M^U = 1 / f and M^D = 1 (Sugiyama et al., 2008). It learns z."""

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return -surface.log(), torch.zeros_like(surface)


class _Generator(NamedTuple):
    slope: Callable[[Tensor], Tensor]  # phi'(z), from log z.
    log_inverse: Callable[[Tensor], Tensor]  # log (phi*)'(f), which undoes it.


_GENERATORS = {
    "kl": _Generator(lambda h: 1 + h, lambda f: f - 1),
    "reverse_kl": _Generator(lambda h: -(-h).exp(), lambda f: -(-f).log()),
    "pearson": _Generator(lambda h: 2 * h.expm1(), lambda f: (f / 2).log1p()),
    "hellinger": _Generator(lambda h: -(-h / 2).expm1(), lambda f: -2 * (-f).log1p()),
    "jensen_shannon": _Generator(
        lambda h: math.log(2) + logsigmoid(h), lambda f: (f.exp() / 2).logit()
    ),
}


class FGAN(Instance):
    """M^U = 1 and M^D = (phi*)'(f) (Nowozin, Cseke and Tomioka, 2016). It learns phi'(z).

    Args:
        divergence: The f-divergence whose generator phi is. For another, see `Target`.
        bounded: As in `Instance`.

    Example:
        >>> FGAN("pearson").target(torch.tensor(3.0).log())
        tensor(4.)
    """

    def __init__(
        self,
        divergence: Literal[
            "kl", "reverse_kl", "pearson", "hellinger", "jensen_shannon"
        ] = "jensen_shannon",
        bounded: bool = False,
    ) -> None:
        super().__init__(bounded)
        if divergence not in _GENERATORS:
            raise UserError(f"divergence is {divergence!r}, and not one of {list(_GENERATORS)}.")
        self.divergence = divergence

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(surface), _GENERATORS[self.divergence].log_inverse(surface)

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        return _GENERATORS[self.divergence].slope(log_ratio)


class NWJ(FGAN):
    """M^U = 1 and M^D = exp(f - 1) (Nguyen, Wainwright and Jordan, 2010). It learns 1 + log z."""

    def __init__(self, bounded: bool = False) -> None:
        super().__init__("kl", bounded)


class GAN(Instance):
    """A GAN's critic: M^U = 1 / f and M^D = 1 / (1 - f). It learns z / (1 + z)."""

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return -surface.log(), -(-surface).log1p()

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        return log_ratio.sigmoid()


class LeastSquaresGAN(Instance):
    """M^U = b - f and M^D = f - a (Mao et al., 2017). It learns (b z + a) / (1 + z).

    Args:
        up_label: The label b of up samples.
        down_label: The label a of down samples, which must be the lower.
        bounded: As in `Instance`.
    """

    def __init__(
        self, up_label: float = 1.0, down_label: float = 0.0, bounded: bool = False
    ) -> None:
        super().__init__(bounded)
        if not up_label > down_label:
            raise UserError("up_label must be above down_label, or no height balances the forces.")
        self.up_label, self.down_label = up_label, down_label

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return (self.up_label - surface).log(), (surface - self.down_label).log()

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        return self.down_label + (self.up_label - self.down_label) * log_ratio.sigmoid()
