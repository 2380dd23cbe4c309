import functools

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from lit_pso import pso
from lit_pso.pso.down.base import Standardised

SmallFlow = functools.partial(pso.Flow, transforms=2, hidden_features=[16], steps=60)
DOWNS = {
    pso.Box: pso.Box,
    pso.Gaussian: pso.Gaussian,
    pso.GaussianMixture: functools.partial(pso.GaussianMixture, max_components=4),
    pso.Flow: SmallFlow,
    pso.Blend: functools.partial(pso.Blend, mixture=pso.Box, network=SmallFlow),
    pso.Autoregressive: functools.partial(pso.Autoregressive, members=2, width=16, steps=60),
    pso.IndependentComponents: pso.IndependentComponents,
}
TRUTH = MixtureSameFamily(
    Categorical(torch.tensor([0.3, 0.7])),
    MultivariateNormal(
        torch.tensor([[-1.5, 0.0], [1.0, 0.5]]),
        torch.tensor([[[0.2, 0.15], [0.15, 0.3]], [[0.1, -0.1], [-0.1, 0.4]]]),
    ),
)


def fitted(make, rows=2000):
    with torch.no_grad():
        (down := make(2)).fit(TRUTH.sample((rows,)), TRUTH.sample((500,)))
    return down.requires_grad_(False)


def test_every_down_density_is_tested():
    shipped = {c for c in pso.DownDensity.__subclasses__() if c.__module__.startswith("lit_pso")}
    assert shipped == {*DOWNS, pso.MaskedTable, pso.TorchDensity, Standardised}  # Tested elsewhere.


@pytest.mark.parametrize("kind", DOWNS, ids=lambda kind: kind.__name__)
def test_it_is_normalised_samples_itself_and_reloads(kind):
    down = fitted(DOWNS[kind])
    axis = torch.linspace(-9, 9, 500)
    grid = torch.cartesian_prod(axis, axis)
    mass = down.log_prob(grid).exp() * (axis[1] - axis[0]) ** 2
    assert float(mass.sum()) == pytest.approx(1, abs=0.02)

    draws = down.sample(50_000)
    torch.testing.assert_close(draws.mean(0), mass @ grid / mass.sum(), atol=0.04, rtol=0)
    torch.testing.assert_close(draws.T.cov(), grid.T.cov(aweights=mass), atol=0.04, rtol=0.04)

    fresh = DOWNS[kind](2)
    fresh.load_state_dict(down.state_dict())
    assert torch.equal(fresh.log_prob(draws), down.log_prob(draws))


def test_the_mixture_recovers_a_mixture():
    down, x = fitted(DOWNS[pso.GaussianMixture], rows=10_000), TRUTH.sample((5000,))
    assert (down.log_prob(x) - TRUTH.log_prob(x)).square().mean() < 0.005


def test_a_blend_gives_a_far_point_a_finite_tiny_density():
    log_prob = fitted(DOWNS[pso.Blend]).log_prob(torch.tensor([[30.0, 0.0], [1e30, -1e30]]))
    assert log_prob.isfinite().all()
    assert (log_prob < -30).all()


@pytest.mark.parametrize(("slope", "efficiency"), [(1.0, 0.37), (4.0, 1e-4)], ids=["pool", "mala"])
def test_a_tilted_gaussian_samples_as_the_shifted_gaussian_that_it_is(slope, efficiency):
    density = pso.TiltedDensity(pso.Gaussian(1), nn.Linear(1, 1, bias=False)).eval()
    nn.init.constant_(density.tilt.surface.weight, slope)
    density.efficiency.fill_(efficiency)
    draws = density.sample(3000)
    assert float(draws.mean()) == pytest.approx(slope, abs=0.08)
    assert float(draws.std()) == pytest.approx(1, abs=0.06)


def test_the_tilt_cannot_grow_away_from_the_data():
    tilt = pso.TiltedDensity(pso.Gaussian(1), nn.Linear(1, 1, bias=False)).tilt.eval()
    nn.init.constant_(tilt.surface.weight, 20.0)
    tilt.fit_clamps(torch.tensor([[0.0], [1.0]]))
    heights = tilt(torch.tensor([[0.5], [1e6], [-1e6]])).tolist()
    assert heights == pytest.approx([10, 21, -1.875])  # The box starts at -0.1, rounded to -3/32.


@pytest.mark.parametrize("features", [2, 5], ids=["many components", "few"])
def test_a_mixtures_draws_have_each_components_covariance(features):
    mixture, centres = pso.GaussianMixture(features), torch.tensor([-50.0, 0, 50])
    roots = torch.eye(features) + 0.3 * torch.randn(3, features, features).triu(1)
    mixture.log_weight, mixture.whitening = torch.ones(3).log_softmax(0), roots.inverse()
    mixture.mean = centres[:, None].repeat(1, features)
    x = mixture.sample(30_000)
    for centre, root in zip(centres, roots, strict=True):
        found = x[(x[:, 0] - centre).abs() < 25].T.cov()
        torch.testing.assert_close(found, root.T @ root, atol=0.1, rtol=0.05)
