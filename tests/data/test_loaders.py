"""Which rows a fit takes from a user's loaders, and what it says of those it cannot use."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule
from torch.testing import assert_close
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lit_pso import UserError, modules, pso
from lit_pso.core.collectives import placement
from lit_pso.data import Batch, loader_rows
from lit_pso.data.collating import as_batch
from lit_pso.data.loader_rows import LoaderRows
from lit_pso.gp import fit_closed_form
from lit_pso.nets import DenseSurface
from tests.families.loaders import stock_trainer
from tests.processes import start_pair

SMALL = partial(DenseSurface, width=32, depth=2)
plain = partial(as_batch, keys=("x",))


class Stream(IterableDataset):
    """Batches of some tensors, or each device's own part of them."""

    def __init__(self, *tensors, size=7, sharded=False):
        self.tensors, self.size, self.sharded = tensors, size, sharded

    def __iter__(self):
        rank, ranks = placement() if self.sharded else (0, 1)
        own = (t.tensor_split([70])[rank] if ranks > 1 else t for t in self.tensors)
        return zip(*(t.split(self.size) for t in own), strict=True)


class Simulator(IterableDataset):
    def __iter__(self):
        while True:
            signs = np.sign(np.random.randn(256, 1))  # noqa: NPY002
            yield 2 * signs + 0.5 * np.random.randn(256, 1)  # noqa: NPY002


@pytest.fixture
def short_sample(monkeypatch):
    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 40)


def batches(*given):
    return DataLoader(list(given), batch_size=None)


def numbered(rows):
    return torch.arange(float(rows))[:, None]


def seen(parts):
    return sorted(Batch.cat(list(parts)).x.flatten().long().tolist())


class Recording(modules.Regression):
    """Keeps the rows of its training steps."""

    def __init__(self, **arguments):
        super().__init__(SMALL, **arguments)
        self.trained_on = []

    def training_step(self, batch, batch_idx):
        self.trained_on.append(batch)
        return super().training_step(batch, batch_idx)


@given(st.integers(20, 90), st.integers(4, 30), st.booleans(), st.booleans())
def test_a_pass_and_the_held_out_rows_have_each_row_once(rows, size, indexed, long):
    x = numbered(rows)
    source = DataLoader(x, size, shuffle=True) if indexed else Stream(x, size=size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader_rows, "SAMPLE_ROWS", 15 if long else 100)
        read = LoaderRows(source, plain, "train", hold_out=True)
    trained = set(seen(read.own_share(plain(batch)) for batch in source))
    assert sorted([*trained, *seen([read.held_out])]) == list(range(rows))


def test_the_steps_get_the_loaders_own_batches_in_its_samplers_order():
    x, order = numbered(30), [7, 3, 3, 29, 11, 0]
    rows = TensorDataset(x, x)
    model = Recording()
    stock_trainer(max_epochs=2).fit(model, DataLoader(rows, 2, sampler=order), DataLoader(rows))
    assert [b.x.flatten().tolist() for b in model.trained_on] == [[7, 3], [3, 29], [11, 0]] * 2


def test_no_step_sees_a_held_out_row():
    x, model = numbered(100), Recording()
    stock_trainer(max_epochs=1).fit(model, DataLoader(TensorDataset(x, x), 16, shuffle=True))
    assert len(held_out := seen([model.data.split("val")])) == 10
    assert sorted(seen(model.trained_on) + held_out) == list(range(100))


def test_epochs_over_a_stream_end_with_it(short_sample):
    x, model = numbered(100), Recording()
    stock_trainer(max_epochs=2).fit(model, Stream(x, x), Stream(x[:9], x[:9]))
    assert seen(model.trained_on) == sorted([*range(100)] * 2)
    assert model.progress.finished


def one_pass_of_each(folder):
    loader_rows.SAMPLE_ROWS, x, passes = 40, numbered(140), {}
    sources = {
        "indexed": DataLoader(TensorDataset(x, x), 7, shuffle=True),
        "stream": Stream(x, x),
        "sharded": Stream(x, x, sharded=True),
    }
    for name, source in sources.items():
        trainer = stock_trainer(devices=2, accelerator="cpu", max_epochs=1)
        trainer.fit(model := Recording(), source, DataLoader(TensorDataset(x, x), 70))
        passes[name] = seen(model.trained_on), model.data.split("train").x
    torch.save(passes, folder / f"{trainer.global_rank}.pt")


def test_on_two_ranks_each_row_is_seen_once_in_a_pass(tmp_path):
    for process in start_pair(tmp_path, one_pass_of_each, tmp_path):
        process.finish()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name, (rows, sample) in first.items():
        assert sorted(rows + second[name][0]) == list(range(140))
        assert torch.equal(sample, second[name][1])


def curve(rows):
    x = torch.randn(rows, 1, dtype=torch.float64)
    return x, (2 * x).sin() + 0.1 * torch.randn_like(x)


