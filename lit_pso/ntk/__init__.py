"""The model kernel g(x, x') = grad f(x) . grad f(x'), or empirical neural tangent kernel."""

from lit_pso.ntk.kernel import eigenfunctions, eigenpairs, gram
from lit_pso.ntk.measures import alignment, bandwidth, relative_energy
from lit_pso.ntk.probe import KernelProbe

__all__ = [
    "KernelProbe",
    "alignment",
    "bandwidth",
    "eigenfunctions",
    "eigenpairs",
    "gram",
    "relative_energy",
]
