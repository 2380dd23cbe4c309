"""What a PSO instance is: a pair of magnitudes, which decide what the surface converges to.

Up samples push the surface f up with magnitude M^U(x, f) and down samples push it down with
M^D(x, f). It comes to rest where P^U M^U = P^D M^D (Kopitkov and Indelman, 2020). With z the ratio
P^U / P^D and R = M^D / M^U, that is at f = T(x, z), the inverse of R.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_pso.core.spec import Recorded

_REACH = 20.0  # Past this log-ratio, float64 cannot tell a probability from 0 or 1 for long.
_NUDGE = 1e-4


class Points(NamedTuple):
    """Where a surface is pushed, for the instances whose magnitudes depend on that.

    Attributes:
        x: The (N, ...) points.
        log_down: Their (N,) log-densities under P^D.
    """

    x: Tensor | None = None
    log_down: Tensor | float = 0.0


ANYWHERE = Points()


class Instance(Recorded, ABC):
    """A pair of magnitudes. A subclass gives their logarithms, and the target that they imply.

    Args:
        bounded: Divide both magnitudes by their sum. The balance stays where it was and no sample
            pushes harder than 1, but instances that share a target become one and the same.
    """

    # Which fields of `Points` the pushes on a log-ratio depend on. Models fill in only those.
    needs_x = False
    needs_down_density = False

    def __init__(self, bounded: bool = False) -> None:
        self.bounded = bounded

    @abstractmethod
    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        """Give log M^U and log M^D, for heights f inside the target's range."""

    @abstractmethod
    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        """T, from log z. As a link function, it keeps a network's output in the surface's range."""

    def log_ratio(self, surface: Tensor, at: Points = ANYWHERE) -> Tensor:
        """The log z at which these heights are in balance: log M^D - log M^U."""
        up, down = self.log_magnitudes(surface, at)
        return down - up

    def magnitudes(self, surface: Tensor, at: Points = ANYWHERE) -> tuple[Tensor, Tensor]:
        """M^U and M^D, as constants: no gradient flows through them."""
        with torch.no_grad():
            up, down = self.log_magnitudes(surface, at)
            if self.bounded:
                return torch.sigmoid(up - down), torch.sigmoid(down - up)
            return up.exp(), down.exp()

    def linked(self) -> "Instance":
        """The instance that pushes a network's output h as this one pushes f = `target(h)`.

        Its magnitudes are these times the link's slope, and h converges to log z.
        """
        return Logistic() if self.bounded else _Linked(self)


class LogInstance(Instance):
    """An instance whose surface is log z, or log z + log P^D, so that it needs no link."""

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        return log_ratio

    def linked(self) -> Instance:
        return self


class Logistic(LogInstance):
    """Logistic regression: M^U = s(-f) and M^D = s(f), with s the sigmoid. It learns log z.

    Example:
        >>> Logistic().magnitudes(torch.zeros(1))
        (tensor([0.5000]), tensor([0.5000]))
    """

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        return logsigmoid(-surface), logsigmoid(surface)


class _Linked(LogInstance):
    def __init__(self, inner: Instance) -> None:
        super().__init__()
        self.inner = inner
        self.needs_x, self.needs_down_density = inner.needs_x, inner.needs_down_density

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        output = surface.double().clamp(-_REACH, _REACH)
        height = self.inner.target(output, at)
        # A factor on both magnitudes leaves the balance alone, so a finite difference will do.
        log_slope = ((self.inner.target(output + _NUDGE, at) - height).clamp_min(0) / _NUDGE).log()
        up, down = self.inner.log_magnitudes(height, at)
        return (up + log_slope).to(surface.dtype), (down + log_slope).to(surface.dtype)
