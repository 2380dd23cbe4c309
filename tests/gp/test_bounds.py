import itertools

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from lit_pso import gp
from lit_pso.core.waits import without_waits
from lit_pso.gp import (
    NaturalGradient,
    collapsed_bound,
    exact_evidence,
    fit_closed_form,
    gaussian_elbo,
)
from lit_pso.gp.closed_form import Statistics
from lit_pso.gp.linalg import cholesky

NOISE = 0.1


def noisy_prior(model, x, noise=NOISE):
    covariance = model.covar_module(x).to_dense() + noise * torch.eye(len(x), dtype=x.dtype)
    return torch.distributions.MultivariateNormal(model.mean_module(x), covariance)


def several(y):
    return torch.stack([y, y.cos(), -y], dim=1), y.new_tensor([0.1, 0.02, 0.5])


def test_points_on_all_the_data_give_the_exact_gp(make_gp, x, y):
    model, new = make_gp([x]), torch.randn_like(x[:9])
    fit_closed_form(model, x, y, NOISE, batch_size=25)
    prior, cross = noisy_prior(model, x), model.covar_module(new, x).to_dense()
    gain = torch.linalg.solve(prior.covariance_matrix, cross.T).T
    posterior = model.eval()(new)
    assert_close(posterior.mean, model.mean_module(new) + gain @ (y - prior.mean))
    assert_close(posterior.covariance_matrix, model.covar_module(new).to_dense() - gain @ cross.T)
    assert_close(collapsed_bound(model, x, y, NOISE), prior.log_prob(y))

    two_blocks = make_gp(x.split(30))
    fit_closed_form(two_blocks, x, y, NOISE)
    assert_close(two_blocks(new).mean, posterior.mean)


def test_the_bounds_keep_their_order(make_gp, x, y):
    z, o = x[:8], x[8:16]
    bounds = [
        collapsed_bound(make_gp([z]), x, y, NOISE),
        collapsed_bound(make_gp([z, o], covariance=["full", "prior"]), x, y, NOISE),
        collapsed_bound(make_gp([z, o]), x, y, NOISE),
        collapsed_bound(make_gp([x[:16]]), x, y, NOISE),
        collapsed_bound(make_gp([x[:16]]), x, y, NOISE, tighter=True),
        noisy_prior(make_gp([z]), x).log_prob(y),
    ]
    assert all(lower + 1e-3 < upper for lower, upper in itertools.pairwise(bounds))


def test_one_block_gives_the_bound_of_titsias_and_its_gradient(make_gp, x, y):
    model = make_gp([torch.randn_like(x[:10])])
    kernel, z = model.covar_module, model.variational_strategy.inducing_points
    cross = kernel(z, x).to_dense()
    nystrom = cross.T @ torch.linalg.solve(kernel(z).to_dense(), cross)
    covariance = nystrom + NOISE * torch.eye(len(x), dtype=x.dtype)
    expected = torch.distributions.MultivariateNormal(model.mean_module(x), covariance).log_prob(y)
    expected = expected - (kernel(x, diag=True) - nystrom.diagonal()).sum() / (2 * NOISE)
    bound, wanted = collapsed_bound(model, x, y, NOISE), list(model.hyperparameters())
    assert_close(bound, expected)
    assert_close(torch.autograd.grad(bound, wanted), torch.autograd.grad(expected, wanted))


@pytest.mark.parametrize("tighter", [False, True])
@pytest.mark.parametrize("covariance", ["full", "shared", ["full", "prior"]])
@pytest.mark.parametrize("one_noise", [False, True])
def test_the_closed_form_is_where_the_elbo_peaks(make_gp, x, y, covariance, tighter, one_noise):
    model = make_gp([x[:8], x[8:20]], moved=True, outputs=3, covariance=covariance)
    y, noise = several(y)
    noise = NOISE if one_noise else noise
    fit_closed_form(model, x, y, noise)
    elbo = gaussian_elbo(model, x, y, noise, len(x), tighter)
    gradients = torch.autograd.grad(elbo, list(model.variational_parameters()))
    assert max(gradient.abs().max() for gradient in gradients) < 1e-9
    assert_close(len(x) * elbo, collapsed_bound(model, x, y, noise, tighter))


def test_the_elbo_equals_gpytorchs(make_gp, x, y):
    model = make_gp([x[:8], x[8:20]], moved=True, outputs=3)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(
        3, has_global_noise=False
    ).double()
    y, likelihood.task_noises = several(y)
    expected = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=500)(model(x), y)
    assert_close(gaussian_elbo(model, x, y, likelihood.task_noises, 500), expected)


