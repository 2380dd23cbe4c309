"""Networks, kernels and likelihoods that are instances, and Lightning's own way to load."""

import copy
from functools import partial
from pathlib import Path

import gpytorch
import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lit_pso
from lit_pso import UserError, gp, modules, pso
from tests.families.loaders import loader, new_model, stock_trainer
from tests.families.runs import make_data
from tests.families.table import FAMILIES


def net(inputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 1))


LIVE = [
    ("density", "surface", net),
    ("ratio", "surface", partial(net, 6)),
    ("sliced_score", "surface", net),
    ("regression", "surface", net),
    ("regression", "surface", lambda: torch.compile(net(), backend="aot_eager")),
    ("density", "surface", lambda: torch.compile(net(), backend="aot_eager")),
    ("regression", "optimizer", lambda: lambda weights: torch.optim.SGD(weights, 0.1)),
    (
        "gp_regression",
        "kernel",
        lambda: gpytorch.kernels.RBFKernel() + gpytorch.kernels.LinearKernel(),
    ),
    ("gp_classification", "likelihood", lambda: gp.SoftmaxLikelihood(3)),
    ("mige", "encoder", lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 3))),
]


def with_argument(name, argument, value):
    family = FAMILIES[name].model
    order = {"surface": 0, "optimizer": 1}.get(argument, 99)
    if order >= len(family.args):
        return family(**{argument: value})
    return family.func(*family.args[:order], value, *family.args[order + 1 :], **family.keywords)


@pytest.mark.parametrize(("name", "argument", "make"), LIVE, indirect=["name"])
def test_a_live_object_is_used_and_asked_for_again(name, argument, make, tmp_path):
    model, trainer = with_argument(name, argument, given := make()), stock_trainer()
    trainer.fit(model, loader(name, "train"))
    trainer.save_checkpoint(path := tmp_path / "live.ckpt")
    assert argument == "optimizer" or any(part is given for part in model.modules())
    with pytest.raises(UserError, match=rf"lit_pso.load\(path, {argument}=...\)"):
        lit_pso.load(path)
    loaded, x = (
        type(model).load_from_checkpoint(path, **{argument: make()}),
        make_data(name).split("test").x,
    )
    with torch.no_grad():
        assert_close(*(list(each.eval().predict(x).values())[-1] for each in (loaded, model)))


def test_a_compiled_networks_checkpoint_loads_into_the_plain_one(tmp_path):
    model, x = (
        modules.Regression(torch.compile(net(), backend="eager"), steps=2),
        torch.randn(40, 2),
    )
    (trainer := stock_trainer()).fit(model, DataLoader(list(zip(x, x[:, 0], strict=True)), 40))
    trainer.save_checkpoint(path := tmp_path / "compiled.ckpt")
    assert_close(lit_pso.load(path, surface=net())(x), model(x))


def test_parts_that_cannot_fit_are_named():
    rows = DataLoader([(x := torch.randn(40, 2), x[:, 0])], batch_size=None)
    wide = gpytorch.kernels.RBFKernel(ard_num_dims=3)
    with pytest.raises(UserError, match="does not take 2 inputs"):
        stock_trainer().fit(modules.GPRegression([4], wide), rows)
    with pytest.raises(UserError, match="no layers yet"):
        modules.Regression().load_state_dict({})


def test_a_surface_with_dropout_gives_a_normalised_density():
    surface = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Dropout(0.5), nn.Linear(32, 1))
    x = torch.randn(2000, 1).sign() + 0.3 * torch.randn(2000, 1)
    model = modules.Density(surface, pso.Gaussian, steps=150)
    stock_trainer().fit(model, torch.utils.data.DataLoader(x, batch_size=128))
    grid = torch.linspace(-6, 6, 1201)
    mass = model.eval().log_prob(grid[:, None]).exp().sum().item() / 100
    assert mass == pytest.approx(1, abs=0.01)


