"""A series is tested on a forecast, and the fitted model still knows its latest rows."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import lit_pso
from datamodules import RegressionTable
from lit_pso.data import TensorData
from lit_pso.modules import GPRegression
from lit_pso.training import make_trainer

DAYS = pd.date_range("2021-03-01", periods=200).strftime("%Y-%m-%d")
SHUFFLED = np.random.default_rng(0).permutation(200)
BIRTHS = pd.to_datetime(np.random.default_rng(0).integers(15_000, size=200), unit="D")


@pytest.mark.parametrize(
    ("name", "values", "is_series"),
    [
        ("when", DAYS, True),
        ("when", DAYS[SHUFFLED], True),
        ("when", np.tile(DAYS[:50], 4), True),
        ("year", np.arange(2020, 1820, -1), True),
        ("born", BIRTHS.strftime("%Y-%m-%d"), False),
        ("hour", np.arange(200) % 24, False),
        ("x", np.linspace(0, 1, 200), False),
    ],
)
def test_the_test_rows_of_a_series_are_its_latest(name, values, is_series, tmp_path):
    frame = pd.DataFrame({name: values, "y": np.sin(np.arange(200))})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for data in (RegressionTable(tmp_path / "t.csv", "y"), TensorData(frame[[name]], frame.y)):
        train, val, test = (data.split(split).x for split in ("train", "val", "test"))
        assert (len(train), len(val), len(test)) == (160, 20, 20)
        assert (test.min() > max(train.max(), val.max())) == is_series
        data.schema = dataclasses.replace(data.schema, time=None)  # As a released checkpoint's.
        assert data.split("test").x.min() < train.max()


@pytest.mark.parametrize(("inducing", "likelihood"), [([256], "gaussian"), ([60, 60], "student_t")])
def test_a_gp_is_tested_on_a_forecast_and_knows_the_latest_rows(inducing, likelihood, tmp_path):
    level = np.random.default_rng(0).normal(size=200).cumsum()
    level[180:] += np.linspace(0, 15, 20)
    pd.DataFrame({"day": DAYS, "level": level}).to_csv(path := tmp_path / "t.csv", index=False)
    model = GPRegression(inducing, likelihood=likelihood, hyper_steps=30, search=False)
    trainer = make_trainer(enable_progress_bar=False)
    trainer.fit(model, RegressionTable(path, "level"))
    trainer.save_checkpoint(tmp_path / "model.ckpt", weights_only=False)

    loaded = lit_pso.load(tmp_path / "model.ckpt")
    tomorrow = pd.DataFrame({"day": ["2021-09-17"]})
    before = loaded(tomorrow).mean
    assert before.item() == pytest.approx(level[-1], abs=3)
    (metrics,) = trainer.test(loaded, RegressionTable(path, "level"), verbose=False)
    assert metrics["test/rmse"] == pytest.approx(model.forecast_rmse, rel=0.2)
    assert metrics["test/rmse"] > 5
    torch.testing.assert_close(loaded(tomorrow).mean, before)
