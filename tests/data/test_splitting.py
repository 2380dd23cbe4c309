"""Rows that are equal by chance are split like any others, and copied records stay together."""

import dataclasses

import numpy as np
import pytest
import torch

import lit_pso
from datamodules import Table, TwoTables
from lit_pso.data import Batch, TensorData, TwoTensors
from lit_pso.data.splitting import row_hashes, split_rows
from lit_pso.training import make_trainer
from tests.families.release import RELEASED
from tests.families.table import write_data

SPLITS = "train", "val", "test"
BY_CHANCE = {
    "two flags": lambda rng: rng.integers(2, size=(3000, 2)),
    "a survey": lambda rng: rng.integers(5, size=(3000, 4)),
    "counts": lambda rng: rng.poisson(3, (3000, 1)),
    "many zeros": lambda rng: rng.exponential(size=(3000, 1)) * (rng.random((3000, 1)) > 0.12),
    "rounded": lambda rng: rng.normal(size=(3000, 1)).round(2),
    "rounded and repeated": lambda rng: rng.normal(size=(3000, 1)).round(2) * [1, 2],
}
COPIED = {
    "a file given twice": lambda rng: np.tile(rng.normal(size=(500, 3)), (2, 1)),
    "a bootstrap": lambda rng: rng.normal(size=(500, 1))[rng.integers(500, size=1000)],
    "a long survey": lambda rng: rng.integers(5, size=(700, 20))[np.arange(1000) % 700],
}


def seen_in_training(x, train):
    return np.isin(row_hashes(Batch(x)), row_hashes(Batch(train))).mean()


@pytest.mark.parametrize("kind", BY_CHANCE)
def test_rows_that_are_equal_by_chance_fall_as_in_a_random_split(kind):
    x = torch.tensor(BY_CHANCE[kind](np.random.default_rng(0))).double()
    train, val, test = (TensorData(x).split(name).x for name in SPLITS)
    assert [len(train), len(val), len(test)] == [2400, 300, 300]
    expected = seen_in_training(x[2400:], x[:2400])
    assert seen_in_training(torch.cat([val, test]), train) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("kind", COPIED)
def test_copied_records_stay_on_one_side(kind):
    data = TensorData(COPIED[kind](np.random.default_rng(0)).astype(float))
    train, val, test = (data.split(name).x for name in SPLITS)
    assert seen_in_training(torch.cat([val, test]), train) == 0


def test_two_samples_share_their_values_but_not_their_copies():
    few = TwoTensors(torch.randint(4, (1000, 1)), torch.randint(4, (1000, 1))).split("test")
    assert all(len(few.x[few.y == side].unique()) == 4 for side in (0, 1))
    x = torch.randn(600, 2)
    overlapping = TwoTensors(x[:400], x[200:])
    assert seen_in_training(overlapping.split("test").x, overlapping.split("train").x) == 0


@pytest.mark.parametrize("kind", ["tensors", "table", "two tables"])
def test_a_legacy_schema_gets_the_old_split_even_after_a_new_one(kind, tmp_path):
    x = np.append(np.arange(400) % 40, -9999)[:, None].astype(float)
    np.save(path := tmp_path / "x.npy", x)
    data = {
        "tensors": lambda: TensorData(x),
        "table": lambda: Table(path, dequantise=False),
        "two tables": lambda: TwoTables(path, path),
    }[kind]()
    assert len(data.split("val").x.unique()) > 20
    data.schema = dataclasses.replace(data.schema, legacy_split=True)
    for name, rows in split_rows(row_hashes(Batch(torch.tensor(x))), 0.1, 0.1, 0).items():
        assert set(data.split(name).x.flatten().tolist()) == set(x[rows].flatten())


def test_a_checkpoint_of_format_1_keeps_its_split_when_saved_again(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    model = lit_pso.load(RELEASED / "format_1/density.ckpt")
    trainer = make_trainer(enable_progress_bar=False)
    data = Table("table.csv", columns=["a", "b"], test_path="new.csv")
    (metrics,) = trainer.validate(model, data, verbose=False)
    assert metrics == pytest.approx(model.progress.metrics, abs=1e-4)
    assert data.legacy_split
    trainer.save_checkpoint("again.ckpt", weights_only=False)
    assert lit_pso.load("again.ckpt").schema.legacy_split