def test_a_stream_of_unknown_length_is_passed_over_once_and_whole(short_sample):
    """With the same points and kernel, q is that of all the rows at once."""
    x, y = curve(1003)
    model = modules.GPRegression([12], hyper_steps=5, calibrate=False)
    stock_trainer().fit(model, Stream(x, y, size=50), Stream(*curve(30)))
    streamed = model(x).mean
    fit_closed_form(model.gp, model.scaled(x), model.regression_targets(y), model.noise)
    assert_close(model(x).mean, streamed)


def test_a_density_learns_from_an_endless_simulator():
    model = modules.Density(SMALL, pso.Gaussian, steps=400)
    np.random.seed(0)  # noqa: NPY002
    stock_trainer().fit(model, DataLoader(Simulator(), batch_size=None))
    entropy = np.log(2) + np.log(2 * np.pi * np.e * 0.25) / 2
    assert model.progress.metrics["val/log_likelihood"] == pytest.approx(-entropy, abs=0.04)


@pytest.mark.parametrize("form", ["pairs", "labels", "float labels", "two loaders"])
def test_each_form_of_two_samples_gives_their_ratio(form):
    up, down = torch.randn(3000, 1) + 1, torch.randn(3000, 1)
    labelled = TensorDataset(torch.cat([up[:1000], down]), (torch.arange(4000) < 1000).long())
    loaders = {
        "pairs": DataLoader(TensorDataset(up, down), 256),
        "labels": DataLoader(labelled, 256),
        "float labels": DataLoader([(x, y[None].float()) for x, y in labelled], 256),
        "two loaders": {
            "denominator": DataLoader(down, 256),
            "numerator": DataLoader(up[:1000], 256),
        },
    }
    stock_trainer().fit(model := modules.Ratio(surface=SMALL, steps=30), loaders[form])
    x = torch.tensor([[0.0], [1.0]])
    assert_close(model.log_ratio(x), x[:, 0] - 0.5, atol=0.15, rtol=0)


def test_a_loaders_own_iteration_is_used():
    class Halving(DataLoader):
        def __iter__(self):
            return (batch / 2 for batch in super().__iter__())

    read = LoaderRows(Halving(2 * numbered(20), 8), plain, "")
    assert seen([read.sample]) == list(range(20))


def test_a_stream_that_shuffles_itself_never_gives_its_held_out_rows(short_sample):
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(numbered(200)[torch.randperm(200)].split(10))

    read = LoaderRows(Shuffling(), plain, "", hold_out=True)
    parts = [read.own_share(plain(batch)) for batch in Shuffling()]
    assert seen([*parts, read.held_out]) == list(range(200))


def test_other_targets_than_the_fits_are_refused():
    x, y = curve(60)
    model = modules.GPRegression([4], hyper_steps=1)
    with pytest.raises(UserError, match="no layers yet"):
        stock_trainer().test(model, batches((x, y)))
    stock_trainer().fit(model, batches((x, y.repeat(1, 2))))
    for batch, message in ((x, y), "not 2 targets"), (x, "has no y"):
        with pytest.raises(UserError, match=message):
            stock_trainer().test(model, batches(batch))


def test_a_subset_sampler_is_kept_to():
    read = LoaderRows(
        DataLoader(numbered(50), 4, sampler=data.SubsetRandomSampler(range(9, 30))), plain, ""
    )
    assert seen([read.sample]) == list(range(9, 30))


def test_a_sorted_stream_and_outlying_cells_are_named(caplog, monkeypatch):
    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 400)
    x, y = curve(600)
    y[5] = -9999
    stock_trainer().fit(modules.Regression(SMALL, steps=1), Stream(x.sort(0).values, y))
    assert "rows drift" in caplog.text
    assert "outlying cells, such as -9999" in caplog.text


class Hooked(LightningDataModule):
    def train_dataloader(self):
        return Stream(*curve(30))

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


X, Y = numbered(60).sin(), numbered(60).cos()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return X[index] + torch.randn(1), Y[index]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        (modules.Regression, batches((X, Y, Y)), "has 3 parts"),
        (modules.Regression, batches({"a": X, "b": Y}), r"has the keys \['a', 'b'\]"),
        (modules.Regression, batches((X, Y[:5])), "60 rows of x, but 5"),
        (modules.Regression, batches((X / 0, Y)), "NaN or infinity"),
        (modules.Regression, batches(X), "needs one numeric target"),
        (modules.Regression, DataLoader(Noisy(X), 8), "Add a val loader"),
        (modules.Regression, [(X, Y)], "DataLoader\\(batches, batch_size=None"),
        (modules.Regression, itertools.repeat((X, Y)), "Use an IterableDataset"),
        (modules.Regression, Hooked(), "move on_after_batch_transfer"),
        (modules.Regression, [DataLoader(X), DataLoader(X)], "Give one train loader"),
        (modules.Regression, batches({"x": X, "idx": Y}), r"has the keys \['x', 'idx'\]"),
        (modules.Density, DataLoader(X.repeat(1, 2).tolist(), 8), "list of single columns"),
        (modules.GPClassification, batches((X, Y)), "class indices"),
        (modules.ConditionalDensity, batches(X), r"batches of \(x, given\)"),
        (modules.Ratio, batches(X), "A ratio needs batches"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(kind, source, message, short_sample):
    with pytest.raises(UserError, match=message):
        stock_trainer().fit(kind(), source)
