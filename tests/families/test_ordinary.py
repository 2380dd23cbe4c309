"""Every family that takes gradient steps does what any LightningModule would."""

import copy
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tests.families.loaders import new_model, stock_trainer
from tests.families.runs import make_data
from tests.families.table import CLOSED_FORMS, FAMILIES

pytestmark = pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name not in CLOSED_FORMS], indirect=True
)


class Steps(callbacks.Callback):
    """Keeps the batches, the rates, and the trained weights before and after the steps."""

    def __init__(self):
        self.batches, self.rates, self.validations = [], [], []

    def on_train_start(self, trainer, module):
        self.before = self.after = trained(module)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch.x)
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, *args):
        self.after = trained(module)

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.global_step)

    @property
    def moved(self):
        return {key for key, value in self.before.items() if not value.equal(self.after[key])}


def trained(model):
    return {key: p.detach().clone() for key, p in model.named_parameters() if p.requires_grad}


def run(name, model, *others, **options):
    trainer = stock_trainer(
        callbacks=[steps := Steps(), *others], num_sanity_val_steps=0, **options
    )
    trainer.fit(model, copy.copy(make_data(name)))
    return trainer, steps


@pytest.fixture(scope="module")
def first(name):
    """A new model after two epochs, under a stock EarlyStopping."""
    model = new_model(name)
    stopping = callbacks.EarlyStopping(model.monitor, mode=model.mode)
    return model, *run(name, model, stopping, max_epochs=2)


@pytest.fixture
def fitted(first):
    """A copy of it, which saves each test the warm start."""
    return copy.deepcopy(first[0])


def test_two_epochs_are_two_passes_that_train(name, first):
    model, trainer, steps = first
    batches = len(model.data.train_dataloader())
    assert len(steps.batches) == trainer.estimated_stepping_batches == 2 * batches
    assert steps.validations == [batches, 2 * batches]
    assert steps.rates[-1] < max(steps.rates)  # The schedule fits into them.
    assert steps.moved
    assert model.progress.finished


def test_a_second_fit_goes_on_from_the_weights(name, fitted):
    before, fitted.warm_start = copy.deepcopy(dict(fitted.named_parameters())), None
    _, steps = run(name, fitted, max_steps=2)
    torch.testing.assert_close(steps.before, {k: before[k] for k in steps.before}, atol=0, rtol=0)
    assert steps.moved


def test_fast_dev_run_takes_a_step(name):
    trainer, steps = run(name, new_model(name), fast_dev_run=True)
    assert trainer.global_step == 1
    assert steps.moved


def test_a_subclass_adds_a_parameter_and_an_optimiser(name):
    class Shifted(FAMILIES[name].model.func):
        def build(self, schema):
            super().build(schema)
            self.offset = nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) - self.offset

    class Own(Shifted):
        def configure_optimizers(self):
            return torch.optim.SGD([self.offset], lr=0.25)

    arguments, keywords = FAMILIES[name].model.args, FAMILIES[name].model.keywords
    _, steps = run(name, shifted := Shifted(*arguments, **keywords), max_steps=2)
    assert steps.after["offset"] > 0
    (own := Own(*arguments, **keywords)).load_state_dict(shifted.state_dict())
    _, steps = run(name, own, max_steps=2)
    assert steps.moved == {"offset"}


def test_the_trainers_flags_cut_the_epochs(name, fitted):
    _, steps = run(name, fitted, max_epochs=2, limit_train_batches=1)
    assert steps.validations == [1, 2]
    _, steps = run(name, fitted, max_steps=2, val_check_interval=1)
    assert steps.validations == [1, 2]
    _, steps = run(name, fitted, max_epochs=2, overfit_batches=1)
    assert steps.batches[0].nan_to_num().equal(steps.batches[1].nan_to_num())


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_stochastic_weight_averaging_ends_on_the_average(name):
    starts = []
    note = callbacks.LambdaCallback(on_train_epoch_start=lambda _, m: starts.append(trained(m)))
    swa = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    _, steps = run(name, model := new_model(name), swa, note, max_epochs=3, limit_train_batches=1)
    ended = dict(model.named_parameters())
    averaged = [
        torch.allclose(ended[key], sum(start[key] for start in starts[:3]) / 3, atol=1e-6)
        for key in steps.moved
    ]
    assert any(averaged)


def test_reduce_on_plateau_follows_the_validations(name, first):
    never = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs")
    (model := new_model(name, lr_scheduler=never)).load_state_dict(first[0].state_dict())
    _, steps = run(name, model, max_epochs=4, limit_train_batches=1)
    assert [rate / steps.rates[0] for rate in steps.rates] == [1, 1, 0.5, 0.25]


def test_base_finetuning_freezes_a_layer_and_thaws_it(name, first):
    *_, key = sorted(key for key in first[2].moved if "variational" not in key)
    seen = []

    class Thawing(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            module.get_parameter(key).requires_grad_(False)

        def finetune_function(self, module, epoch, optimizer):
            seen.append(module.get_parameter(key).detach().clone())
            if epoch == 1:
                (holder := nn.Module()).weight = module.get_parameter(key)
                self.unfreeze_and_add_param_group(holder, optimizer, lr=0.01)

    _, steps = run(name, new_model(name), Thawing(), max_epochs=3, limit_train_batches=1)
    assert seen[0].equal(seen[1])
    assert not steps.after[key].equal(seen[1])


@pytest.mark.filterwarnings("ignore:.*configure_optimizers` will be overridden")
def test_the_stock_command_line_chooses_the_optimiser_and_the_scheduler(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    class Tiny(FAMILIES[name].model.func):
        def __init__(self):
            super().__init__(*FAMILIES[name].model.args, **FAMILIES[name].model.keywords)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    flags = "--optimizer SGD --optimizer.lr 1e-4 --lr_scheduler StepLR --lr_scheduler.step_size 1"
    defaults = quiet | {"max_epochs": 2, "limit_train_batches": 1, "callbacks": [steps := Steps()]}
    cli = LightningCLI(
        Tiny,
        save_config_callback=None,
        trainer_defaults=defaults,
        args=flags.split(),
        run=False,
        seed_everything_default=False,
    )
    cli.trainer.fit(cli.model, copy.copy(make_data(name)))
    assert steps.rates == pytest.approx([1e-4, 1e-5])
    assert steps.moved
