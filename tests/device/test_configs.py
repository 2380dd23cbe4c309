"""Shipped configs on a GPU, with their figures and callbacks."""

import json

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from tests.processes import command
from tests.shipped import ROOT, smaller

CIFAR10 = sorted(ROOT.glob("configs/cifar10/*.yaml"))


def weights_in(checkpoint):
    state = torch.load(checkpoint, weights_only=True)["state_dict"]
    return [weight for key, weight in state.items() if key != "_extra_state"]


@pytest.mark.parametrize("config", CIFAR10, ids=lambda path: path.stem)
def test_a_cifar10_config_runs(config, cifar_root, tmp_path):
    flags = "--data.root", cifar_root, "--trainer.default_root_dir", tmp_path, *smaller(config)
    command("fit", "--config", config, *flags, "--trainer.max_steps", 2)
    (best,) = tmp_path.glob("*/version_0/checkpoints/best.ckpt")
    assert {str(weight.device) for weight in weights_in(best)} == {"sim:0"}
    assert not any(weight.isnan().any() for weight in weights_in(best))


def test_splines_train_on_screened_samples(tmp_path):
    config = ROOT / "configs/examples/columns.yaml"
    flags = (
        "--trainer.default_root_dir",
        tmp_path,
        "--trainer.deterministic",
        True,
        *smaller(config),
    )
    command("fit", "--config", config, *flags, "--data.features", 2, "--trainer.max_steps", 2)
    (best,) = tmp_path.glob("*/version_0/checkpoints/best.ckpt")
    assert {str(weight.device) for weight in weights_in(best)} == {"sim:0"}


def test_the_density_of_wines_is_the_cpus(real_data, tmp_path):
    wines, scores = real_data / "tables/winequality-white.csv", {}
    for accelerator in ("cpu", "auto"):
        where = "--trainer.accelerator", accelerator
        command(
            *("fit", "--config", "configs/density.yaml", "--name", accelerator, *where),
            *("--data.path", wines, "--data.exclude", "[quality]", "--trainer.max_steps", 6),
            *("--trainer.default_root_dir", tmp_path, *smaller(ROOT / "configs/density.yaml")),
            *("--model.down.mixture.max_components", 2, "--trainer.callbacks", "[]"),
        )
        best = tmp_path / accelerator / "version_0/checkpoints/best.ckpt"
        command("test", "--ckpt_path", best, *where, "--output", best.with_name("test.json"))
        scores[accelerator] = json.loads(best.with_name("test.json").read_text())
    assert {str(weight.device) for weight in weights_in(best)} == {"sim:0"}
    assert_close(*(each["test/log_likelihood"] for each in scores.values()), atol=0.1, rtol=0)

    command("predict", "--ckpt_path", best, "--input", wines, "--output", tmp_path / "p.csv")
    command("sample", "--ckpt_path", best, "--count", 10, "--output", tmp_path / "s.csv")
    assert pd.read_csv(tmp_path / "p.csv").dropna().shape[0] == 4898
    assert pd.read_csv(tmp_path / "s.csv", sep=None, engine="python").dropna().shape == (10, 11)


def test_a_series_is_fitted_drawn_and_tested(tmp_path):
    level = torch.randn(100, generator=torch.Generator().manual_seed(0)).cumsum(0).numpy()
    table = pd.DataFrame(
        {"year": range(1900, 2000), "level": level + 0.1 * torch.arange(100).numpy()}
    )
    table.to_csv(path := tmp_path / "t.csv", index=False)
    flags = "--data.path", path, "--data.target", "level", "--trainer.default_root_dir", tmp_path
    command("fit", "--config", "configs/gp_regression.yaml", *flags, "--model.hyper_steps", 3)
    (best,) = tmp_path.glob("*/version_0/checkpoints/best.ckpt")
    walk = torch.load(best, weights_only=True)["state_dict"]["gp.covar_module.walk"]
    assert (str(walk.device), len(walk)) == ("sim:0", 3)
    command("test", "--ckpt_path", best)
