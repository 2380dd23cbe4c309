"""A regression's `mean` is the target's mean, whatever the noise looks like."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.means import ConstantMean
from scipy import stats
from torch import nn
from torch.testing import assert_close

from lit_pso.data import TensorData
from lit_pso.gp.balance import Balance
from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.noise import Noise
from lit_pso.gp.predictive import Continuous
from lit_pso.modules import FunctionalBNN, GPRegression, Regression
from lit_pso.training import fit

GRID = torch.linspace(-2, 2, 200, dtype=torch.float64)[:, None]


def fitted(x, y, model=None, **options):
    model = model or GPRegression(
        **{"inducing": [24], "hyper_rows": 160, "hyper_steps": 25} | options
    )
    rows = TensorData(x, y, 0.1, 0, batch_size=512)
    fit(model, rows, enable_progress_bar=False)
    return model.cpu()


def inputs(rows):
    return 4 * torch.rand(rows, 1, dtype=torch.float64) - 2


def claims(x):
    """Mostly zeros, with a mean of 3,000 times the chance of a claim."""
    sizes = torch.distributions.Gamma(4.0, 4 / 3000).sample(x.shape).double()
    return sizes * (torch.rand_like(x) < (x - 2).sigmoid())


@pytest.mark.parametrize(
    ("likelihood", "decimals"), [("auto", 2), ("auto", 0), ("student_t", 2), ("count", 0)]
)
def test_claims_that_are_mostly_zeros_get_their_average(likelihood, decimals):
    y = claims(x := inputs(1000)).round(decimals=decimals)
    found = fitted(x, y, likelihood=likelihood).predict(GRID)
    assert found["mean"].mean().item() == pytest.approx(y.mean().item(), rel=0.1)
    assert min(found["mean"].min(), found["lower"].min()) >= 0
    if likelihood != "student_t":
        assert (found["mean"] - 3000 * (GRID[:, 0] - 2).sigmoid()).abs().mean() < 160


def test_a_warp_that_misjudges_the_noise_keeps_the_average():
    y = (x := inputs(600)).exp() * torch.distributions.Gamma(0.5, 0.5).sample(x.shape)
    assert fitted(x, y, likelihood="warped")(GRID).mean.mean().item() == pytest.approx(
        y.mean().item(), rel=0.15
    )


@pytest.mark.parametrize(("seed", "size"), [(0, 30), (1, 30), (2, 5), (3, 1e5)])
def test_symmetric_outliers_leave_the_curve_alone_and_raise_no_doubt(seed, size):
    torch.manual_seed(seed)
    y = (2 * (x := inputs(500))).tanh() + 0.1 * torch.randn_like(x)
    y[::25] += size * torch.randn_like(y[::25])
    model = fitted(x, y)
    assert (model(GRID).mean - (2 * GRID).tanh()).square().mean().sqrt() < 0.035
    assert not model.verdict.doubts


def test_outliers_on_one_side_are_part_of_the_mean():
    y = (x := inputs(500)).sin() + 0.1 * torch.randn_like(x)
    y[::20] += 20
    assert fitted(x, y)(GRID).mean.mean() == pytest.approx(1, abs=0.25)


def test_a_small_group_with_large_bills_is_predicted():
    is_business = (torch.arange(400) % 20 == 0).double()[:, None]
    x = torch.cat([is_business, inputs(400)], 1)
    y = (80 + 10 * x[:, 1:] + 2220 * is_business) * (1 + 0.07 * torch.randn_like(is_business))
    means = fitted(x, y)(torch.tensor([[0.0, 0.0], [1.0, 0.0]])).mean
    assert means.flatten().tolist() == pytest.approx([80, 2300], rel=0.06)


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: Regression(steps=60),
        lambda: FunctionalBNN(steps=10, functions=16, prior_steps=5),
    ],
    ids=["gp", "network", "bnn"],
)
def test_tips_that_are_often_nothing_get_no_negative_mean(make):
    y = ((x := inputs(200)) > 0) * (2 + x + 0.3 * torch.randn_like(x)).abs()
    found = fitted(x, y, make()).predict(2 * GRID)
    assert all(values.min() >= 0 for values in found.values())
    assert found["mean"][50:150].mean().item() == pytest.approx(y.mean().item(), rel=0.25)


def test_a_sample_is_balanced_to_the_average_of_all_rows_where_the_model_foresees_nothing():
    y, balance = torch.randn(50, 1, dtype=torch.float64), Balance()
    balance.start(y)
    balance.fit(torch.zeros_like(y), y, average=torch.tensor([0.7]))
    assert balance.shift.item() == pytest.approx(0.7)
    balance.fit(y - 1, y, average=torch.tensor([0.7]))
    assert balance.shift.item() == pytest.approx(1)


def test_students_tails_go_on_for_ever():
    zero, y = torch.zeros(1, dtype=torch.float64), np.array([1e4, -1e8])
    found = Continuous(zero, zero, zero + 1, dof=2).log_prob(torch.tensor(y))
    assert found.tolist() == pytest.approx(stats.t(2).logpdf(y))


def test_leaving_a_subject_out_in_closed_form_equals_refitting():
    rows = Rows(x := inputs(12), x.sin(), group=torch.arange(12) // 3)
    exact = Exact(RBFKernel(), ConstantMean(), nn.Parameter(torch.tensor([-2.0])), Noise()).double()
    assert_close(
        [part[:3] for part in exact.left_out(rows)],
        list(exact.marginals(rows.take(slice(3, None)), x[:3])),
    )


@pytest.mark.parametrize(("rows", "said"), [(20, "inputs of 18 training rows"), (400, None)])
def test_a_fit_says_when_its_checkpoint_holds_rows(rows, said):
    y = (x := inputs(rows)).sin() + 0.1 * torch.randn_like(x)
    notes = " ".join(fitted(x, y, search=False, likelihood="gaussian").verdict.notes)
    assert said in notes if said else "training rows" not in notes
