"""Which rows a fit takes from a user's loaders, and what it says of those it cannot use."""

import itertools
import os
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


def numbered(rows):
    return torch.arange(float(rows))[:, None]


def seen(batches):
    return sorted(Batch.cat(list(batches)).x.flatten().long().tolist())


@given(st.integers(20, 90), st.integers(1, 30), st.integers(1, 30), st.booleans(), st.booleans())
def test_a_pass_and_the_held_out_rows_have_each_row_once(rows, theirs, ours, indexed, long):
    x = numbered(rows)
    source = DataLoader(x, theirs, shuffle=True) if indexed else Stream(x, size=theirs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader_rows, "SAMPLE_ROWS", 15 if long else 100)
        read = LoaderRows(source, plain, "train", hold_out=True)
    assert seen([*read.one_pass("key", ours, ordered=True), read.held_out]) == list(range(rows))
    shuffled = seen(read.one_pass("key", ours, ordered=False))
    assert len(set(shuffled)) == len(shuffled)
    assert not set(shuffled) & set(seen([read.held_out]))


def one_pass_of_each(folder):
    torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    loader_rows.SAMPLE_ROWS, x, passes = 40, numbered(131), {}
    sources = {
        "indexed": DataLoader(x, 8, shuffle=True),
        "kept": [x[:20], x[20:31]],
        "stream": Stream(x),
        "sharded": Stream(x, sharded=True),
    }
    for name, source in sources.items():
        read, batches = LoaderRows(source, plain, "train"), []
        while len(batches) * 10 < read.count:
            batches.append(read.batch("phase", len(batches), 5, ordered=True))
        random = seen(read.one_pass("key", 5, ordered=False))
        passes[name] = seen(batches), random, len(batches), read.sample.x
    torch.save(passes, folder / f"{placement()[0]}.pt")


def test_on_two_ranks_no_row_is_seen_twice_in_a_pass(tmp_path):
    for process in start_pair(tmp_path, one_pass_of_each, tmp_path):
        process.finish()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name, (ordered, random, steps, sample) in first.items():
        assert sorted(ordered + second[name][0]) == list(range(31 if name == "kept" else 131))
        assert len(set(both := random + second[name][1])) == len(both) >= 30
        assert steps == second[name][2]
        assert torch.equal(sample, second[name][3])


def curve(rows):
    x = torch.randn(rows, 1, dtype=torch.float64)
    return x, (2 * x).sin() + 0.1 * torch.randn_like(x)


def fit_on_two_ranks(folder):
    torch.manual_seed(0)
    loader_rows.SAMPLE_ROWS, train, val = 40, curve(131), DataLoader(TensorDataset(*curve(21)), 4)
    trainer = stock_trainer(devices=2, accelerator="cpu", accumulate_grad_batches=2)
    model = modules.GPRegression([8], hyper_steps=4, steps=4)
    trainer.fit(model, Stream(*train, sharded=True), val)
    (metrics,) = trainer.validate(model, val, verbose=False)
    torch.save(
        (model.state_dict(), metrics, model.progress.metrics), folder / f"{trainer.global_rank}.pt"
    )


def test_two_ranks_fit_uneven_shards_to_one_model(tmp_path):
    for process in start_pair(tmp_path, fit_on_two_ranks, tmp_path):
        process.finish()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_close(first, second)
    assert_close(first[1], first[2])
    assert first[1]["val/rmse"] < 0.3


def test_a_stream_of_unknown_length_is_passed_over_once_and_whole(short_sample):
    """With the same points and kernel, q is that of all the rows at once."""
    x, y = curve(1003)
    model = modules.GPRegression([12], hyper_steps=5, calibrate=False)
    stock_trainer().fit(model, Stream(x, y, size=50), Stream(*curve(30)))
    streamed = model(x).mean
    assert model.progress.train_rows == 1003
    fit_closed_form(model.gp, model.scaled(x), model.regression_targets(y), model.noise)
    assert_close(model(x).mean, streamed)


def test_a_density_learns_from_an_endless_simulator():
    model = modules.Density(SMALL, pso.Gaussian, steps=400)
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    stock_trainer().fit(model, DataLoader(Simulator(), batch_size=None))
    entropy = np.log(2) + np.log(2 * np.pi * np.e * 0.25) / 2
    assert model.progress.metrics["val/log_likelihood"] == pytest.approx(-entropy, abs=0.04)
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


