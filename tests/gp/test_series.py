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
from lit_pso.modules.gp.series import stop_walk
from lit_pso.training import fit, make_trainer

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


def fitted(level, **data):
    model, frame = GPRegression([256], hyper_steps=30), pd.DataFrame({"time": range(len(level))})
    fit(model, TensorData(frame, level, **data), enable_progress_bar=False)
    return model.cpu()


def test_a_forecast_gains_the_variance_of_a_walk_from_the_last_row(tmp_path):
    model = fitted(np.random.default_rng(0).normal(size=120).cumsum())
    times = torch.tensor([[60.0], [119.0], [129.0], [149.0]], dtype=torch.float64)
    walking, draws = model.latent(times), model.sample_posterior(times, 4000)[..., 0]
    torch.testing.assert_close(draws.std(0), walking.stddev[:, 0], rtol=0.06, atol=0)
    served = torch.export.export(model.exportable(), (times,)).module()(times)
    torch.testing.assert_close(served[1], model(times).variance)

    stop_walk(model)
    still = model.latent(times)
    torch.testing.assert_close(walking.mean, still.mean)
    added = (walking.variance - still.variance)[:, 0]
    assert added[3] > still.variance[3] / 2
    assert (added / added[3]).tolist() == pytest.approx([0, 0, 1 / 3, 1], abs=1e-6)


def test_a_logarithm_gets_no_walk_that_would_inflate_the_mean():
    model = fitted(np.exp(np.random.default_rng(0).normal(size=120).cumsum() / 2))
    later = torch.tensor([[150.0]])
    assert model.noise_model.knee
    mean = model(later).mean
    stop_walk(model)
    torch.testing.assert_close(model(later).mean, mean)


def test_a_steady_season_gains_next_to_no_variance():
    noise = np.random.default_rng(0).normal(size=144)
    model, later = fitted(np.sin(np.arange(144) * np.pi / 6) + 0.2 * noise), torch.tensor([[170.0]])
    assert model(later).stddev.item() == pytest.approx(0.2, rel=0.3)


def test_a_sharp_season_is_found_whole_and_not_as_its_harmonics():
    year = np.sin(np.outer(np.arange(12) * np.pi / 6, [2, 3, 4])) @ [1, 2, 1.5]
    model = fitted(np.tile(year, 12) + 0.2 * np.random.default_rng(0).normal(size=144))
    assert model.gp.covar_module.structure.seasons == 1
    assert model(torch.arange(144.0, 156)[:, None]).mean[:, 0] == pytest.approx(year, abs=0.3)


def test_the_intervals_hold_nine_years_of_co2(real_data):
    months = pd.read_csv(real_data / "tables/co2.csv", parse_dates=["date"]).set_index("date")
    level = months.co2.resample("MS").mean().interpolate().to_numpy()
    model = fitted(level[:-105], test_fraction=0)
    forecast = model.predict(torch.arange(len(level))[-105:, None].double())
    inside = (forecast["lower"].numpy() < level[-105:]) & (level[-105:] < forecast["upper"].numpy())
    assert inside.mean() > 0.85
