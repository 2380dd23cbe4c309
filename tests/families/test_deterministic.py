"""Nothing uses an operator that CUDA refuses under `--trainer.deterministic true`."""

import re

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from lit_pso.core.tensors import nanmedian
from lit_pso.nets import Encoder
from tests.families.determinism import as_on_deterministic_cuda
from tests.families.runs import fit, results
from tests.shipped import ROOT

REFUSED = {
    "median": lambda x: x.median(0),
    "nanmedian": lambda x: x.nanmedian(dim=-1),
    "bincount": lambda x: torch.arange(16).bincount(x.detach().flatten()),
    "histc": lambda x: x.detach().histc(),
    "nll_loss2d": lambda x: functional.cross_entropy(x, torch.zeros(1, 4, 4).long()),
    "avg_pool2d": lambda x: functional.adaptive_avg_pool2d(x, 3).sum().backward(),
    "bilinear": lambda x: functional.interpolate(x, 7, mode="bilinear").sum().backward(),
    "reflection": lambda x: functional.pad(x, [1] * 4, mode="reflect").sum().backward(),
    "put": lambda x: x.take(torch.arange(2)).sum().backward(),
    "scatter_reduce": lambda x: x.scatter_reduce(0, x.long(), x, "prod"),
}


@pytest.mark.parametrize("operator", REFUSED)
def test_the_guard_refuses(operator):
    with as_on_deterministic_cuda(), pytest.raises(AssertionError, match=operator):
        REFUSED[operator](torch.rand(1, 1, 4, 4, requires_grad=True))


def test_a_family_fits_tests_and_predicts(name, tmp_path):
    with as_on_deterministic_cuda():
        model = fit(name, deterministic=True)
        metrics, _ = results(name, model, tmp_path / "predictions.csv")
    # In this mode torch fills new memory with NaN, so a read of it would show.
    assert torch.tensor(list(metrics.values())).isfinite().all()


def test_no_code_beyond_those_fits_takes_a_median_along_a_dimension():
    along = re.compile(r"\.(nan)?median\((-?\d|dim=)")
    files = [*ROOT.glob("lit_pso/**/*.py"), *ROOT.glob("datamodules/*.py")]
    assert [file.name for file in files if along.search(file.read_text("utf-8"))] == []


@pytest.mark.parametrize("rows", [1, 2, 7, 8])
def test_our_median_is_torchs(rows):
    x = torch.randint(5, (rows, 300)).double()
    x[torch.rand(rows, 300) < torch.linspace(0, 1, 300)] = torch.nan
    with as_on_deterministic_cuda():
        found = nanmedian(x, 0), nanmedian(x.T, -1)
    assert_close(found, (x.nanmedian(0).values,) * 2, equal_nan=True, atol=0, rtol=0)


def test_an_encoder_averages_large_images_down_with_a_gradient():
    encoder, x = Encoder([1, 48, 56], channels=2, hidden=3, code=2), torch.rand(2, 1, 48, 56)
    with as_on_deterministic_cuda():
        found = encoder(x)["conv"]
        found.sum().backward()
    assert_close(found, functional.adaptive_avg_pool2d(encoder.conv[:-1](x), 4).flatten(1))