def test_statistics_of_shards_add_up_across_strips(make_gp):
    x = 5 * torch.randn(400, 2, dtype=torch.float64)
    strategy = make_gp(x[:300].split(150), jitter=1e-6).variational_strategy
    halves = [Statistics.zeros(strategy.q), Statistics.zeros(strategy.q)]
    for statistics, rows in zip(halves, x.split(200), strict=True):
        statistics.add(strategy.project(rows), rows[:, 0])
    features = torch.cat(strategy.project(x).features)
    assert_close((halves[0].gram + halves[1].gram).tril(), (features @ features.T).tril())
    assert_close(halves[0].correlation + halves[1].correlation, features @ (x[:, 0] - 0.2))


def test_the_evidence_is_exact_above_gpytorchs_iterative_threshold(make_gp):
    x = torch.randn(900, 2, dtype=torch.float64)
    model, y = make_gp([x[:1]]), x[:, 0].sin()
    assert_close(900 * exact_evidence(model, x, y, NOISE), noisy_prior(model, x).log_prob(y))


@pytest.mark.parametrize("noises", [1, 3])
def test_the_evidence_of_several_outputs_and_its_gradient(make_gp, x, y, noises):
    model, (y, noise) = make_gp([x[:1]], outputs=3), several(y)
    noise = noise[:noises].requires_grad_()
    expected = noisy_prior(model, x, noise[:, None, None]).log_prob(y.T).sum() / len(x)
    evidence = exact_evidence(model, x, y, noise)
    wanted = [noise, *model.covar_module.parameters(), *model.mean_module.parameters()]
    assert_close(evidence, expected)
    assert_close(torch.autograd.grad(evidence, wanted), torch.autograd.grad(expected, wanted))


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu", torch.bfloat16), lambda: torch.device("meta")]
)
def test_fitting_ignores_autocast_and_the_default_device(make_gp, x, y, context):
    x, y = x.float(), y.float()

    def fit(model):
        fit_closed_form(model, x, y, 2 * NOISE)
        bounds = climb(model, x, y, NOISE, lr=0.5, steps=2), collapsed_bound(model, x, y, NOISE)
        return *bounds, exact_evidence(model, x, y, NOISE)

    models = [make_gp(x[:12].split(6), jitter=1e-4) for _ in range(2)]
    with context():
        result = fit(models[0])
    assert_close(result, fit(models[1]), rtol=0.02, atol=0)


def climb(model, x, y, noise, lr, steps):
    optimizer = NaturalGradient(model.variational_strategy.q, len(x), lr)

    def closure():
        optimizer.zero_grad()
        (-gaussian_elbo(model, x, y, noise, len(x))).backward()

    for _ in range(steps):
        optimizer.step(closure)
    return len(x) * gaussian_elbo(model, x, y, noise, len(x))


def test_one_natural_step_solves_a_gaussian_problem(make_gp, x, y):
    model, (y, noise) = make_gp([x[:12]], moved=True, outputs=3), several(y)
    assert_close(climb(model, x, y, noise, lr=1.0, steps=1), collapsed_bound(model, x, y, noise))


@pytest.mark.parametrize("covariance", ["full", "shared"])
def test_natural_steps_on_two_blocks_reach_the_closed_form(make_gp, x, y, covariance):
    model, (y, noise) = make_gp([x[:3], x[3:6]], outputs=3, covariance=covariance), several(y)
    noise = noise + 0.5
    best = collapsed_bound(model, x, y, noise)
    assert_close(climb(model, x, y, noise, lr=0.7, steps=100), best, atol=0.02, rtol=0)


def test_a_natural_step_towards_a_negative_precision_is_shortened(make_gp, x):
    model = make_gp([x[:6]])
    q = model.variational_strategy.q
    (-100 * model(x).variance.sum() + q.kl_divergence()).backward()
    NaturalGradient(q, num_data=1, lr=1.0).step()
    assert 1.3 < torch.linalg.matrix_norm(q.blocks[0].root, 2) ** 2 <= 2


def test_a_mask_gives_the_evidence_of_the_rows_that_it_keeps():
    x, y = torch.randn(9, 2).double(), torch.randn(9, 2).double()
    model, mask = gp.SparseGP(gp.scaled_kernel(2), [x], outputs=2), torch.arange(9) % 3 > 0
    both = (
        gp.exact_evidence(model, x, y, 0.1, mask),
        gp.exact_evidence(model, x[mask], y[mask], 0.1),
    )
    torch.testing.assert_close(*both)
    torch.testing.assert_close(
        *(torch.autograd.grad(e, model.covar_module.parameters()) for e in both)
    )


def test_in_a_step_a_failed_factorisation_is_nan_until_the_jitter_has_grown_enough():
    matrix = torch.ones(2, 2).double() - 1e-5 * torch.eye(2)
    for failures in range(5):
        with without_waits(torch.tensor(float(failures))):
            assert cholesky(matrix).isfinite().all() == (failures >= 3)
