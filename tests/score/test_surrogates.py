import pytest
import torch
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from lit_pso import UserError, score
from lit_pso.core.waits import without_waits


def gradient(value, parameters):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters)])


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("d", [1, 2, 5])
def test_the_entropy_gradient_of_a_gaussian(d):
    root = (torch.eye(d) + 0.5 * torch.randn(d, d).tril(-1)) * torch.logspace(-1, 1, d)[:, None]
    term = score.entropy_surrogate(torch.randn(4, 256, d) @ root.requires_grad_().T)
    assert term.tolist() == [0, 0, 0, 0]
    assert relative_error(gradient(term.mean(), root), gradient(root.logdet(), root)) < 0.15


def test_the_entropy_gradient_where_a_gaussian_fit_has_none():
    # Pulling two distant modes apart leaves the entropy as it is, and widening them raises it.
    gap, width = parameters = torch.tensor([4.0, 1.0], requires_grad=True)
    samples = gap * torch.randn(4, 256, 1).sign() + width * torch.randn(4, 256, 1)
    found = gradient(score.entropy_surrogate(samples).mean(), parameters)
    assert found.tolist() == pytest.approx([0, 1], abs=0.15)


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("value", [-0.5, 0.9])
def test_the_mutual_information_gradient_of_gaussians(d, value):
    rho, (x, noise) = torch.tensor(value, requires_grad=True), torch.randn(2, 8, 256, d)
    term = score.mutual_information_surrogate(x, rho * x + (1 - rho**2).sqrt() * noise)
    assert gradient(term.mean(), rho).item() == pytest.approx(d * value / (1 - value**2), rel=0.15)


def test_mutual_information_ignores_the_scale_of_either_side():
    scales, (x, noise) = torch.ones(2, requires_grad=True), torch.randn(2, 256, 3)
    term = score.mutual_information_surrogate(scales[0] * x, scales[1] * (x + noise))
    assert gradient(term, scales).abs().max() < 0.15 * 3
    with pytest.raises(UserError, match="paired"):
        score.mutual_information_surrogate(x, noise[1:])


@pytest.mark.parametrize("known", [True, False])
def test_the_kl_gradient_of_gaussians(known):
    mean, std = parameters = torch.tensor([[1.0, -0.5], [0.5, 0.7]], requires_grad=True)
    p = MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.5], [0.5, 2.0]]))
    other = p.log_prob if known else p.sample((8, 256))
    term = score.kl_surrogate(Normal(mean, std).rsample((8, 256)), other)
    found = gradient(term.mean(), parameters)
    mean, std = parameters
    exact = kl_divergence(MultivariateNormal(mean, scale_tril=std.diag()), p)
    assert relative_error(found, gradient(exact, parameters)) < 0.15


def test_a_log_density_that_is_not_summed_is_refused():
    with pytest.raises(UserError, match="Sum it over the last axis"):
        score.kl_surrogate(torch.randn(20, 3), Normal(0, 1).log_prob)


@pytest.mark.parametrize(
    ("rows", "features", "setting"),
    [(100, 2, 0.999), (100, 60, 0.999), (256, 8, 0.999), (64, 3, 10)],
)
def test_in_a_gradient_step_ssge_is_as_accurate_as_usual(rows, features, setting):
    z, estimator = torch.randn(rows, features), score.SSGE(1.0, setting)
    x, truth = (z / 2).sinh(), -(2 * z + (z / 2).tanh()) / (z / 2).cosh()
    usual = estimator.fit(x)(x)
    with without_waits():
        quick = estimator.fit(x)(x)
    assert relative_error(quick, usual) < 0.25
    assert relative_error(quick, truth) < 1.05 * relative_error(usual, truth)
