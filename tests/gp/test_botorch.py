"""A fitted regression inside BoTorch."""

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.sampling import IIDNormalSampler
from torch.testing import assert_close

from lit_pso import botorch


def test_the_posterior_is_the_exact_gps_before_and_after_further_rows():
    x = torch.rand(30, 2, dtype=torch.float64)
    y = 5 - (x - 0.3).square().sum(1, keepdim=True) + 0.02 * torch.randn(30, 1)
    model, queries = botorch.fit(x[:24], y[:24]), torch.rand(3, 4, 2, dtype=torch.float64)
    own = model.regression
    more = model.condition_on_observations(x[24:27], y[24:27]).condition_on_observations(
        x[27:], y[27:]
    )
    for rows, posterior in ((24, model.posterior(queries)), (30, more.posterior(queries))):
        z, scale = own.scaled(torch.cat([x[:rows], queries[1]])), own.target_scaling.std
        k = own.gp.covar_module(z).to_dense()
        gain = torch.linalg.solve(k[:rows, :rows] + own.noise * torch.eye(rows), k[:rows, rows:]).T
        prior = own.target_scaling.inverse(own.gp.mean_module.constant)
        assert_close(posterior.mean[1], prior + gain @ (y[:rows] - prior), atol=1e-3, rtol=0)
        covariance = (k[rows:, rows:] - gain @ k[:rows, rows:]) * scale**2
        assert_close(posterior.distribution.covariance_matrix[1], covariance, atol=1e-5, rtol=0.01)

    fantasies = more.fantasize(queries, IIDNormalSampler(torch.Size([5])))
    assert fantasies.posterior(x[:2]).mean.shape == (5, 3, 2, 1)
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    best, _ = optimize_acqf(qLogNoisyExpectedImprovement(more, x), bounds, 1, 2, 32)
    assert (best - 0.3).abs().max() < 0.2
