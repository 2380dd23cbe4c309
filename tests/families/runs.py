"""Fitting, scoring and predicting with a row of the table, in the folder of its data."""

import copy
import functools
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lit_pso.callbacks.predictions import write_predictions
from lit_pso.training import make_trainer, quiet_lightning
from tests.families.table import FAMILIES

BATCH = 32  # On all devices together.


@functools.cache
def make_data(name, devices=1):
    data = FAMILIES[name].data(batch_size=BATCH // devices, eval_batch_size=8)
    data.split("train")  # Read once, for all the copies.
    return data


@quiet_lightning()
def fit(name, folder=None, prepare=None, ckpt_path=None, devices=1, changes=None, **options):
    """Fit a new model, after calling `prepare` on it and its data."""
    torch.manual_seed(0)
    model, data = FAMILIES[name].model(**changes or {}), copy.copy(make_data(name, devices))
    if prepare:
        prepare(model, data)
    options |= {"logger": False, "enable_progress_bar": False, "devices": devices}
    trainer = make_trainer(folder, **options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return model


@quiet_lightning()
def results(name, model, output, **options):
    """The test metrics, and on the first device, the prediction file's content."""
    data, options = make_data(name), options | {"enable_progress_bar": False}
    (metrics,) = make_trainer(**options).test(model, data, verbose=False)
    if (source := FAMILIES[name].input) is None:
        return metrics, None
    trainer = make_trainer(**options)
    write_predictions(trainer, model, data.read_input(Path(source), []), output, batch_size=8)
    return metrics, output.read_text() if trainer.is_global_zero else None


class StopAt(Callback):
    """Stops a fit as Ctrl-C does."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step == self.step


def quality(model):
    """The last validation's score. An accuracy on a few images would be too coarse."""
    return model.progress.metrics.get("val/log_likelihood", model.signed_monitor)