@pytest.mark.parametrize("form", ["pairs", "labels", "float labels", "two loaders"])
def test_each_form_of_two_samples_gives_their_ratio(form):
    up, down = torch.randn(3000, 1) + 1, torch.randn(3000, 1)
    labelled = TensorDataset(torch.cat([up[:1000], down]), (torch.arange(4000) < 1000).long())
    loaders = {
        "pairs": DataLoader(TensorDataset(up, down), 256),
        "labels": DataLoader(labelled, 256),
        "float labels": DataLoader([(x, y[None].float()) for x, y in labelled], 256),
        "two loaders": {"denominator": DataLoader(down, 256), "numerator": [up[:1000]]},
    }
    stock_trainer().fit(model := modules.Ratio(surface=SMALL, steps=30), loaders[form])
    x = torch.tensor([[0.0], [1.0]])
    assert_close(model.log_ratio(x), x[:, 0] - 0.5, atol=0.15, rtol=0)


def test_a_loaders_own_iteration_is_used():
    class Halving(DataLoader):
        def __iter__(self):
            return (batch / 2 for batch in super().__iter__())

    read = LoaderRows(Halving(2 * numbered(20), 8), plain, "")
    assert seen(read.one_pass("key", 4, ordered=True)) == list(range(20))


def test_a_stream_that_shuffles_itself_never_gives_its_held_out_rows(short_sample):
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(numbered(200)[torch.randperm(200)].split(10))

    read = LoaderRows(Shuffling(), plain, "", hold_out=True)
    assert seen([*read.one_pass("key", 7, ordered=True), read.held_out]) == list(range(200))


def test_other_targets_than_the_fits_are_refused():
    x, y = curve(60)
    model = modules.GPRegression([4], hyper_steps=1)
    with pytest.raises(UserError, match="no layers yet"):
        stock_trainer().test(model, [(x, y)])
    stock_trainer().fit(model, [(x, y.repeat(1, 2))])
    for batch, message in ((x, y), "not 2 targets"), (x, "has no y"):
        with pytest.raises(UserError, match=message):
            stock_trainer().test(model, [batch])


def test_a_subset_sampler_is_kept_to():
    read = LoaderRows(
        DataLoader(numbered(50), 4, sampler=data.SubsetRandomSampler(range(9, 30))), plain, ""
    )
    assert seen(read.one_pass("key", 4, ordered=True)) == list(range(9, 30))


def test_a_weighted_sampler_draws_anew_in_each_pass():
    sampler = data.WeightedRandomSampler(torch.arange(50) >= 40, 30)
    read = LoaderRows(DataLoader(numbered(50), 4, sampler=sampler), plain, "")
    first, second = (seen(read.one_pass(key, 4, ordered=True)) for key in "ab")
    assert first != second
    assert min(first + second) >= 40


def test_a_sorted_stream_and_wild_cells_are_named(caplog, monkeypatch):
    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 400)
    x, y = curve(600)
    y[5] = -9999
    stock_trainer().fit(modules.Regression(SMALL, steps=1), Stream(x.sort(0).values, y))
    assert "rows drift" in caplog.text
    assert "wild cells, such as -9999" in caplog.text


class Hooked(LightningDataModule):
    def train_dataloader(self):
        return Stream(*curve(30))

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


X, Y = numbered(60).sin(), numbered(60).cos()
WEIGHTED = DataLoader(TensorDataset(X, Y), sampler=data.WeightedRandomSampler([1] * 60, 60))


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        (modules.Regression, [(X, Y, Y)], "has 3 parts"),
        (modules.Regression, [{"a": X, "b": Y}], r"has the keys \['a', 'b'\]"),
        (modules.Regression, [(X, Y[:5])], "60 rows of x, but 5"),
        (modules.Regression, [(X / 0, Y)], "NaN or infinity"),
        (modules.Regression, [X], "needs one numeric target"),
        (modules.Regression, WEIGHTED, "Add a val loader"),
        (modules.Regression, itertools.repeat((X, Y)), "Use an IterableDataset"),
        (modules.Regression, Hooked(), "move on_after_batch_transfer"),
        (modules.Regression, [DataLoader(X), DataLoader(X)], "Give one train loader"),
        (modules.Regression, [{"x": X, "idx": Y}], r"has the keys \['x', 'idx'\]"),
        (modules.Density, DataLoader(X.repeat(1, 2).tolist(), 8), "list of single columns"),
        (modules.GPClassification, [(X, Y)], "class indices"),
        (modules.ConditionalDensity, [X], r"batches of \(x, given\)"),
        (modules.Ratio, [X], "A ratio needs batches"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(kind, source, message, short_sample):
    with pytest.raises(UserError, match=message):
        stock_trainer().fit(kind(), source)
