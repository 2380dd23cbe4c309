"""Radial kernels of unit width, as d x d matrices K(x, y) that act on vectors."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

from lit_pso.core.spec import Recorded


class Kernel(Recorded, ABC):
    """A kernel made from a profile p(t) of t = |r|^2, with r = x - y. A subclass gives p.

        diagonal:   K = p I
        curl-free:  K = -Hessian of p = -2 p' I - 4 p'' r r'

    Args:
        curl_free: Make every estimate the gradient of a function, as a true score is (Zhou, Shi
            and Zhu, 2020). A diagonal kernel estimates each coordinate apart.
    """

    def __init__(self, curl_free: bool = False) -> None:
        self.curl_free = curl_free

    @abstractmethod
    def profile(self, t: Tensor, order: int = 0) -> Tensor:
        """The derivative of p of an order up to 4. It must have p(0) = 1 and p'(0) = -1/2."""


class RBF(Kernel):
    """The Gaussian kernel, p(t) = exp(-t / 2)."""

    def profile(self, t: Tensor, order: int = 0) -> Tensor:
        return (-0.5) ** order * (-0.5 * t).exp()


class IMQ(Kernel):
    """The inverse multiquadric kernel, p(t) = (1 + t)^(-1/2), which reaches further than `RBF`."""

    def profile(self, t: Tensor, order: int = 0) -> Tensor:
        base = 1 + t
        return math.prod(-0.5 - i for i in range(order)) * base.rsqrt() / base**order
