import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch.testing import assert_close

from lit_pso.core.errors import UserError
from lit_pso.gp import (
    BernoulliLikelihood,
    ClassLikelihood,
    RobustMaxLikelihood,
    SoftmaxLikelihood,
    calibration,
)

LIKELIHOODS = [BernoulliLikelihood(), SoftmaxLikelihood(4), RobustMaxLikelihood(4, epsilon=0.05)]
each_likelihood = pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=lambda x: type(x).__name__)


def marginals(likelihood, rows=6):
    shape = (rows,) if likelihood.outputs is None else (rows, likelihood.outputs)
    labels = torch.randint(likelihood.num_classes, (rows,))
    return labels, torch.randn(shape).double(), 0.5 + torch.rand(shape).double()


def test_every_likelihood_is_tested():
    shipped = {c for c in ClassLikelihood.__subclasses__() if c.__module__.startswith("lit_pso")}
    assert {type(likelihood) for likelihood in LIKELIHOODS} == shipped


@each_likelihood
def test_expectations_agree_with_monte_carlo(likelihood):
    labels, mean, variance = marginals(likelihood)
    given_f = likelihood(torch.distributions.Normal(mean, variance.sqrt()).sample([100_000]))
    expected = likelihood.expected(labels, mean, variance)
    assert_close(expected, given_f.log_prob(labels).mean(0), atol=0.03, rtol=0)
    probs = likelihood.log_probs(mean, variance).exp()
    assert_close(probs, given_f.probs.mean(0), atol=0.015, rtol=0)
    assert_close(probs.sum(1), torch.ones(6).double())


@each_likelihood
def test_a_row_depends_on_no_other_row_and_no_default_device(likelihood):
    labels, mean, variance = marginals(likelihood)
    whole = likelihood.log_probs(mean, variance), likelihood.expected(labels, mean, variance)
    with torch.device("meta"):
        assert_close(likelihood.log_probs(mean[2:3], variance[2:3]), whole[0][2:3])
        assert_close(likelihood.expected(labels[2:3], mean[2:3], variance[2:3]), whole[1][2:3])


@each_likelihood
def test_the_regression_targets_stand_for_their_labels(likelihood):
    labels = torch.arange(likelihood.num_classes)
    assert torch.equal(likelihood(likelihood.regression_targets(labels)).probs.argmax(1), labels)


@each_likelihood
def test_it_trains_with_gpytorchs_elbo(likelihood, make_gp, x):
    labels = (x[:, 0] > 0).long()
    model = make_gp([x[:4], x[4:8]], outputs=likelihood.outputs)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(25):
        optimizer.zero_grad()
        (-elbo(model(x), labels)).backward()
        optimizer.step()
    assert likelihood.log_marginal(labels, model.eval()(x)).mean() > -0.4


def test_bernoulli_agrees_with_gpytorchs_and_stays_finite_in_the_tails():
    ours, theirs = BernoulliLikelihood(), gpytorch.likelihoods.BernoulliLikelihood().double()
    labels, mean, variance = marginals(ours)
    f = MultivariateNormal(mean, variance.diag())
    expected = theirs.expected_log_prob(labels.double(), f)
    assert_close(ours.expected_log_prob(labels, f), expected, atol=1e-3, rtol=0)
    assert_close(ours(f).probs[:, 1], theirs(f).probs)
    assert ours.log_probs(torch.tensor([40.0]), torch.zeros(1))[0, 0] == pytest.approx(-804.6, 1e-4)


@pytest.mark.parametrize("kind", [SoftmaxLikelihood, RobustMaxLikelihood])
def test_a_batch_as_large_as_the_number_of_classes_is_not_transposed(kind):
    labels, likelihood = torch.arange(10).roll(1), kind(10)
    f = MultitaskMultivariateNormal(20 * torch.eye(10)[labels], torch.eye(100))
    assert torch.equal(likelihood(f).probs.argmax(1), labels)
    assert likelihood.expected_log_prob(labels, f).min() > -0.01
    assert not list(likelihood.parameters())


def test_impossible_settings_are_refused():
    with pytest.raises(UserError, match="Use SoftmaxLikelihood"):
        BernoulliLikelihood(3)
    with pytest.raises(UserError, match="at least two classes"):
        SoftmaxLikelihood(1)
    with pytest.raises(UserError, match="epsilon"):
        RobustMaxLikelihood(3, epsilon=0.0)


@pytest.mark.parametrize("truth", [0.4, 3.0])
def test_calibration_recovers_a_known_miscalibration(truth):
    logits = 2 * torch.randn(20_000, 3)
    labels = torch.distributions.Categorical(logits=logits / truth).sample()
    assert calibration.temperature(logits.log_softmax(1), labels) == pytest.approx(truth, rel=0.05)
    variances = 0.1 + torch.rand(20_000, 2)
    errors = (truth * variances).sqrt() * torch.randn(20_000, 2)
    assert calibration.variance_scale(errors, variances) == pytest.approx([truth] * 2, rel=0.05)


def test_a_few_lucky_rows_barely_move_the_calibration():
    log_probs = torch.tensor([[0.8, 0.2]] * 3).log()
    assert calibration.temperature(log_probs, torch.zeros(3).long()) > 0.8
    assert calibration.variance_scale(torch.zeros(3), torch.ones(3)) > 0.7
