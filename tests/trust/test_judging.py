"""Baselines against independent answers, and each doubt on figures that deserve it."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LinearRegression

from lit_pso import modules
from lit_pso.data import Batch, Column, Schema, TensorData
from lit_pso.gp.conv import normal_equations
from lit_pso.metrics import baselines
from lit_pso.modules import judging
from lit_pso.modules.verdict import Verdict
from lit_pso.score import Tikhonov, entropy_surrogate, iterative
from lit_pso.training import make_trainer

PAIR = Schema([Column("a"), Column("b")], given=1)


def doubts(judge, metrics, *args):
    judge(verdict := Verdict(1000, metrics), *args)
    return " ".join(verdict.doubts)


def test_the_baselines_are_least_squares_and_the_gaussian_of_the_moments():
    x = torch.randn(5000, 3).double() @ torch.randn(3, 3).double() * torch.tensor([1, 1e3, 1e-3])
    expected = stats.multivariate_normal(
        x.mean(0), stats.Covariance.from_cholesky(torch.linalg.cholesky(x.T.cov()))
    )
    np.testing.assert_allclose(
        baselines.gaussian(x).log_prob(x[:9]), expected.logpdf(x[:9]), atol=0.01
    )
    line = LinearRegression().fit(x[:, :2], x[:, 2:]).predict(x[:9, :2])
    np.testing.assert_allclose(
        baselines.linear(x[:, :2], x[:, 2:], x[:9, :2]).mean, line, atol=1e-6
    )


def test_a_gaussians_information_is_right_for_gaussians_and_bounded_for_symbols():
    x, noise = torch.randn(2, 5000, 1).double()
    found = baselines.gaussian_information(x, x + noise, x, x + noise)
    assert found == pytest.approx(math.log(2) / 2, abs=0.03)
    found = baselines.gaussian_information(*[x.sign(), x.sign() + noise / 10] * 2)
    assert found == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.parametrize("labels", [False, True])
def test_a_fit_to_noise_warns_that_it_is_no_better(labels, caplog):
    x, y = torch.randn(1000, 2), torch.randn(1000)
    kind = modules.GPClassification if labels else modules.GPRegression
    model = kind([16], hyper_steps=15, hyper_rows=128, steps=0)
    make_trainer(enable_progress_bar=False).fit(model, TensorData(x, y > 0 if labels else y))
    name, truth = ("the class shares", -math.log(2)) if labels else ("the mean", -1.42)
    assert f"no better than {name}. Perhaps the inputs say nothing" in caplog.text
    assert model.verdict.baselines[name]["log_likelihood"] == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize(("accuracy", "said"), [(0.4, "too sure"), (0.11, "inputs say nothing")])
def test_a_poor_likelihood_is_blamed_on_the_inputs_only_if_the_labels_are_poor_too(accuracy, said):
    labels, metrics = torch.arange(1000) % 10, {"log_likelihood": -3.5, "accuracy": accuracy}
    assert said in doubts(judging.judge_classifier, metrics, labels, labels, 10)


@pytest.mark.parametrize(("own", "said"), [(-2.84, False), (-3.2, True), (math.nan, True)])
def test_a_density_may_tie_with_a_gaussian_but_not_lose(own, said):
    train, val = torch.randn(2, 5000, 2).double()
    found = doubts(judging.judge_density, {"log_likelihood": own}, train, val, 0, True)
    assert ("worse than a Gaussian" in found) == said


@pytest.mark.parametrize(
    ("metrics", "said"),
    [
        ({"rmse": 0.1, "coverage": 0.95}, None),
        ({"rmse": 0.3, "coverage": 0.95}, "worse than a linear model"),
        ({"rmse": 0.1, "coverage": 0.7}, "cover only 70%"),
    ],
)
def test_a_regression_is_held_to_a_line_and_to_its_intervals(metrics, said):
    x = torch.randn(1000, 1).double()
    rows, schema = Batch(x, x + 0.1 * torch.randn_like(x)), Schema([Column("a")], [Column("y")])
    found = doubts(judging.judge_regression, metrics, rows, rows, schema, lambda x: x)
    assert said in found if said else not found


@pytest.mark.parametrize(
    ("symbols", "own", "said"),
    [(50, 4.2, "the entropy of one side"), (50, -0.2, "below zero"), (10**9, 2, "or infinite")],
)
def test_mutual_information_is_held_to_its_bounds(symbols, own, said):
    x = torch.randint(symbols, (2000, 1)).double().repeat(1, 2)
    metrics = {"mutual_information": own, "mutual_information_se": 0.01}
    assert said in doubts(judging.judge_information, metrics, x, x, PAIR)


@pytest.mark.parametrize(
    ("shift", "loss", "said"), [(0, 1.6, "worse than equal"), (1, 1.39, "worse than two")]
)
def test_a_ratio_is_held_to_equal_densities_and_to_gaussians(shift, loss, said):
    sides = torch.randn(2000, 1).double() + shift, torch.randn(2000, 1).double()
    metrics = {"logistic_loss": loss} | dict.fromkeys(
        ["kl", "kl_se", "reverse_kl", "reverse_kl_se"], 0
    )
    assert said in doubts(judging.judge_ratio, metrics, sides, sides)


def test_draws_that_are_too_narrow_or_smear_a_spike_are_doubted():
    def curve(noise):
        a = torch.randn(2000).double()
        return torch.stack([a, (2 * a).sin() + a + noise * torch.randn(2000)], 1)

    rows = curve(0.4)
    assert not doubts(judging.judge_draws, {}, rows, curve(0.4), PAIR)
    assert "did not converge" in doubts(judging.judge_draws, {}, rows, curve(0.2), PAIR)
    assert "30 training rows are too few" in doubts(judging.judge_draws, {}, rows[:30], rows, PAIR)
    rows[:600, 1] = 0
    assert "of column 'b'" in doubts(judging.judge_draws, {}, rows, curve(0.4), PAIR)


@pytest.mark.parametrize(("share", "said"), [(1, False), (0.8, True)])
def test_an_information_below_that_of_one_pair_is_doubted(share, said):
    a, noise = torch.randn(2, 2000).double()
    rows, truth = torch.stack([a, a + noise / 2], 1), torch.tensor([math.log(5) / 2])
    assert ("too low" in doubts(judging.judge_shortfall, {}, rows, share * truth, PAIR)) == said


def test_conjugate_gradients_that_run_out_say_so(monkeypatch):
    monkeypatch.setattr(iterative, "_MAX_ITERATIONS", 2)
    with pytest.warns(UserWarning, match="did not converge in 2"):
        Tikhonov(width=1.0, penalty=1e-3).fit(torch.randn(50, 2))
    monkeypatch.setattr(normal_equations, "_MAX_ITERATIONS", 1)
    sums = normal_equations.NormalEquations(torch.zeros(3, 8, 8), torch.zeros(2, 1, 8))
    sums.add(torch.randn(2, 20, 8), torch.randn(20, 1))
    with pytest.warns(UserWarning, match="did not converge in 1"):
        sums.mean(0.01, torch.zeros(2, 1, 8))


def test_an_entropy_from_too_few_samples_warns():
    with pytest.warns(UserWarning, match="64 samples are too few for the entropy of 128"):
        entropy_surrogate(torch.randn(64, 128))