@pytest.mark.filterwarnings("ignore:Found 1 module")
def test_what_a_user_froze_stays_frozen():
    rows = DataLoader([(x := torch.randn(60, 2) + 1, x[:, 0])], batch_size=None)
    norm = nn.BatchNorm1d(2).eval().requires_grad_(False)
    stock_trainer().fit(modules.Regression(nn.Sequential(norm, net()), steps=3), rows)
    assert not norm.training
    assert not norm.running_mean.any()
    kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=0.3).requires_grad_(False)
    stock_trainer().fit(modules.GPRegression([4], kernel, hyper_steps=3), rows)
    assert kernel.lengthscale.item() == pytest.approx(0.3)


class Saving(LightningDataModule):
    def __init__(self, folder: Path = Path("data")):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader([(x := torch.randn(40, 2), x[:, 0])], batch_size=None)

    val_dataloader = train_dataloader


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_a_stock_clis_checkpoint_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["fit", "--model.steps=3", "--model.surface.width=5", "--trainer.max_epochs=-1"]
    cli = LightningCLI(modules.Regression, Saving, seed_everything_default=False, args=flags)
    loaded = lit_pso.load(cli.trainer.checkpoint_callback.best_model_path)
    assert_close(loaded.state_dict(), cli.model.cpu().state_dict())
    (trainer := stock_trainer()).fit(modules.Regression(steps=1), Saving(tmp_path))
    trainer.save_checkpoint("with_a_path.ckpt")
    assert lit_pso.load("with_a_path.ckpt").steps == 1


@pytest.mark.parametrize("name", ["regression"], indirect=True)
class TestOneFamily:
    @pytest.fixture
    def saved(self, name):
        (trainer := stock_trainer()).fit(model := new_model(name), loader(name, "train"))
        trainer.save_checkpoint("memory://runs/one.ckpt")
        return model, "memory://runs/one.ckpt"

    def test_loading_takes_lightnings_arguments_and_checks_the_class(self, saved):
        model, path = saved
        loaded = modules.Regression.load_from_checkpoint(path, "cpu", strict=True, steps=5)
        assert_close(loaded.state_dict(), model.cpu().state_dict())
        assert loaded.steps == loaded.hparams.steps == 5
        assert type(modules.BaseModule.load_from_checkpoint(path)) is modules.Regression
        with pytest.raises(UserError, match="holds a Regression, not a Density"):
            modules.Density.load_from_checkpoint(path)
        with pytest.raises(RuntimeError, match="Missing key"):
            modules.Regression.load_from_checkpoint(path, surface=net())
        modules.Regression.load_from_checkpoint(path, strict=False, surface=net())

    def test_accumulated_batches_make_the_step_of_one_large_one(self, name):
        def weights(batches):
            data = copy.copy(make_data(name, devices=batches))
            trainer = stock_trainer(
                accumulate_grad_batches=batches,
                limit_train_batches=5 * batches,
                precision="64-true",
            )
            trainer.fit(model := new_model(name), data)
            assert trainer.global_step == model.steps
            return model.state_dict()

        assert_close(weights(2), weights(1))

    def test_clipping_bounds_each_step(self, name):
        start = nn.utils.parameters_to_vector((surface := net()).parameters()).detach()
        model = modules.Regression(surface, partial(torch.optim.SGD, lr=1.0), steps=1)
        stock_trainer(gradient_clip_val=0.01).fit(model, loader(name, "train"))
        moved = nn.utils.parameters_to_vector(surface.parameters()).detach() - start
        assert float(moved.norm()) == pytest.approx(0.01, rel=1e-3)

    def test_weight_averaging_ends_on_the_mean_of_the_steps(self, name):
        steps, model = [], modules.Regression(surface := net(), lr=0.1, steps=9)
        note = LambdaCallback(on_train_batch_end=lambda *_: steps.append(surface[0].bias.clone()))
        stock_trainer(callbacks=[note, WeightAveraging()]).fit(model, loader(name, "train"))
        assert_close(surface[0].bias, torch.stack(steps).mean(0).cpu())

    def test_early_stopping_cuts_a_fit_short(self, name):
        stopper = EarlyStopping("val/rmse", min_delta=9, patience=2)
        (trainer := stock_trainer(callbacks=[stopper])).fit(new_model(name), loader(name, "train"))
        assert trainer.current_epoch == 3
