"""The structure and the noise law that a default GP finds, on data with a known answer."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.means import ConstantMean
from scipy import integrate, stats
from torch import nn
from torch.testing import assert_close

import lit_pso
from lit_pso import UserError
from lit_pso.data import TensorData
from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.noise import Noise
from lit_pso.gp.predictive import Continuous, Counts
from lit_pso.gp.seasons import strongest_frequency
from lit_pso.modules import BackboneGPRegression, GPClassification, GPRegression
from lit_pso.training import fit

GRID = torch.linspace(-2, 2, 50, dtype=torch.float64)[:, None]


def fitted(x, y, kind=GPRegression, data=None, **options):
    model = kind(**{"hyper_steps": 30} | options)
    fit(model, TensorData(x, y, 0.15, 0, **data or {}), enable_progress_bar=False)
    return model.cpu()


def inputs(rows=250):
    return 4 * torch.rand(rows, 1, dtype=torch.float64) - 2


def test_a_yearly_season_is_found_in_dates_and_forecast(cli, tmp_path, capsys):
    days = pd.Series(pd.date_range("2010-01-01", periods=260, freq="14D"))
    years = np.arange(260) * 14 / 365.25
    truth = 0.5 * years + np.sin(2 * np.pi * years)
    table = pd.DataFrame(
        {"day": days.dt.strftime("%d.%m.%Y"), "y": truth + 0.1 * torch.randn(260).numpy()}
    )
    table[:220].to_csv(tmp_path / "past.csv", index=False)
    table.assign(day=days)[220:].to_csv(tmp_path / "future.csv", index=False)
    flags = (
        "--data.path",
        tmp_path / "past.csv",
        "--data.target",
        "y",
        "--trainer.default_root_dir",
        tmp_path,
    )
    cli("fit", "--config", "configs/gp_regression.yaml", *flags)
    assert "a season of 36" in capsys.readouterr().out
    best = next(tmp_path.rglob("best.ckpt"))
    cli(
        "predict",
        "--ckpt_path",
        best,
        "--input",
        tmp_path / "future.csv",
        "--output",
        tmp_path / "o.csv",
    )
    out = pd.read_csv(tmp_path / "o.csv")
    assert np.abs(out["mean"] - truth[220:]).max() < 0.2
    assert table.y[220:].reset_index(drop=True).between(out.lower, out.upper).mean() > 0.85
    assert lit_pso.load(best)(table[220:]).mean[:, 0].tolist() == pytest.approx(out["mean"])


def test_a_random_walk_has_no_season():
    time, walks = np.arange(200.0), np.random.default_rng(0).normal(size=(30, 200)).cumsum(1)
    tempting = next(y for y in walks if strongest_frequency(time, y, np.empty((200, 0)))[0])
    assert not fitted(time[:, None], tempting).gp.covar_module.structure.seasons


def test_gross_outliers_leave_the_curve_alone():
    y = (x := inputs()).sin() + 0.1 * torch.randn_like(x)
    y[::40] += 8
    model = fitted(x, y, data={"wild": "keep"})
    assert model.noise_model.dof
    assert (model(GRID).mean - GRID.sin()).square().mean().sqrt() < 0.04


def test_intervals_follow_noise_that_varies():
    y = (x := inputs(400)).sin() + 0.2 * x.exp() * torch.randn_like(x)
    law = fitted(x, y).predictive(GRID[5:-5])
    ratio = (law.icdf(0.975) - law.icdf(0.025)) / (2 * 1.96 * 0.2 * GRID[5:-5].exp())
    assert 0.65 < ratio.min() < ratio.max() < 1.5


def test_counts_get_their_rate_and_whole_intervals():
    x = inputs(400)
    law = fitted(x, torch.poisson(x.exp())).predictive(GRID)
    assert (law.mean / GRID.exp()).log().square().mean().sqrt() < 0.2
    assert law.icdf(0.025).min() == 0
    assert (law.icdf(0.975) - torch.tensor(stats.poisson.ppf(0.975, GRID.exp()))).abs().max() <= 2


def test_a_target_that_spans_decades_is_warped():
    y = (2 * (x := inputs()) + 0.3 * torch.randn_like(x)).exp()
    law = fitted(x, y).predictive(GRID)
    assert (law.icdf(0.025).log() - (2 * GRID - 1.96 * 0.3)).abs().max() < 0.3


@pytest.mark.parametrize(("likelihood", "needs"), [("count", "whole"), ("warped", "above 0")])
def test_a_forced_law_that_the_target_rules_out_is_refused(likelihood, needs):
    with pytest.raises(UserError, match=needs):
        fitted(x := inputs(30), x, likelihood=likelihood, hyper_steps=1)


def test_a_weight_is_a_precision():
    """A tenth of the rows are exact, and only their weights say so."""
    x, weight = inputs(200), torch.where(torch.arange(200) % 10 == 0, 1e4, 1.0).double()
    y = x.sin() + torch.randn_like(x) / weight[:, None].sqrt()
    model = fitted(x, y, data={"weight": weight}, likelihood="gaussian")
    assert (model(GRID).mean - GRID.sin())[5:-5].abs().max() < 0.04


def test_a_classifier_of_many_inputs_keeps_up_with_the_true_linear_rule():
    x = torch.randn(1500, 40, dtype=torch.float64)
    labels = (x.sum(1) > 0).long()
    model = fitted(x[:500], labels[:500], GPClassification, inducing=[32], steps=0, hyper_rows=128)
    assert (model(x[500:]).mode == labels[500:]).double().mean() > 0.9


def test_training_a_backbone_finds_what_its_start_hides():
    x, errors = torch.randn(400, 2, dtype=torch.float64), []
    for steps in (0, 60):
        net = nn.Linear(2, 1)
        net.weight.data = torch.tensor([[1.0, 0.6]])
        options = {
            "backbone": net,
            "tuning_steps": steps,
            "backbone_lr": 0.03,
            "likelihood": "gaussian",
        }
        model = fitted(
            x, x[:, 0].sin(), BackboneGPRegression, inducing=[16], hyper_rows=64, **options
        )
        errors.append((model(x).mean[:, 0] - x[:, 0].sin()).std())
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("options", [{}, {"dof": 3.0}, {"knee": 2.0}], ids=str)
def test_a_predictive_law_agrees_with_its_own_density(options):
    law = Continuous(*torch.tensor([[0.3], [0.2], [0.5]], dtype=torch.float64), **options)

    def integral(upper, power=0):
        def value(y):
            return y**power * math.exp(law.log_prob(torch.tensor([y]).double()))

        return integrate.quad(value, 1e-9 if law.knee else -np.inf, upper)[0]

    assert integral(float(law.icdf(0.9))) == pytest.approx(0.9, abs=1e-4)
    assert integral(np.inf, 1) == pytest.approx(float(law.mean), abs=1e-3)


def test_a_prediction_in_inference_mode_leaves_later_ones_differentiable():
    zero, noise = torch.zeros(1).double(), torch.ones(1).double()
    with torch.inference_mode():
        usual = Continuous(zero, zero, noise, dof=7.25).stddev
    Continuous(zero, zero, noise.requires_grad_(), dof=7.25).stddev.backward()
    assert noise.grad.item() == pytest.approx(usual.item() / 2)


def test_the_laws_reduce_to_students_and_poissons():
    zero, y = torch.zeros(1, dtype=torch.float64), torch.arange(9.0).double()
    assert Continuous(zero, zero, zero + 1, dof=2).log_prob(y).tolist() == pytest.approx(
        stats.t(2).logpdf(y), abs=2e-3
    )
    assert Counts(zero + 1, zero, zero).log_prob(y).tolist() == pytest.approx(
        stats.poisson(math.e).logpmf(y), abs=1e-4
    )


def test_leaving_a_row_out_in_closed_form_equals_refitting():
    rows = Rows(x := inputs(12), x.sin())
    exact = Exact(RBFKernel(), ConstantMean(), nn.Parameter(torch.tensor([-2.0])), Noise()).double()
    assert_close(
        [part[:1] for part in exact.left_out(rows)],
        list(exact.marginals(rows.take(slice(1, None)), x[:1])),
    )


@pytest.mark.parametrize("dof", [0, 3])
def test_validation_rows_find_tails_and_spread_only_where_they_are(dof):
    x, zero = inputs(2000), torch.zeros(2000, 1, dtype=torch.float64)
    y = (
        torch.tensor(stats.t.rvs(dof, size=(2000, 1), random_state=0)) * (x / 2).exp()
        if dof
        else torch.randn_like(x)
    )
    law = Noise().refitted(x, y, zero, zero, y.var(0), tails=True)
    assert law.dof == dof
    variances = law.factor(GRID[[12, 37]], zero[:2])[:, 0]
    assert float(variances[1] / variances[0]) == pytest.approx(math.exp(2 * (dof > 0)), rel=0.3)
