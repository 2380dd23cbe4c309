"""Every family fits, resumes, tests, predicts and samples on a GPU, as a user would have it.

Each goes through both front doors, one in 32 bits and the other in mixed precision.
"""

import inspect
import json

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from torch import nn
from torch.testing import assert_close

import lit_pso
from tests.families.loaders import loader, new_model, stock_trainer
from tests.families.runs import BATCH
from tests.families.table import FAMILIES
from tests.processes import command

GPU, OTHER_GPU = "sim:0", "sim:1"


def precisions(name):
    """That of the command line, and that of the loaders. Neighbours in the table swap them."""
    both = "32-true", "bf16-mixed"
    return both[::-1] if list(FAMILIES).index(name) % 2 else both


def write_config(name, path):
    family = FAMILIES[name]
    data, model = family.data, family.model()
    settings = inspect.signature(data.func).bind_partial(*data.args).arguments | data.keywords
    config = {
        "name": name,
        "model": {
            "class_path": f"lit_pso.modules.{type(model).__name__}",
            "init_args": dict(model.hparams),
        },
        "data": {
            "class_path": f"datamodules.{data.func.__name__}",
            "init_args": settings | {"batch_size": BATCH},
        },
        "trainer": {"default_root_dir": str(path.parent), "enable_progress_bar": False},
    }
    path.write_text(yaml.safe_dump(config))


def devices_in(checkpoint):
    weights = torch.load(checkpoint, weights_only=True)["state_dict"]
    return {str(weight.device) for key, weight in weights.items() if key != "_extra_state"}


def test_the_command_line(name, tmp_path):
    write_config(name, config := tmp_path / "config.yaml")
    precision = "--trainer.precision", precisions(name)[0]
    last, best = (tmp_path / name / f"version_0/checkpoints/{n}.ckpt" for n in ("last", "best"))
    command("fit", "--config", config, *precision, "--trainer.max_steps", 2)
    command("fit", "--ckpt_path", last, *precision)
    assert devices_in(last) == {GPU}

    model, source = lit_pso.load(best), FAMILIES[name].input
    command("test", "--ckpt_path", best, "--output", scores := tmp_path / "scores.json")
    (on_cpu,) = stock_trainer(accelerator="cpu").test(model, FAMILIES[name].data(), verbose=False)
    score = json.loads(scores.read_text())[key := model.monitor.replace("val/", "test/")]
    assert_close(score, on_cpu[key], atol=0.1, rtol=0.1)  # The devices draw different numbers.

    if source:
        command("predict", "--ckpt_path", best, "--input", source, "--output", tmp_path / "p.csv")
        assert_complete(tmp_path / "p.csv", 37 if source.endswith("csv") else 13)
    if hasattr(model, "sample"):
        flags = ("--input", source) if model.schema.given else ("--count", 37)
        command("sample", "--ckpt_path", best, *flags, "--output", tmp_path / "s.csv")
        assert_complete(tmp_path / "s.csv", 37)


def assert_complete(table, rows):
    counts = pd.read_csv(table).select_dtypes("number").count()
    assert set(counts) == {rows}, counts


class StopAt(Callback):
    def __init__(self, step):
        self.step, self.stopped = step, False

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step:
            trainer.should_stop = self.stopped = True


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_plain_loaders(name, tmp_path):
    train, val = loader(name, "train", shuffle=True), loader(name, "val", dict)
    checkpoint = None
    for step in (3, 9, 27, torch.inf):
        stopper, model = StopAt(step), new_model(name)
        trainer = stock_trainer(precision=precisions(name)[1], callbacks=[stopper])
        trainer.fit(model, train, val, ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / "stopped.ckpt")
        if not stopper.stopped:
            break
    assert str(trainer.strategy.root_device) == GPU

    rows = loader(name, "test", batch_size=128)
    (scores,) = trainer.test(model, rows, verbose=False)
    assert torch.tensor(list(scores.values())).isfinite().all(), scores
    if model.predicts:
        (mixed,) = trainer.predict(model, rows)
        assert all(torch.as_tensor(column).isfinite().all() for column in numbers(mixed).values())

    # A plain parent moves it to a GPU that is not the current one.
    model, x = lit_pso.load(checkpoint), next(iter(rows))[0]
    if "given" in model.batch_keys:
        x = torch.cat([given := next(iter(rows))[1], x], 1)
    on_cpu = numbers(model.predict(x)) if model.predicts else None
    nn.Sequential(model).to(OTHER_GPU)
    if model.predicts:
        found = numbers(model.predict(x.to(OTHER_GPU)))
        assert_close(found, on_cpu, atol=1e-4, rtol=1e-4, check_device=False)
    if hasattr(model, "sample"):
        draws = model.sample(5, given[:2]) if model.schema.given else model.sample(5)
        assert str(draws.device) == OTHER_GPU
        assert draws.isfinite().all()


def numbers(columns):
    return {key: column for key, column in columns.items() if torch.is_tensor(column)}
