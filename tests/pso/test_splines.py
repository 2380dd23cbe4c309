"""The spline surface, and the screened down samples that train it."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lit_pso
from datamodules import Columns, RotatedColumns
from lit_pso import UserError, pso
from lit_pso.data import TensorData, TwoTensors
from lit_pso.modules import PSO, Density, HeldExponentialLR, Ratio
from lit_pso.nets import BlockDiagonalSurface, SplineSurface
from tests.families.loaders import stock_trainer


def test_it_is_the_sum_of_numpys_interpolations_along_its_directions():
    surface, x = (
        SplineSurface(2, 3, (2, 8, 256), network=None).double(),
        torch.randn(50, 2).double(),
    )
    surface.fit(x[:10])
    for parameter in surface.requires_grad_(False).parameters():
        parameter.normal_()
    along = (x - surface.mean) @ surface.unmixing @ (surface.start + 0.002 * surface.turn)
    shares = ((along - surface.low) / surface.span).clamp_max(1 - 0.5 / 256)
    assert (shares < 0).any()  # Some points lie beyond the fitted ones.
    expected = sum(
        rate * np.interp(share, np.linspace(0, 1, len(row)), row)
        for knots, rate in zip(surface.knots, (1, 1, 0.5), strict=True)
        for share, row in zip(shares.T, knots, strict=True)
    )
    assert_close(surface(x), torch.tensor(expected))


def test_fine_knots_stay_at_zero_under_noise_and_follow_a_steady_force():
    surface = SplineSurface(1, 1, (4, 256), network=None, shrinkage=0.3)
    surface.shrink_after(optimizer := torch.optim.Adam(surface.parameters(), 0.01))
    coarse, fine = surface.knots
    for _ in range(300):
        coarse.grad, fine.grad = torch.full_like(coarse, -1), torch.randn_like(fine)
        fine.grad[0, 0] -= 1
        optimizer.step()
    assert_close(coarse, torch.full_like(coarse, 3))
    assert fine[0, 0] > 0.5
    assert fine[0, 1:].abs().median() == 0


def test_screening_leaves_the_down_force_unbiased():
    heights, instance = (3 * torch.randn(40)).requires_grad_(), pso.NCE(down_weight=5)

    def gradient(down, weights=1.0):
        loss = pso.force_loss(instance, torch.zeros(1), down, down_weights=weights)
        return torch.autograd.grad(loss, heights)[0]

    choices = (pso.screen(instance.magnitudes(heights)[1], 8) for _ in range(1000))
    mean = torch.stack([gradient(heights[chosen], weights) for chosen, weights in choices]).mean(0)
    assert_close(mean, gradient(heights), atol=0.007, rtol=0)
    assert pso.screen(torch.zeros(5), 2)[1].tolist() == [1, 1]


@pytest.mark.needs_force
def test_it_carves_625_rotated_modes_out_of_a_gaussian(tmp_path):
    instance, surface = pso.LDE(0.25, down_weight=10), partial(SplineSurface, pieces=(8, 32, 256))
    data = RotatedColumns(4, rows=30_000, held_out_rows=2000)
    model = PSO(surface, instance, pso.Gaussian, down_per_up=8, lr=0.04, linked=True, screened=True)
    (trainer := stock_trainer(max_steps=300)).fit(model, data)
    trainer.save_checkpoint(tmp_path / "pso.ckpt")
    test, model = data.split("test"), lit_pso.load(tmp_path / "pso.ckpt").requires_grad_(False)
    assert (model.points(test.x).log_down - test.truth).square().mean() > 4
    assert (model(test.x) - test.truth).square().mean() < 0.25


@pytest.mark.needs_force
def test_a_density_takes_it_as_its_surface():
    model = Density(partial(SplineSurface, pieces=(8, 64)), pso.Gaussian, steps=100, lr=0.1)
    stock_trainer(max_steps=100).fit(model, Columns(1, rows=5000, held_out_rows=1000))
    assert model.progress.metrics["val/lsqr"] < 0.15
    assert_close(model.density.tilt.surface.low, model.online.low)


def test_splines_span_what_reaches_them_behind_other_layers():
    first, splines = torch.nn.Linear(3, 1), SplineSurface(1, 1)
    torch.nn.init.constant_(first.bias, 100)
    model, x = PSO(torch.nn.Sequential(first, splines), down=pso.Gaussian), torch.randn(500, 3)
    stock_trainer(max_steps=1).fit(model, TensorData(x))
    assert splines.mean.item() == pytest.approx(100, abs=0.5)


def test_each_replica_of_a_ratio_fits_its_splines_to_both_samples():
    model, up = Ratio(surface=SplineSurface, folds=2, trees=1), torch.randn(300, 2)
    stock_trainer(max_steps=1).fit(model, TwoTensors(up, torch.randn(300, 2) + 1))
    spans = [part.span for part in model.modules() if isinstance(part, SplineSurface)]
    assert len(spans) == 4
    assert all(4 < span.min() < span.max() < 9.5 for span in spans)


def test_a_linked_surface_starts_at_the_down_density_and_has_its_support():
    x, box = torch.rand(200, 1), torch.distributions.Uniform(0.0, 2.0)
    model = PSO(SplineSurface, down=box, lr=1e-9, linked=True)
    (trainer := stock_trainer(max_steps=1)).fit(model, TensorData(x))
    heights = model(torch.tensor([[0.5], [3.0]])).detach()
    assert_close(heights, torch.tensor([0.5, 0.0]).log())
    assert 0 < trainer.test(model, TensorData(4 * x), verbose=False)[0]["test/logistic_loss"] < 1.38
    with pytest.raises(UserError, match=r"no density at \d+ training rows"):
        stock_trainer(max_steps=1).fit(PSO(down=box, linked=True), TensorData(4 * x))


def test_a_row_that_falls_outside_the_box_does_not_spoil_a_linked_fit():
    model = PSO(down=partial(pso.Box, margin=0.001), linked=True)
    data = Columns(2, rows=20, held_out_rows=5, fresh=True)
    stock_trainer(max_steps=5).fit(model, data)
    assert model(data.split("val").x).isfinite().all()


def test_the_papers_networks_and_schedule_have_its_figures():
    for size, weights in (16, 72_001), (64, 902_401):
        net = BlockDiagonalSurface(20, 50, size, 5, frequencies=(), xavier=True)
        assert sum(p.numel() for p in net.parameters()) == weights
        assert net.hidden[2].weight.var().item() == pytest.approx(1 / size, rel=0.05)
    optimizer, rates = torch.optim.SGD(net.parameters(), 1.0), []
    schedule = HeldExponentialLR(optimizer, hold=1, end=4, final_lr=1e-3)
    for _ in range(6):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([1, 1, 0.1, 0.01, 0.001, 0.001])


def test_fresh_batches_repeat_no_row():
    data = Columns(2, rows=100, fresh=True, batch_size=50)
    rows = torch.cat([data.split("train").x, *(batch.x for batch in data.train_dataloader())])
    assert len(rows.unique(dim=0)) == 200
