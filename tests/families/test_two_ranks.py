"""Every family runs under Lightning's own DDP, launched from outside or spawned."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lit_pso
from tests.families.loaders import loader, new_model, stock_trainer
from tests.families.runs import fit, make_data, quality, results
from tests.families.table import CLOSED_FORMS
from tests.processes import PAIR_ACCELERATOR, start_pair

OPTIONS = {"accelerator": PAIR_ACCELERATOR, "precision": "64-true"}
ROUNDING = {"atol": 1e-6, "rtol": 1e-6}


class Steps(Callback):
    """Keeps each step's rows, a random number, and the parameters after it."""

    def __init__(self):
        self.seen = {"rows": [], "noise": [], "parameters": []}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen["rows"].append(batch.x.cpu())
        self.seen["noise"].append(torch.get_rng_state())
        weights = [p.detach().to("cpu", copy=True) for p in module.parameters()]
        self.seen["parameters"].append(weights)


def run_rank(name, folder):
    steps = Steps()
    fitted = fit(name, folder, devices=2, callbacks=[steps], max_time="01:00:00:00", **OPTIONS)
    model = lit_pso.load(folder / "checkpoints/best.ckpt")
    seen = steps.seen | {"weights": fitted.state_dict(), "score": quality(fitted)}
    seen["results"] = results(name, model, folder / "two.csv", devices=2, **OPTIONS)
    torch.save(seen, folder / f"rank{fitted.global_rank}.pt")


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    for process in start_pair(folder, run_rank, name, folder):
        process.finish()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone(name):
    return fit(name, **OPTIONS)


def test_parameters_are_equal_across_ranks_after_every_step(ranks, exactly):
    for kept in ("parameters", "weights"):
        assert_close(ranks[0][kept], ranks[1][kept], **exactly, equal_nan=True)


def test_ranks_have_their_own_rows_and_noise(ranks):
    for kept in ("rows", "noise"):
        assert not any(map(torch.equal, ranks[0][kept], ranks[1][kept]))


def test_two_ranks_reach_the_quality_of_one_process(name, ranks, alone):
    slack = 1e-5 if name in CLOSED_FORMS else 0.25
    assert ranks[0]["score"] == pytest.approx(quality(alone), abs=slack, rel=slack)


def test_metrics_and_predictions_on_an_odd_set_equal_one_processs(name, folder, ranks):
    model = lit_pso.load(folder / "checkpoints/best.ckpt")
    metrics, predictions = results(name, model, folder / "one.csv", **OPTIONS)
    assert len(make_data(name).split("test")) % 2
    for rank in ranks:
        assert_close(rank["results"][0], metrics, **ROUNDING)
    assert ranks[0]["results"][1] == predictions


class Seed(Callback):
    """A spawned process does not inherit the random state."""

    def setup(self, trainer, module, stage):
        torch.manual_seed(0)


def test_spawned_ranks_hand_the_fitted_model_back(name, monkeypatch):
    """A fork server is spawning without its imports, which one family pays for."""
    monkeypatch.setenv("MASTER_PORT", "")  # Lightning leaves its own behind.
    monkeypatch.delenv("MASTER_PORT")
    strategy = "ddp_spawn" if name == "pso" else DDPStrategy(start_method="forkserver")
    trainer = stock_trainer(
        devices=2, accelerator=PAIR_ACCELERATOR, strategy=strategy, callbacks=[Seed()]
    )
    rows = loader(name, "val").dataset
    val = DataLoader(rows[len(rows) % 2 :], 8)  # Lightning would pad an odd number.
    trainer.fit(model := new_model(name), loader(name, "train", batch_size=16), val)
    (metrics,) = stock_trainer().validate(model, val, verbose=False)
    key = "val/log_likelihood" if "val/log_likelihood" in metrics else model.monitor
    assert metrics[key] == pytest.approx(float(trainer.callback_metrics[key]), abs=1e-3, rel=1e-3)
