"""PSO instances: the pairs of magnitudes that decide what the surface converges to.

Up samples push the surface f up with magnitude M^U(x, f) and down samples push it down with
M^D(x, f). It comes to rest where P^U M^U = P^D M^D (Kopitkov and Indelman, 2020).
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_pso.errors import require_positive
from lit_pso.spec import Recorded


class Instance(Recorded, ABC):
    """A pair of magnitudes. A subclass gives their logarithms.

    Args:
        bounded: Divide both magnitudes by their sum. The balance stays where it was and no sample
            pushes harder than 1, but instances that share a target become one and the same.
    """

    def __init__(self, bounded: bool = False) -> None:
        self.bounded = bounded

    @abstractmethod
    def log_magnitudes(self, surface: Tensor, log_down: Tensor | float) -> tuple[Tensor, Tensor]:
        """Give log M^U and log M^D at points with heights f and log-densities log P^D."""

    def log_ratio(self, surface: Tensor, log_down: Tensor | float = 0.0) -> Tensor:
        """The log P^U / P^D at which these heights are in balance: log M^D - log M^U."""
        up, down = self.log_magnitudes(surface, log_down)
        return down - up

    def magnitudes(self, surface: Tensor, log_down: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """M^U and M^D, as constants: no gradient flows through them."""
        with torch.no_grad():
            up, down = self.log_magnitudes(surface, log_down)
            if self.bounded:
                return torch.sigmoid(up - down), torch.sigmoid(down - up)
            return up.exp(), down.exp()


class LogDensityInstance(Instance):
    """An instance whose surface converges to log P^U, and whose magnitudes see only f - log P^D.

    A surface written as log P^D + net can so be trained on the net's output, with `log_down` 0.
    """


class LDE(LogDensityInstance):
    """PSO-LDE: M^U = s(-a d)^(1/a) and M^D = s(a d)^(1/a), with d = f - log P^D, s the sigmoid.

    Args:
        alpha: The a above. At 1 this is noise-contrastive estimation.
        bounded: As in `Instance`; it makes `alpha` irrelevant.

    Example:
        >>> LDE().magnitudes(torch.zeros(1))
        (tensor([0.5000]), tensor([0.5000]))
    """

    def __init__(self, alpha: float = 1.0, bounded: bool = False) -> None:
        super().__init__(bounded)
        require_positive(alpha=alpha)
        self.alpha = alpha

    def log_magnitudes(self, surface: Tensor, log_down: Tensor | float) -> tuple[Tensor, Tensor]:
        scaled = self.alpha * (surface - log_down)
        return logsigmoid(-scaled) / self.alpha, logsigmoid(scaled) / self.alpha
