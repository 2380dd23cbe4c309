"""The private names of Lightning and torch that we use still mean what we take them to."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy

from lit_pso import UserError
from lit_pso.core import private
from tests.families.loaders import stock_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


class Configured(BoringModel):
    def __init__(self, width: int = 1):
        super().__init__()
        self.seen = private.cli_arguments()


def test_a_loops_source_gives_and_takes_its_loader():
    class Swapped(BoringModel):
        def setup(self, stage):
            source = private.data_source(self.trainer.fit_loop)
            assert source.is_defined()
            source.instance = iter(list(source.dataloader())[:3])

    (trainer := stock_trainer(max_epochs=1, limit_val_batches=0)).fit(Swapped())
    assert trainer.global_step == 3


def test_the_averaged_model_and_the_loop_counters(tmp_path):
    options = {"limit_train_batches": 5, "limit_val_batches": 0}
    trainer = stock_trainer(max_steps=3, callbacks=[averaging := WeightAveraging()], **options)
    trainer.fit(BoringModel())
    assert private.averaged_model(averaging).n_averaged == 3

    trainer.save_checkpoint(path := tmp_path / "mid.ckpt")
    private.start_a_new_epoch(checkpoint := torch.load(path))
    torch.save(checkpoint, path)
    resumed = stock_trainer(max_epochs=2, callbacks=[WeightAveraging()], **options)
    resumed.fit(BoringModel(), ckpt_path=path)
    assert resumed.global_step == 3 + 5


def test_a_stock_cli_shows_the_config_of_the_model_that_it_makes(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--model.width=3"])
    cli = LightningCLI(Configured, seed_everything_default=False, run=False)
    assert cli.model.seen["width"] == 3
    assert private.cli_arguments() == {}


def test_a_spawned_strategy_is_known():
    assert private.is_spawned(DDPStrategy(start_method="spawn"))
    assert not private.is_spawned(Trainer(logger=False, devices=1).strategy)


def test_the_product_is_the_same_without_onednn(monkeypatch):
    left, right = torch.randn(2, 5, 3)
    quick = private.onednn_product(left, right)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    torch.testing.assert_close(private.onednn_product(left, right), quick)


def test_lightning_still_asks_for_a_sigterm_where_we_thin_it_out(monkeypatch):
    trainer, asked, due = stock_trainer(), [], iter([False, True])
    loop = trainer.fit_loop.epoch_loop
    monkeypatch.setattr(type(loop), "_broadcast_sigterm_tensor", asked.append)
    private.ask_for_sigterm_only_if(trainer, lambda: next(due))
    for _ in range(2):
        loop._broadcast_sigterm_tensor()
    assert asked == [loop]


def test_a_record_of_operators_follows_a_parameter():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    slope = private.record_operators(
        lambda x: torch.autograd.grad(x * weight**2, weight), [torch.ones(())]
    )
    weight.data += 1
    assert slope(torch.tensor(5.0))[0] == 30


def test_a_compiled_modules_weights_get_their_plain_names():
    compiled = torch.compile(layer := torch.nn.Linear(1, 1))
    assert list(map(private.uncompiled, compiled.state_dict())) == list(layer.state_dict())


def test_only_one_modules_distributions_go_unchecked(monkeypatch):
    class Own(torch.distributions.Normal):
        pass

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    monkeypatch.setitem(globals(), "Own", Own)
    with private.argument_checks_off_only_in(__name__):
        torch.distributions.Distribution.set_default_validate_args(False)
    Own(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_a_missing_name_is_a_clear_error():
    with pytest.raises(UserError, match="has no _data_source"):
        private.data_source(object())
