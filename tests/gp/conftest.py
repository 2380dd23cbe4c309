import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from lit_pso.gp import SparseGP


@pytest.fixture
def x():
    return torch.randn(60, 2, dtype=torch.float64)


@pytest.fixture
def y(x):
    return x[:, 0].sin() * x[:, 1] + 0.3 * torch.randn_like(x[:, 0])


@pytest.fixture
def make_gp():
    """Build a GP with fixed hyperparameters. With `moved`, q is far from the prior."""

    def make(points, moved=False, jitter=1e-12, **options):
        kernel = ScaleKernel(MaternKernel(ard_num_dims=2))
        kernel.base_kernel.lengthscale, kernel.outputscale = torch.tensor([1.0, 1.5]), 1.3
        model = SparseGP(kernel, points, jitter=jitter, **options)
        with torch.no_grad():
            model.mean_module.raw_constant.fill_(0.2)
            for parameter in model.variational_parameters() if moved else ():
                parameter.add_(0.2 * torch.randn_like(parameter))
        return model

    return make
