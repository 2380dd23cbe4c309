"""The private names of Lightning and torch that we use still mean what we take them to."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lit_pso.core import private
from tests.families.loaders import stock_trainer


class Configured(BoringModel):
    def __init__(self, width: int = 1):
        super().__init__()
        self.seen = private.cli_arguments()


def test_a_loops_source_gives_its_loader_and_each_batch_passes_the_models_hook():
    class Looking(BoringModel):
        def setup(self, stage):
            source = private.data_source(self.trainer.fit_loop)
            assert source.is_defined()
            self.batches = len(source.dataloader())

        def _on_before_batch_transfer(self, batch, dataloader_idx=0):
            self.batches -= 1
            return super()._on_before_batch_transfer(batch, dataloader_idx)

    stock_trainer(max_epochs=1, limit_val_batches=0).fit(model := Looking())
    assert model.batches == 0


def test_a_stock_cli_shows_the_config_of_the_model_that_it_makes(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--model.width=3"])
    cli = LightningCLI(Configured, seed_everything_default=False, run=False)
    assert cli.model.seen["width"] == 3
    assert private.cli_arguments() == {}


def test_the_product_is_the_same_without_onednn(monkeypatch):
    left, right = torch.randn(2, 5, 3)
    quick = private.onednn_product(left, right)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    torch.testing.assert_close(private.onednn_product(left, right), quick)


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


def test_weight_averaging_can_copy_a_flag():
    (model := BoringModel()).register_buffer("flag", torch.tensor(True))
    private.copy_buffers(averaging := WeightAveraging())
    stock_trainer(max_steps=3, limit_val_batches=0, callbacks=[averaging]).fit(model)
    assert model.flag


def test_vmap_is_told_from_other_transforms():
    def traced(x):
        return x * private.is_traced()

    assert torch.func.vmap(torch.func.grad(traced))(torch.ones(1)) == 1
    assert torch.func.grad(traced)(torch.tensor(1.0)) == 0
