"""Bounds and priors on a kernel hold, and a fitted mean has the right curvature."""

from functools import partial

import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, RQKernel
from gpytorch.priors import GammaPrior, LogNormalPrior, UniformPrior
from torch.testing import assert_close

import lit_pso
from lit_pso import gp
from lit_pso.data import TensorData
from lit_pso.modules import GPRegression
from lit_pso.training import make_trainer


def fit(kernel, folder=None):
    x = torch.randn(60, 2).double()
    model = GPRegression([64], kernel, hyper_steps=10, hyper_lr=0.4)
    data = TensorData(x, (2 * x[:, 0]).sin() + 0.1 * torch.randn(60))
    make_trainer(folder, logger=False, enable_progress_bar=False).fit(model, data)
    return model.eval(), x


@pytest.mark.parametrize(
    ("setting", "low", "high"),
    [
        ({"lengthscale_constraint": Interval(1.5, 4.0)}, 1.5, 4),
        ({"lengthscale_constraint": GreaterThan(3.0)}, 3, 1e9),
        ({"lengthscale_prior": UniformPrior(0.1, 0.8)}, 0.1, 0.8),
        ({"lengthscale_prior": GammaPrior(400.0, 200.0)}, 1.4, 2.6),
        ({"lengthscale_prior": LogNormalPrior(0.0, 0.05)}, 0.7, 1.3),
    ],
)
def test_lengthscales_keep_to_their_bounds_and_priors(setting, low, high, tmp_path):
    model, x = fit(partial(RBFKernel, **setting), tmp_path)
    lengthscale = model.gp.covar_module.base_kernel.lengthscale
    assert low <= lengthscale.min() <= lengthscale.max() <= high
    assert_close(lit_pso.load(tmp_path / "checkpoints/best.ckpt")(x).mean, model(x).mean)


@pytest.mark.parametrize("kernel", [RQKernel, RBFKernel, MaternKernel, PeriodicKernel])
def test_the_means_second_derivative_is_right_at_the_training_rows(kernel):
    model, x = fit(kernel)

    def slope(x):
        return torch.func.grad(lambda x: model(x).mean.sum())(x)[:, 0]

    step = torch.tensor([1e-4, 0]).double()
    differences = (slope(x + step) - slope(x - step)) / 2e-4
    curvature = torch.func.grad(lambda x: slope(x).sum())(x)[:, 0]
    assert_close(curvature, differences, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("kernel", [RQKernel, MaternKernel, PeriodicKernel])
def test_our_distance_leaves_a_kernels_values_alone(kernel):
    x, ours = torch.randn(30, 2).double(), gp.scaled_kernel(2, kernel).base_kernel.double()
    theirs = kernel(ard_num_dims=2).double()
    assert_close(ours(x, x[:7]).to_dense(), theirs(x, x[:7]).to_dense(), atol=1e-5, rtol=0)
