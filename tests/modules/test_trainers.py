"""Less usual Trainers and subclasses, each on the smallest model that shows the point."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lit_pso
from lit_pso import UserError, pso
from lit_pso.data import Batch, loader_rows
from lit_pso.modules import PSO, GPRegression, length
from lit_pso.training import make_trainer
from tests.families.loaders import stock_trainer

X = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
ROWS, PAIRS = DataLoader(X, 16), DataLoader(TensorDataset(X, X.sin()), 16)
small_gp = partial(GPRegression, [8], hyper_steps=2, search=False)


def line(kind=PSO, **arguments):
    torch.manual_seed(0)
    return kind(nn.Linear(1, 1), down=pso.Gaussian, **arguments)


def noting(rates):
    def note(trainer, module, optimizer):
        rates.append(optimizer.param_groups[0]["lr"])

    return [LambdaCallback(on_before_optimizer_step=note)]


def test_a_subclass_keeps_its_own_parameter_groups():
    class Grouped(PSO):
        def configure_optimizers(self):
            matrices = [p for p in self.parameters() if p.ndim > 1]
            others = [p for p in self.parameters() if p.ndim <= 1]
            return torch.optim.SGD([{"params": matrices, "lr": 0.0}, {"params": others}], 0.1)

    before = copy.deepcopy((model := line(Grouped)).surface)
    stock_trainer(max_steps=2).fit(model, ROWS)
    assert model.surface.weight == before.weight
    assert model.surface.bias != before.bias


def test_a_subclass_validates_in_its_own_way():
    class Own(PSO):
        monitor = "val/own"

        def validation_step(self, batch, batch_idx):
            self.log("val/own", 3.0, batch_size=len(batch))

    stock_trainer(max_steps=2).fit(model := line(Own), ROWS, ROWS)
    assert model.progress.metrics == {"val/own": 3.0}


def test_the_schedule_ends_within_lightnings_default_epochs(monkeypatch):
    monkeypatch.setattr(length, "_UNSET_EPOCHS", 3)
    stock_trainer(max_epochs=3, callbacks=noting(rates := [])).fit(model := line(steps=500), ROWS)
    assert model.progress.finished
    assert rates[-1] < max(rates) / 10


def test_the_schedule_learns_the_length_of_a_stream(monkeypatch):
    class Stream:
        def __iter__(self):
            return iter(X.split(16))

    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 32)
    stock_trainer(max_epochs=3, callbacks=noting(rates := [])).fit(line(), Stream())
    assert len(rates) == 12
    assert rates[-1] < max(rates) / 10


def test_reduce_on_plateau_follows_validations_within_an_epoch():
    never = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs")
    trainer = stock_trainer(max_epochs=1, val_check_interval=1, callbacks=noting(rates := []))
    trainer.fit(line(lr_scheduler=never), ROWS, ROWS)
    assert [rate / rates[0] for rate in rates] == [1, 1, 0.5, 0.25]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("limit", [{"max_steps": 4}, {"max_epochs": 1}])
def test_a_fit_that_was_killed_after_its_last_step_is_finished_on_resuming(limit, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=4)
    trainer = stock_trainer(callbacks=[saver], enable_checkpointing=True, **limit)
    trainer.fit(whole := small_gp(steps=9), PAIRS, PAIRS)
    trainer = make_trainer(tmp_path, logger=False, enable_progress_bar=False, **limit)
    trainer.fit(small_gp(steps=9), PAIRS, PAIRS, ckpt_path=saver.best_model_path)
    resumed = lit_pso.load(tmp_path / "checkpoints/best.ckpt")
    assert resumed.progress.finished
    torch.testing.assert_close(resumed(X).stddev, whole(X).stddev, rtol=0.01, atol=0)


def test_a_trainer_at_its_limit_refuses_another_fit_and_leaves_the_model_whole():
    (trainer := stock_trainer(max_epochs=1)).fit(model := small_gp(), PAIRS, PAIRS)
    before = model(X).mean
    with pytest.raises(UserError, match="new Trainer"):
        trainer.fit(model, DataLoader(TensorDataset(X + 1, X), 16), PAIRS)
    torch.testing.assert_close(model(X).mean, before)


@pytest.mark.parametrize("least", [{"min_epochs": 2}, {"min_steps": 9}])
def test_a_closed_form_counts_no_row_twice(least):
    with pytest.raises(UserError, match="one epoch"):
        stock_trainer(**least).fit(small_gp(), PAIRS, PAIRS)


def test_a_loader_that_shards_itself_is_counted_whole(monkeypatch):
    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 16)
    loader = DataLoader(X, 8, sampler=DistributedSampler(X, num_replicas=2, rank=0))
    rows = loader_rows.LoaderRows(loader, Batch, "train")
    assert (rows.count, rows.batches(devices=2)) == (64, 4)
