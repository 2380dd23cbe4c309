import pytest
import torch
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

from lit_pso.gp import sample_posterior, sample_prior


def test_prior_functions_have_the_kernels_covariance(x):
    kernel, support = RBFKernel().double(), 1.5 * torch.randn(300, 2).double()
    functions = sample_prior(kernel, support, count=40_000, terms=150)
    draws = functions(x[:6])
    assert_close(draws.T.cov(), kernel(x[:6]).to_dense(), atol=0.03, rtol=0)
    assert_close(functions(x[2:4]), draws[:, 2:4])


def test_a_truncated_expansion_has_as_many_dimensions_as_terms(x):
    draws = sample_prior(RBFKernel().double(), x, count=20, terms=3)(x)
    assert torch.linalg.matrix_rank(draws) == 3


@pytest.mark.parametrize("outputs", [None, 2])
def test_posterior_draws_have_the_joint_mean_and_covariance(make_gp, x, outputs):
    model = make_gp([x[:4], x[4:8]], moved=True, outputs=outputs).eval()
    draws, posterior = sample_posterior(model, x[8:14], count=60_000), model(x[8:14])
    assert_close(draws.mean(0), posterior.mean, atol=0.03, rtol=0)
    assert_close(draws.flatten(1).T.cov(), posterior.covariance_matrix, atol=0.04, rtol=0)


def test_a_generator_makes_draws_repeatable_at_repeated_inputs(make_gp, x):
    model, twice = make_gp([x[:4]], jitter=1e-10), x[4:9].repeat(2, 1)
    draws = [sample_posterior(model, twice, 3, torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)
    assert_close(draws[0][:, :5], draws[0][:, 5:], atol=1e-3, rtol=0)
