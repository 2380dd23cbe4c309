"""Far rows are learnt, and a held-out error is that of new subjects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from datamodules import RegressionTable, Table
from lit_pso import pso
from lit_pso.modules import Density, GPRegression
from lit_pso.training import make_trainer


def fitted(model, kind, frame, folder, **options):
    frame.to_csv(folder / "t.csv", index=False)
    data, trainer = kind(folder / "t.csv", **options), make_trainer(enable_progress_bar=False)
    trainer.fit(model, data)
    return model.eval(), trainer, data


def small_gp():
    return GPRegression([64], hyper_steps=30, hyper_rows=128)


def test_a_gp_learns_the_few_customers_with_far_larger_bills(tmp_path):
    rng = np.random.default_rng(0)
    firm, rooms = np.arange(300) % 20 == 0, rng.uniform(1, 6, 300)
    bill = 30 + 15 * rooms + 2300 * firm + rng.normal(size=300) * np.where(firm, 100, 7)
    frame = pd.DataFrame({"kind": np.where(firm, "firm", "home"), "rooms": rooms, "bill": bill})
    model, *_ = fitted(small_gp(), RegressionTable, frame, tmp_path, target="bill")
    means = model(frame).mean.flatten().numpy()
    assert means[firm].mean() == pytest.approx(bill[firm].mean(), rel=0.05)
    assert np.abs(means - 30 - 15 * rooms)[~firm].mean() < 3


def test_a_density_draws_the_few_far_orders_and_none_in_between(tmp_path):
    rng = np.random.default_rng(0)
    amount = np.where(np.arange(800) < 8, rng.normal(3800, 200, 800), rng.normal(50, 12, 800))
    frame = pd.DataFrame({"amount": amount, "minutes": rng.normal(30, 5, 800)})
    model = Density(down=partial(pso.GaussianMixture, max_components=8), steps=1)
    draws = fitted(model, Table, frame, tmp_path)[0].sample(10_000)[:, 0].numpy()
    assert np.mean(abs(draws - 3800) < 800) == pytest.approx(0.01, abs=0.004)
    assert np.mean((draws > 200) & (draws < 3000)) < 0.002


def test_a_gps_error_is_that_for_new_subjects(tmp_path):
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(100), 4)
    x = rng.normal(size=(100, 2))[who] + 0.01 * rng.normal(size=(400, 2))
    y = 10 * rng.normal(size=100)[who] + rng.normal(size=400)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "mouse": [f"m{i}" for i in who], "y": y})
    options = {"target": "y", "test_fraction": 0.3}
    model, trainer, data = fitted(small_gp(), RegressionTable, frame, tmp_path, **options)
    (metrics,) = trainer.test(model, data, verbose=False)
    fresh = model(rng.normal(size=(2000, 2))).mean.numpy()  # Their targets have a variance of 101.
    assert metrics["test/rmse"] == pytest.approx(np.sqrt(101 + np.mean(fresh**2)), rel=0.3)
