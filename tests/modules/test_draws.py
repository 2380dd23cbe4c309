"""Synthetic rows are nobody's, and keep what the file's structure says. So do checkpoints."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import Table
from lit_pso import modules, pso
from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.data.coding import decode
from lit_pso.nets import DenseSurface
from lit_pso.training import make_trainer

SURFACE = partial(DenseSurface, width=8, depth=2)
TABLE = partial(pso.MaskedTable, width=16, steps=60, learning_rate=0.02)
DENSITY = partial(modules.Density, SURFACE, table=TABLE, steps=1)
MODELS = {"density": DENSITY, "generator": partial(modules.Generator, SURFACE, SURFACE, steps=1)}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(model, table, **options):
    data = TensorData(pd.DataFrame(table), missing="keep", **options)
    make_trainer(enable_progress_bar=False).fit(model, datamodule=data)
    return model.eval().requires_grad_(False)


def sampled(model, count):
    return decode(model.with_gaps(model.sample(count)), model.schema)


@pytest.mark.parametrize("name", MODELS)
def test_draws_pass_the_largest_income_and_repeat_no_extreme(name, rng):
    income = rng.lognormal(10, 0.6, 600).round(2)
    model = fitted(MODELS[name](), {"region": rng.choice(list("NESW"), 600), "income": income})
    draws = sampled(model, 50_000).income
    assert 20 < (draws > income.max()).sum() < 250
    assert not draws.isin(np.sort(income)[[0, 1, -3, -2, -1]]).any()
    assert draws.value_counts().max() < 6
    # Half a cent beside a value would give it away too.
    knots = next(value for key, value in model.state_dict().items() if key.endswith("knots"))
    assert np.abs(knots[0, 1, :, None].numpy() / 100 - np.sort(income)[-5:]).min() > 1


@pytest.mark.parametrize("make", [partial(DENSITY, pso.Gaussian), MODELS["generator"]])
def test_smooth_draws_keep_weekdays_a_copy_a_share_and_a_plausible_tail(make, rng):
    close, amount = rng.normal(100, 5, 500).round(2), rng.lognormal(6, 2, 500).round(2)
    table = {"day": pd.bdate_range("2019-01-01", periods=500), "close": close, "adjusted": close}
    table |= {"amount": amount, "share": rng.beta(5, 2, 500).round(4)}
    draws = sampled(fitted(make(), table, dequantise=True), 10_000)
    assert pd.to_datetime(draws.day).dt.weekday.max() == 4
    assert (draws.adjusted == draws.close).all()
    assert draws.share.between(0, 1).all()
    assert 1 < draws.amount.max() / amount.max() < 5


def cars(rng):
    owns = rng.random(900) < 0.6
    mileage = np.where(owns, rng.normal(12_000, 3000, 900).round(), np.nan)
    return pd.DataFrame({"car": np.where(owns, "owns", "none"), "mileage": mileage})


@pytest.mark.parametrize("name", MODELS)
def test_a_mileage_is_empty_exactly_where_there_is_no_car(name, rng):
    draws = sampled(fitted(MODELS[name](), cars(rng)), 3000)
    assert (draws.mileage.isna() == (draws.car == "none")).all()
    assert (draws.car == "none").mean() == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("given", [[], ["car"]])
def test_it_is_empty_too_where_the_input_has_no_car(given, rng, cli, tmp_path):
    cars(rng).to_csv(tmp_path / "cars.csv", index=False)
    model = modules.ConditionalDensity(SURFACE, table=TABLE, steps=1) if given else DENSITY()
    trainer = make_trainer(enable_progress_bar=False, max_steps=1)
    trainer.fit(model, datamodule=Table(tmp_path / "cars.csv", given=given, missing="keep"))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    (tmp_path / "in.csv").write_text("car\nnone\nowns\n")
    flags = "--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv", "--count", 20
    cli("sample", "--ckpt_path", tmp_path / "model.ckpt", *flags)
    assert list(pd.read_csv(tmp_path / "out.csv").mileage.isna()) == [True] * 20 + [False] * 20


def test_impute_fills_an_outage_and_gives_no_mileage_without_a_car(rng, cli, tmp_path):
    table = cars(rng).assign(day=pd.date_range("2020", periods=900), heat=rng.normal(size=900))
    table.loc[300:350, "heat"] = table.loc[:9, "mileage"] = np.nan
    table.to_csv(path := tmp_path / "cars.csv", index=False)
    trainer = make_trainer(enable_progress_bar=False)
    trainer.fit(DENSITY(table=partial(TABLE, steps=1)), datamodule=Table(path, missing="keep"))
    trainer.save_checkpoint(model := tmp_path / "model.ckpt")
    flags = "--ckpt_path", model, "--input", path, "--output", (out := tmp_path / "out.csv")
    cli("impute", *flags)
    empty = pd.read_csv(out).isna()
    assert list(empty.mileage) == list(empty.mileage_std) == list(table.car == "none")
    assert not empty.heat.any()
    cli("impute", *flags, "--gaps", "false")
    assert pd.read_csv(out).notna().all(axis=None)


@pytest.mark.parametrize("conditional", [False, True])
def test_a_stay_that_starts_after_all_others_ends_after_its_start(conditional, rng):
    arrival = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(730, size=800), "D")
    departure = arrival + pd.to_timedelta(rng.integers(1, 12, 800), "D")
    table = pd.DataFrame({"departure": departure, "ward": rng.choice(list("ABC"), 800)})
    if conditional:
        model = modules.ConditionalDensity(SURFACE, table=TABLE, steps=1, draws=4)
        model = fitted(model, table, given=pd.DataFrame({"arrival": arrival}))
    else:
        model = fitted(DENSITY(), pd.DataFrame({"arrival": arrival}).join(table))
    later = pd.Timestamp("2024-06-01")
    days = model.sample(500, pd.DataFrame({"arrival": [later]}))[0, :, -2]
    nights = days - (later - pd.Timestamp(0)).days
    assert nights.min() == 1
    assert float(nights.mean()) == pytest.approx(6, abs=2)


def test_impute_is_sure_of_a_label_that_another_column_decides(rng):
    shop = rng.integers(40, size=600)
    table = pd.DataFrame({"shop": [f"s{i}" for i in shop], "region": [f"r{i % 7}" for i in shop]})
    model = fitted(DENSITY(), table)
    cells, sureness = model.impute(table[["shop"]])
    assert list(decode(cells, model.schema).region) == list(table.region)
    assert (sureness == 1).all()
    with pytest.raises(UserError, match="'new' is not one of the training values"):
        model.impute(pd.DataFrame({"shop": ["new"]}))


def test_a_density_holds_no_rows_not_even_odd_ones(rng):
    readings = rng.normal(size=(120, 4)).repeat(4, 0) + 0.005 * rng.normal(size=(480, 4))
    odd = 4 * rng.normal(size=(12, 4))
    model = fitted(DENSITY(partial(pso.Blend, network=None)), np.concatenate([readings, odd]))
    assert not len(model.density.pooled.neighbours.points)
    held = [value for value in model.state_dict().values() if value.shape[1:] == (4,)]
    assert (model.scaled(torch.tensor(odd))[:, None] - torch.cat(held)).norm(dim=2).min() > 0.01
