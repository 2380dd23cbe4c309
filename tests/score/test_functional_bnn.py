import math
from functools import partial

import pytest
import torch
from gpytorch.kernels import PeriodicKernel

from datamodules import Periodic
from lit_pso.modules import FunctionalBNN
from lit_pso.nets import BayesianNet
from lit_pso.priors import GPPrior, PiecewisePrior
from lit_pso.training import make_trainer

FAR = torch.cat([torch.linspace(-3.5, -2.5, 30), torch.linspace(2.5, 3.5, 30)])[:, None]


def fit(prior, steps):
    net = partial(BayesianNet, width=64)
    model = FunctionalBNN(prior, net, steps, 0.05, 32, 20, margin=0.6, prior_steps=30)
    make_trainer(enable_progress_bar=False).fit(model, datamodule=Periodic())
    return model.requires_grad_(False)


def test_a_periodic_prior_carries_the_curve_beyond_the_data():
    model = fit(partial(GPPrior, kernel=PeriodicKernel), steps=300)
    period = model.prior.kernel.base_kernel.period_length * model.input_scaling.std
    assert period.item() == pytest.approx(math.pi / 2, rel=0.02)
    errors = model(FAR).mean - Periodic.function(FAR[:, 0])
    assert errors.square().mean().sqrt() < 0.4  # Predicting zero gives 1.4.
    torch.testing.assert_close(model(FAR[7:8]).stddev, model(FAR).stddev[7:8])


def test_under_an_implicit_prior_doubt_grows_away_from_the_data():
    model = fit(partial(PiecewisePrior, knots=12, linear=True, draws=64), steps=200)
    near, far = (model.latent(x).stddev.mean() for x in (Periodic().split("train").x, FAR))
    assert far > 2 * near


@pytest.mark.parametrize("linear", [False, True])
def test_piecewise_functions_change_only_at_their_knots(linear):
    x = torch.linspace(-3, 3, 2000, dtype=torch.float64)[:, None]
    changes = PiecewisePrior(1, knots=3, linear=linear).sample(x, 50).diff(1 + linear).abs() > 1e-9
    assert changes.sum(1).median() == (6 if linear else 3)  # A kink touches two differences.
