import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Columns, RotatedColumns, Spiral, Table
from lit_pso import UserError
from lit_pso.data import TensorData, sampling
from lit_pso.data.dequantising import resolutions
from lit_pso.data.scaling import DensityScaling
from lit_pso.data.splitting import split_rows


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(0, 9))
def test_a_split_uses_each_row_once_and_keeps_twins_together(values, seed):
    hashes = np.array(values)
    shares = split_rows(hashes, 0.2, 0.1, seed)
    assert sorted(torch.cat(list(shares.values())).tolist()) == list(range(len(values)))
    sides = [set(hashes[rows.numpy()]) for rows in shares.values()]
    assert sum(map(len, sides)) == len(set(values))
    assert torch.equal(split_rows(hashes, 0.0, 0.1, seed)["test"], shares["test"])


def test_no_twin_of_the_white_wines_crosses_the_split(real_data):
    path = real_data / "tables/winequality-white.csv"
    data = Table(path, exclude=["quality"], dequantise=False)
    splits = [data.split(name).x for name in ("train", "val", "test")]
    assert sum(len(x.unique(dim=0)) for x in splits) == 4898 - 937
    assert [len(x) / 4898 for x in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.002)


@given(st.integers(4, 60), st.integers(1, 20), st.integers(1, 4), st.booleans())
def test_devices_share_out_a_pass_without_repeats(rows, size, ranks, ordered):
    batches = []
    for rank in range(ranks):
        order = torch.Generator().manual_seed(0)
        with mock.patch.object(sampling, "placement", return_value=(rank, ranks)):
            own = (
                sampling.every_row(rows, size)
                if ordered
                else sampling.shuffled_rows(rows, size, order)
            )
        batches += own
    seen = torch.cat(batches)
    if ordered:
        assert seen.sort().values.tolist() == list(range(rows))
    else:
        assert {len(batch) for batch in batches} == {max(1, min(size, rows // ranks))}
        assert len(seen.unique()) == min(rows, len(seen))


def test_each_cause_of_an_infinite_density_gets_noise():
    a, b, c, d = torch.randn(4, 2000, dtype=torch.float64)
    rounded = c.round(decimals=1)
    rounded[:20] = c[:20]
    columns = [a, b, a - 2 * b, rounded, torch.full_like(a, 5), (a > 0).double(), d.relu()]
    widths = resolutions(torch.stack(columns, 1))
    assert widths == pytest.approx([0, 0, 0.022, 0.1, 0.005, 1, 0.004], rel=0.15)


def test_training_rows_get_fresh_noise_within_their_cell(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(400) % 50)
    data, rows = Table(tmp_path / "t.npy"), torch.arange(100)
    data.split("train")
    first, second = (data.training_batch(rows, torch.manual_seed(s)).x for s in (0, 1))
    assert torch.equal(first.round(), second.round())
    assert float((first - second).std()) == pytest.approx(math.sqrt(1 / 6), rel=0.2)


def test_density_scaling_is_invertible_and_has_autograds_jacobian():
    a, b, c = torch.randn(3, 3000, dtype=torch.float64)
    x = torch.stack([1e6 + a, (2 * b).exp(), 3 * a + 1e-3 * c], 1)
    scaling = DensityScaling(3)
    scaling.fit(x)
    torch.testing.assert_close(scaling.inverse(scaling(x)), x)
    jacobians = torch.func.vmap(torch.func.jacrev(scaling))(x[:5])
    torch.testing.assert_close(scaling.log_det(x[:5]), jacobians.slogdet()[1])
    assert scaling.warp.warped.tolist() == [False, True, False]
    assert torch.linalg.eigvalsh(scaling(x).T.cov()).min() > 0.8


@pytest.mark.parametrize("toy", [Spiral(), Columns(2), RotatedColumns(2)], ids=lambda t: type(t))
def test_a_toy_is_normalised_and_its_samples_have_its_entropy(toy):
    axis = torch.linspace(-4.5, 4.5, 360, dtype=torch.float64)
    log_prob = torch.cat([toy.log_prob(x) for x in torch.cartesian_prod(axis, axis).split(2048)])
    mass = log_prob.exp() * (axis[1] - axis[0]) ** 2
    assert float(mass.sum()) == pytest.approx(1, abs=0.01)
    expected = (mass * log_prob).nansum()
    assert float(toy.split("test").truth.mean()) == pytest.approx(float(expected), abs=0.04)


def test_tensors_with_nan_are_refused():
    with pytest.raises(UserError, match=r"x has NaN or infinity at index \[1, 0\]"):
        TensorData(np.array([[0.0], [np.nan]]))


@pytest.mark.parametrize(("free", "device"), [(10**6, "meta"), (10**3, "cpu")])
def test_rows_stay_on_the_device_if_they_fit(monkeypatch, free, device):
    data = TensorData(torch.randn(100, 2))
    data.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("meta")))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (free, 10**9))
    assert data.training_batch(torch.arange(5), torch.Generator()).x.device.type == device
    assert data.val_dataloader().split is data.val_dataloader().split
