"""Column types, dates, empty cells and row weights."""

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import RegressionTable, Table, TwoTables
from lit_pso import UserError
from lit_pso.data import TensorData
from lit_pso.data.coding import decode

RNG = np.random.default_rng(0)
DAYS = pd.Series(pd.date_range("2019-12-20 07:30", periods=40, freq="37h"))


def saved(folder, name="t.csv", **columns):
    pd.DataFrame(columns).to_csv(path := folder / name, index=False)
    return path


def in_file_order(data):
    rows = [data.split(name) for name in ("train", "val", "test")]
    return torch.cat([r.x for r in rows])[torch.cat([r.row for r in rows]).argsort()]


def test_each_kind_is_found():
    normal = RNG.normal(size=2000)
    frame = pd.DataFrame(
        {
            "plain": normal,
            "price": (20 + normal).round(1),
            "visits": RNG.poisson(40, 2000),
            "dose": RNG.choice([0.5, 1.25, 7.0], 2000),
            "tip": np.maximum(normal, 0),
            "eye": RNG.choice(["blue", "brown"], 2000),
        }
    )
    found = [(c.kind, c.step, c.coarse) for c in TensorData(frame).schema.inputs]
    assert found == [
        ("continuous", 0, False),
        ("rounded", 0.1, False),
        ("count", 1, False),
        ("levels", 0.25, True),
        ("continuous", 0, True),
        ("category", 0, False),
    ]
    tip = TensorData(frame).schema.inputs[4]
    assert (tip.spikes, tip.limits[0]) == ([0], 0)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%d %b %Y", "%Y%m%d"]
)
def test_dates_are_read_and_written_back_as_the_file_has_them(form, tmp_path):
    text = DAYS.dt.strftime(form)
    data = Table(saved(tmp_path, when=text, v=RNG.normal(size=40)), dequantise=False)
    x, exact = in_file_order(data), (DAYS - pd.Timestamp(0)) / pd.Timedelta(days=1)
    assert x[:, 0].tolist() == pytest.approx(exact if "%M" in form else exact // 1, abs=1e-6)
    assert list(decode(x, data.schema)["when"]) == list(text)


def test_dates_that_read_two_ways_are_refused_until_declared(tmp_path):
    months = pd.date_range("2000-01-01", periods=40, freq="MS").strftime("%d/%m/%Y")
    path = saved(tmp_path, when=months, v=RNG.normal(size=40))
    with pytest.raises(UserError, match=r"day or the month first.*--data\.dates"):
        Table(path).split("train")
    days = in_file_order(Table(path, dates={"when": "%d/%m/%Y"}, dequantise=False))[:, 0]
    assert days.diff().min() == 28


def test_empty_cells_are_filled_and_flagged_and_empty_targets_left_out(tmp_path):
    a, y = [None, *range(1, 30)], [*range(29), None]
    path = saved(tmp_path, a=a, eye=["blue", None, *["blue", "grey"] * 14], y=y)
    with pytest.raises(UserError, match=r"row 2, column 'a'.*--data\.missing keep"):
        RegressionTable(path, "y").split("train")
    data = RegressionTable(path, "y", missing="keep")
    assert data.schema.feature_names == ["a", "a is empty", "eye=blue", "eye=grey", "eye is empty"]
    assert in_file_order(data)[:2].tolist() == [[14, 1, 1, 0, 0], [1, 0, 0, 0, 1]]
    assert len(in_file_order(data)) == 29


def test_a_cell_outside_its_bounds_and_a_negative_weight_are_named(tmp_path):
    path = saved(tmp_path, rate=np.linspace(0.1, 1.01, 30), w=np.linspace(-0.1, 5, 30))
    with pytest.raises(UserError, match=r"row 31, column 'rate': 1\.01 is outside"):
        Table(path, bounds={"rate": [0, 1]}).split("train")
    with pytest.raises(UserError, match="'w', row 2: a weight must"):
        Table(path, weight="w").split("train")


@pytest.mark.parametrize("two", [False, True])
def test_rows_count_by_their_weights(two, tmp_path):
    x = RNG.uniform(size=4000)  # With weights x its mean is 2/3.
    path, flat = saved(tmp_path, x=x, w=x * (x > 0.01)), saved(tmp_path, "u.csv", x=1 - x)
    data = TwoTables(path, flat, numerator_weight="w") if two else Table(path, weight="w")
    drawn = [batch.x[:256] for batch in data.train_dataloader()]
    train = data.split("train")
    for rows in (torch.cat(drawn), train.x[train.y == 1] if two else train.x):
        assert (rows.shape[1], float(rows.mean())) == (1, pytest.approx(2 / 3, abs=0.015))
    data.gives_weights = True
    assert float(data.split("val").weight.mean()) == pytest.approx(1)
