"""The model kernel g(x, x') = grad f(x) . grad f(x'), or empirical neural tangent kernel."""

from lit_pso.ntk.kernel import eigenfunctions, eigenpairs, gram
from lit_pso.ntk.probe import KernelProbe

__all__ = ["KernelProbe", "eigenfunctions", "eigenpairs", "gram"]
