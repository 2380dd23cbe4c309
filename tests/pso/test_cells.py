import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_pso import pso
from lit_pso.pso.down.cells import Axis, CellScores

NAN = math.nan


def shaken(axes, x):
    """A table density with random weights, which must be normalised all the same."""
    down = pso.MaskedTable(axes, width=8, depth=2, components=3)
    down.fit_scores(x)
    for parameter in down.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return down.requires_grad_(False)


def mixed(rows=500):
    label, count = torch.randint(3, (rows,)), torch.poisson(torch.full((rows,), 6.0))
    amount = torch.randn(rows).double().exp() * (torch.rand(rows) < 0.6)
    axes = [Axis(range(3), closed=True, ordered=False), Axis([6], 1, whole=True), Axis([0.0])]
    return axes, torch.stack([label, count, amount], 1)


def test_masses_and_densities_sum_to_one_and_draws_follow_them():
    down = shaken(*mixed())
    edges = 0.05 * torch.linspace(-7, 10, 700).double().sinh()
    amounts = torch.cat([torch.zeros(1), (edges[1:] + edges[:-1]) / 2])
    grid = torch.cartesian_prod(
        torch.arange(3.0).double(), torch.arange(-8.0, 30).double(), amounts
    )
    mass = down.log_prob(grid).exp().view(3, 38, -1) * torch.cat([torch.ones(1), edges.diff()])
    assert float(mass.sum()) == pytest.approx(1, abs=0.01)
    draws = down.sample(20_000)
    shares = [(draws[:, 0] == 1), (draws[:, 1] == 6), (draws[:, 1] == 4), (draws[:, 2] == 0)]
    expected = [mass[1].sum(), mass[:, 14].sum(), mass[:, 12].sum(), mass[..., 0].sum()]
    assert torch.stack(shares).double().mean(1) == pytest.approx(torch.stack(expected), abs=0.012)


def test_a_rounded_column_has_a_density_beside_its_spike():
    x = (torch.randn(2000, 1).double().round(decimals=1) + 2).where(torch.rand(2000, 1) < 0.7, 2.0)
    down, grid = shaken([Axis([2.0], 0.1)], x), torch.arange(-200, 240).double()[:, None] / 10
    each = down.log_prob(grid).exp()
    assert float(each[220] + 0.1 * (each.sum() - each[220])) == pytest.approx(1, abs=0.01)


def test_a_column_that_follows_another_keeps_its_lag_whichever_is_known():
    start = 1e4 * torch.rand(1000).double()
    down = shaken([Axis(), Axis()], torch.stack([start, start + 1 + torch.rand(1000)], 1))
    given = torch.tensor([[NAN, NAN], [5e3, NAN], [NAN, 5e3]]).double().repeat(100, 1)
    rows = down.complete(given)
    assert torch.equal(rows.where(~given.isnan(), 0), given.nan_to_num())
    assert 1 <= rows.diff(dim=1).quantile(0.02) < rows.diff(dim=1).max() <= 2


def test_no_mass_is_spread_over_a_gap_between_modes():
    x = torch.randn(3000, 1).double() + 100 * (torch.rand(3000, 1) < 0.37)
    (scores := CellScores([Axis()])).fit(x)
    values = scores.values(torch.randn(20_000, 1))
    assert ((values - 50).abs() < 40).double().mean() < 0.002


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=40), st.sampled_from([0, 0.25, 1]))
def test_each_value_owns_its_own_score(values, step):
    x = (step or 0.37) * torch.tensor(values).double()[:, None]
    (scores := CellScores([Axis([float(x[0])], step, whole=step == 1)])).fit(x)
    cells = scores.encode(x)
    assert cells.log_factor.isfinite().all()
    np.testing.assert_allclose(scores.values(cells.score), x, atol=1e-6)
