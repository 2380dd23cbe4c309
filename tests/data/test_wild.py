"""Only evident codes are set aside. Other far values count, and decide no scaling."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from datamodules import RegressionTable
from lit_pso.core.outlying import outlying_cells
from lit_pso.data import TensorData
from lit_pso.data.dequantising import resolutions
from lit_pso.data.scaling import DensityScaling, InputScaling, Warp
from lit_pso.score import SSGE

LAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "prices": lambda rng, n: rng.lognormal(3, 0.7, n).round(2),
    "answers": lambda rng, n: rng.integers(1, 6, n),
    "flags": lambda rng, n: np.arange(n) % 2,
    "mostly zero": lambda rng, n: rng.exponential(size=n) * (rng.random(n) < 0.4),
}
TAME = LAWS | {
    "doses": lambda rng, n: rng.choice([0, 1, 10, 100, 1000], n),
    "a rare flag": lambda rng, n: np.arange(n) == 0,
    "zero or a salary": lambda rng, n: rng.normal(5e4, 500, n) * (rng.random(n) < 0.7),
    "two far clusters": lambda rng, n: rng.normal(size=n) + 1000 * (rng.random(n) < 0.4),
    "twenty decades": lambda rng, n: 10 ** rng.uniform(0, 20, n),
    "wholesale": lambda rng, n: np.append(rng.integers(5, 90, n), [999, 3520, 3800, 9999]),
    "one large bill": lambda rng, n: np.append(rng.normal(80, 20, n), 250_000),
}


def column(law, rows, seed=0):
    return torch.tensor(law(np.random.default_rng(seed), rows).astype(float))[:, None]


@pytest.mark.parametrize("law", TAME)
def test_an_ordinary_column_has_no_wild_cell(law):
    assert not any(
        outlying_cells(column(TAME[law], n, s)).any() for n in (100, 3000) for s in range(10)
    )


@given(
    st.sampled_from(list(LAWS)),
    st.sampled_from([-999, -9999, 99999, 1e30, -3.4e38]),
    st.sampled_from([(30, 1), (1000, 1), (1000, 50)]),
)
def test_a_code_for_a_gap_is_found_and_nothing_else(law, code, size):
    x = column(LAWS[law], size[0])
    x[: size[1]] = code
    assert torch.equal(outlying_cells(x), x == code)


@pytest.mark.parametrize(
    "codes", [[-9999] * 300, [-9999, -8888, 99999] * 5, range(5000, 9000, 200)]
)
@pytest.mark.parametrize("kind", [InputScaling, Warp, DensityScaling])
def test_a_scaling_keeps_the_other_values_apart_and_is_invertible(kind, codes):
    x = torch.randn(2000, 2).double()
    x[: len(codes), 0] = torch.tensor(list(codes))
    (scaling := kind(2)).fit(x)
    assert scaling(x[300:]).std(0).min() > 0.35
    assert_close(scaling.inverse(scaling(x)), x)
    (loaded := kind(2)).load_state_dict(scaling.state_dict())
    assert_close(loaded(x), scaling(x))
    if kind is DensityScaling:
        points = torch.cat([x[[0, -1]], torch.tensor([[-500.0, 0], [1e6, 0]])])
        jacobians = torch.func.vmap(torch.func.jacrev(scaling))(points)
        assert_close(scaling.log_det(points), jacobians.slogdet()[1])


@pytest.mark.parametrize("far", [[], [40_321.7], np.linspace(35_203.3, 40_398.3, 6)])
def test_a_scaling_holds_nobodys_extreme(far):
    x = column(lambda rng, n: np.append(rng.lognormal(0, 1.5, n), far), 500)
    (warp := Warp(1)).fit(x)
    knots = warp.squeeze.knots[:1].flatten()
    held = torch.cat([knots, (knots[1:] + knots[:-1]) / 2, warp.centre])
    assert warp.warped.all()
    assert bool(len(knots)) == bool(len(far))
    assert (held[:, None] / torch.stack(x.aminmax()) - 1).abs().min() > 1e-4


def test_far_rows_train_and_only_a_code_among_them_is_set_aside():
    x, y = torch.randn(2, 600).double()
    x[:3], y[3:30], y[30] = 5000 + x[:3], 2300 + y[3:30], -999
    data = TensorData(x, y, test_fraction=0)
    kept = torch.cat([data.split(name).y for name in ("train", "val")]).flatten()
    assert torch.equal(kept.sort().values, y.sort().values[1:])


def test_an_input_of_ten_decades_is_spread_evenly():
    x = 10 ** (10 * torch.rand(2000, 1).double())
    (scaling := InputScaling(1)).fit(x)
    assert torch.corrcoef(torch.cat([scaling(x), x.log()], 1).T)[0, 1] > 0.99
    assert_close(scaling.inverse(scaling(x)), x)


def test_outlying_cells_decide_neither_the_rounding_step_nor_the_noise():
    x = torch.randn(2000, 2).double()
    x[:, 1], x[:300] = x[:, 1].round(decimals=1), -9999
    assert resolutions(x) == pytest.approx([0.008, 0.1], rel=0.1)


@pytest.fixture
def spoilt(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "y"])
    frame.loc[10, "a"], frame.loc[20, "y"] = -9999, -999
    frame.to_csv(tmp_path / "t.csv", index=False)
    return lambda **options: RegressionTable(tmp_path / "t.csv", "y", test_fraction=0, **options)


def test_outlying_cells_are_named_with_a_remedy_that_works(spoilt, caplog):
    def rows(**options):
        data = spoilt(**options)
        return len(data.split("train")) + len(data.split("val"))

    assert rows() == 198
    assert "row 12, column 'a' holds -9999; row 22, column 'y' holds -999" in caplog.text
    assert "--data.na_values '[-9999,-999]' --data.missing drop" in caplog.text
    caplog.clear()
    assert (rows(na_values=[-9999, -999], missing="drop"), rows(wild="keep")) == (198, 200)
    assert "wild" not in caplog.text


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (np.arange(100) + 1, True),
        (np.random.default_rng(0).permutation(130)[:100] + 5000, True),
        (np.arange(100) % 50, False),
        (np.arange(100) / 7, False),
    ],
)
def test_a_column_that_counts_the_rows_is_named(values, named, caplog):
    frame = pd.DataFrame({"id": values, "a": np.sin(np.arange(100))})
    TensorData(frame, np.cos(np.arange(100))).split("train")
    assert ("'id' of the data only counts the rows" in caplog.text) == named


def test_a_score_estimator_leaves_out_a_wild_sample():
    x = torch.randn(300, 2)
    x[7, 1] = -9999
    with pytest.warns(UserWarning, match=r"-9999 at index \[7, 1\]"):
        estimator = SSGE().fit(x)
    assert (estimator(x[8:]) + x[8:]).square().mean().sqrt() < 0.2


@pytest.mark.filterwarnings("error")
def test_a_score_estimator_keeps_far_samples_and_is_not_spoilt_by_them():
    x = torch.randn(300, 2)
    x[:6, 1] += 4000
    estimator = SSGE().fit(x)
    assert estimator.centres.shape[-2] == 300
    assert (estimator(x[6:]) + x[6:]).square().mean().sqrt() < 0.4
