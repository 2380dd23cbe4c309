"""Every family under a stock Trainer, with a user's own loaders and Lightning's own tools."""

import copy
import inspect
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.testing import assert_close

import lit_pso
from lit_pso.data import loader_rows
from tests.families.loaders import Endless, loader, new_model, stock_trainer
from tests.families.runs import make_data, quality
from tests.families.table import CLOSED_FORMS, FAMILIES


@pytest.fixture(scope="module")
def reference(name):
    stock_trainer().fit(model := new_model(name), copy.copy(make_data(name)))
    return model


def test_loaders_give_the_quality_of_our_datamodules(name, reference):
    model, val = new_model(name), loader(name, "val", dict)
    stock_trainer().fit(model, loader(name, "train", shuffle=True), val)
    assert model.progress.finished
    assert model.verdict.rows == len(val.dataset)
    assert quality(model) == pytest.approx(quality(reference), abs=0.25, rel=0.15)


def test_a_loader_is_scored_and_predicted_for_as_our_datamodule_is(name, reference):
    data, rows = copy.copy(make_data(name)), loader(name, "test", batch_size=5)
    ours, theirs = (stock_trainer().test(reference, d, verbose=False) for d in (data, rows))
    assert_close(theirs, ours, atol=1e-4, rtol=1e-4)
    if reference.predicts:
        ours, theirs = (stock_trainer().predict(reference, d) for d in (data, rows))
        last = [name for name, column in ours[0].items() if torch.is_tensor(column)][-1]
        assert_close(
            *(torch.cat([b[last] for b in batches]) for batches in (theirs, ours)),
            atol=1e-4,
            rtol=1e-4,
        )


def test_an_endless_stream_is_enough(name, reference, monkeypatch):
    monkeypatch.setattr(loader_rows, "SAMPLE_ROWS", 300)
    monkeypatch.setattr(loader_rows, "UNKNOWN_ROWS", 400)
    stock_trainer().fit(model := new_model(name), Endless(name), loader(name, "val"))
    assert model.progress.finished
    assert quality(model) == pytest.approx(quality(reference), abs=0.5, rel=0.5)


def test_stock_callbacks_and_flags_work_together(name, tmp_path):
    model, val = new_model(name), loader(name, "val")
    watched = {"monitor": model.monitor, "mode": model.mode}
    best = callbacks.ModelCheckpoint(tmp_path / "best", **watched)
    others = callbacks.LearningRateMonitor(), callbacks.WeightAveraging()
    trainer = stock_trainer(
        callbacks=[best, callbacks.EarlyStopping(patience=99, **watched), *others],
        logger=CSVLogger(tmp_path),
        enable_checkpointing=True,
        accumulate_grad_batches=2,
        gradient_clip_val=10.0,
        log_every_n_steps=1,
    )
    trainer.fit(model, loader(name, "train"), val)
    assert model.progress.finished

    loaded = type(model).load_from_checkpoint(best.best_model_path, map_location="cpu")
    assert loaded.hparams == model.hparams != {}
    (again,) = stock_trainer().validate(loaded, val, verbose=False)
    assert again[model.monitor] == pytest.approx(float(best.best_model_score), abs=1e-4, rel=1e-4)

    logged = pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv")
    if name not in CLOSED_FORMS:
        assert logged.filter(like="lr-").max(axis=None) > 0
        trained = set(logged.filter(like="train/"))
        assert trained
        assert trained & set(trainer.callback_metrics)


def test_the_tuner_finds_a_rate_and_the_checkpoint_keeps_it(name, tmp_path):
    model, rows = new_model(name), loader(name, "train")
    trainer = stock_trainer(default_root_dir=tmp_path)
    search = partial(Tuner(trainer).lr_find, model, rows, early_stop_threshold=None)
    if name in CLOSED_FORMS:
        pytest.skip("It takes no gradient steps.")
    found = search(min_lr=1e-5, max_lr=0.03, num_training=14)
    assert np.isfinite(found.results["loss"]).sum() == 14
    assert model.lr == model.hparams["lr"] == found.suggestion()

    trainer.fit(model, rows)
    trainer.save_checkpoint("memory://tuned.ckpt")
    assert lit_pso.load("memory://tuned.ckpt").lr == found.suggestion()
    assert model.progress.finished


def test_a_scheduler_rules_the_rate(name):
    if name in CLOSED_FORMS:
        assert "kwargs" not in inspect.signature(FAMILIES[name].model.func).parameters
        return
    halving, rates = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5), []

    def note(trainer, module, optimizer):
        rates.append(optimizer.param_groups[0]["lr"])

    trainer = stock_trainer(callbacks=[callbacks.LambdaCallback(on_before_optimizer_step=note)])
    trainer.fit(new_model(name, lr=0.008, lr_scheduler=halving), loader(name, "train"))
    assert [rate / rates[0] for rate in rates[:3]] == [1, 0.5, 0.25]
