"""Keeping Lightning's `WeightAveraging` to one phase of gradient steps at a time.

An average across phases would mix unfitted weights with fitted ones, and undo closed forms. Buffers
are never averaged: each validation sets them for the averaged weights.
"""

import copy

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lit_pso.core.private import averaged_model
from lit_pso.loop.trainer_checks import callbacks_of


def restart_averages(model: LightningModule, active: bool) -> None:
    """Average from the weights as they stand or, if not active, average the model with itself."""
    for average in _averages(model):
        average.module, average.use_buffers = copy.deepcopy(model) if active else model, False
        average.n_averaged.zero_()


def validated_model(model: LightningModule) -> nn.Module:
    """What holds the weights of the validation that just ended."""
    return next((average.module for average in _averages(model)), model)


def _averages(model: LightningModule) -> list[AveragedModel]:
    return list(map(averaged_model, callbacks_of(model.trainer, WeightAveraging)))
