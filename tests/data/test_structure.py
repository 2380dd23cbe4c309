"""The rules that a table keeps, and draws that keep them whatever the model proposes."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

from lit_pso import UserError
from lit_pso.data import TensorData
from lit_pso.data.coding import decode
from lit_pso.data.structure import Structure

ROWS = 600


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def described(**columns):
    """A table's schema, in cells, and its training rows."""
    data = TensorData(pd.DataFrame(columns), missing="keep")
    data.schema = schema = dataclasses.replace(data.schema, coding="cells")
    return schema, data.split("train").x


def drawn(schema, x, fixed=None, count=3000, noise=0.2):
    """Valid rows from a poor model: each column by itself, with noise on the numbers."""
    spread = torch.tensor([noise * (not column.categories) for column in schema.inputs]) * x.std(0)

    def draw(rows, copies):
        cells = x.gather(0, torch.randint(len(x), (len(rows) * copies, x.shape[1])))
        return (cells + spread * torch.randn_like(cells)).view(len(rows), copies, -1)

    given = torch.tensor([[(fixed or {}).get(c.name, np.nan) for c in schema.inputs]], dtype=float)
    return decode(Structure(schema).draws(draw, given, count)[0], schema)


def test_related_columns_without_a_rule_get_none(rng):
    z = rng.normal(size=ROWS)
    schema, _ = described(
        z=z,
        close=z + 0.01 * rng.normal(size=ROWS),
        mostly=np.where(z + 0.1 * rng.normal(size=ROWS) > 0, "up", "down"),
        rare=np.where(rng.random(ROWS) < 0.01, "yes", "no"),
        big=1000 + rng.poisson(20, ROWS),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(2000, size=ROWS), "D"),
    )
    assert schema.rules == []


def test_copies_of_records_make_no_rule_that_would_hold_them(rng):
    ids, labels = rng.integers(10**6, size=100), rng.choice(list("abc"), 100)
    assert described(number=np.tile(ids, 8), label=np.tile(labels, 8))[0].rules == []


@pytest.mark.parametrize("fixed", [{}, {"total": 30.0}, {"tip": 2.0}, {"miles": 9.0}])
def test_sums_copies_and_units_are_kept_whichever_cell_is_fixed(fixed, rng):
    fare, tip = rng.gamma(9, 3, ROWS).round(2), rng.gamma(2, 1, ROWS).round(2)
    km = rng.gamma(9, 2, ROWS).round(1)
    table = {"fare": fare, "tip": tip, "total": fare + tip, "copy": fare, "km": km}
    draws = drawn(*described(**table, miles=(km / 1.609).round(2)), fixed)
    assert (draws[list(fixed)] == pd.Series(fixed)).all(axis=None)
    np.testing.assert_allclose(draws.total, draws.fare + draws.tip, atol=1e-6)
    np.testing.assert_allclose(draws["copy"], draws.fare, atol=1e-6)
    np.testing.assert_allclose(draws.miles, draws.km / 1.609, atol=0.04 if fixed else 0.006)


def test_a_label_follows_another_label_a_threshold_or_a_date(rng):
    city, age = rng.integers(30, size=ROWS), rng.integers(1, 95, ROWS)
    day = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(ROWS), "D"))
    table = {"city": [f"c{i}" for i in city], "land": [f"l{i % 4}" for i in city], "age": age}
    band = np.array(["child", "adult", "senior"])
    table |= {"band": band[np.digitize(age, [18, 65])], "day": day, "name": day.dt.day_name()}
    draws = drawn(*described(**table, fare=np.where(abs(age - 40) > 20, "reduced", "full")))
    assert ((draws.fare == "reduced") == (abs(draws.age - 40) > 20)).all()
    assert (draws.land.str[1:].astype(int) == draws.city.str[1:].astype(int) % 4).all()
    assert (draws.band == band[np.digitize(draws.age, [18, 65])]).all()
    assert (draws.name == pd.to_datetime(draws.day).dt.day_name()).all()


@pytest.mark.parametrize("frequency", ["B", "W-TUE", "MS", "ME", "QS", "bh"])
def test_dates_keep_their_calendar(frequency, rng):
    dates = pd.date_range("1950-01-01", periods=300, freq=frequency)
    draws = pd.to_datetime(drawn(*described(when=dates, v=rng.normal(size=300)), count=500).when)
    calendar = pd.date_range(draws.min().floor("D"), draws.max(), freq=frequency)
    assert draws.isin(calendar).all()


def test_weekdays_are_drawn_evenly(rng):
    table = described(when=pd.bdate_range("2019-01-01", periods=ROWS), v=rng.normal(size=ROWS))
    shares = pd.to_datetime(drawn(*table).when).dt.weekday.value_counts(normalize=True)
    assert shares.tolist() == pytest.approx([0.2] * 5, abs=0.03)


def test_an_end_comes_after_its_start_or_the_start_is_refused(rng):
    start = rng.uniform(10, 100, ROWS)
    table = described(start=start, end=start + rng.exponential(30, ROWS))
    draws = drawn(*table)
    assert (draws.end > draws.start).all()
    assert (drawn(*table, {"start": 120}).end > 120).all()
    with pytest.raises(UserError, match=r"'start' < 'end'.* given 'start'"):
        drawn(*table, {"start": 5000})


def test_limits_leave_room_for_a_tail_and_are_nobodys_value(rng):
    amount, share = rng.lognormal(8, 1.3, ROWS).round(2), rng.beta(5, 2, ROWS).round(3)
    table = {"amount": amount, "share": share, "percent": 100 * rng.beta(5, 2, ROWS)}
    schema, x = described(**table, flat=rng.uniform(-30, 70, ROWS))
    draws = drawn(schema, x, noise=5)
    assert 1.1 < draws.amount.max() / amount.max() < 5
    assert draws.amount.min() >= 0
    assert draws.share.between(0, 1).all()
    assert draws.percent.between(0, 100).all()
    assert schema.inputs[3].limits == [-30, 70]
    assert draws.percent.is_unique


def test_cells_are_empty_for_their_cause_together_or_at_random(rng):
    age, skipped = rng.uniform(0, 80, ROWS * 5).round(), rng.random(ROWS * 5) < 0.2
    a, b, wage = rng.normal(size=(3, ROWS * 5))
    gappy = {"a": np.where(skipped, np.nan, a), "b": np.where(skipped, np.nan, b)}
    schema, x = described(age=age, wage=np.where(age < 16, np.nan, wage), **gappy)
    structure, whole = Structure(schema), x.nan_to_num()
    empty = structure.with_gaps(whole).isnan()
    assert torch.equal(empty[:, 1], x[:, 0] < 16)
    assert torch.equal(empty[:, 2], empty[:, 3])
    assert float(empty[:, 2].double().mean()) == pytest.approx(0.2, abs=0.03)
    assert structure.caused_gaps == [1]
    certain = structure.with_gaps(whole, drawn=torch.ones_like(empty)).isnan()
    assert torch.equal(certain.any(1), x[:, 0] < 16)
