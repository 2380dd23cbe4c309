import json

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_pso

RECIPE = ["--config", "configs/image_classification.yaml", "--model.patches", 24, "--model.grid", 2]
DEEP = [
    *("--model", "DeepConvGP", "--data", "datamodules.Images", "--name", "image_classification"),
    "--trainer.callbacks+=lit_pso.callbacks.ConvGPFigures",
    *("--model.inducing", "[[4,4],[12,12]]", "--model.channels", "[4]", "--model.steps", 40),
    *("--model.lr", 0.05),
]
KERNEL = [
    *("--config", "configs/image_deep_kernel_gp.yaml", "--name", "image_classification"),
    *("--model.patches", "[8,8]", "--model.pools", "[4]", "--model.inducing", "[4,4]"),
    *("--model.steps", 40, "--model.side", 20),
]
POOLED = [
    *DEEP[:7],
    *(
        "--model.pooled_patches",
        "[8,8]",
        "--model.pooled_channels",
        "[4,4]",
        "--model.pools",
        "[4,7]",
    ),
    *("--model.inducing", "[[4,4]]", "--model.steps", 30),
]


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Grey 28 x 28 images with stripes that run down, across or aslant, under noise."""
    rng, (row, column) = np.random.default_rng(0), np.indices((28, 28))
    y = np.arange(301) % 3
    waves = np.sin(np.stack([column, row, row + column])[y] + rng.uniform(0, 7, (301, 1, 1)))
    x = (0.5 + 0.2 * waves + 0.1 * rng.normal(size=waves.shape)).clip(0, 1)
    path = tmp_path_factory.mktemp("stripes") / "stripes.npz"
    np.savez(path, X=x, y=np.array(["down", "across", "$slant"])[y])
    return path


def fit_args(recipe, stripes, root, *flags):
    where = ["--data.path", stripes, "--trainer.default_root_dir", root]
    return ["fit", *recipe, *where, "--data.batch_size", 50, *flags]


def checkpoint(root, name="best"):
    return root / f"image_classification/version_0/checkpoints/{name}.ckpt"


@pytest.mark.parametrize(
    "recipe", [RECIPE, DEEP, KERNEL, POOLED], ids=["closed form", "deep", "kernel", "pooled"]
)
def test_it_fits_grey_images_and_predicts(cli, stripes, tmp_path, recipe):
    cli(*fit_args(recipe, stripes, tmp_path))
    best, metrics, table = checkpoint(tmp_path), tmp_path / "m.json", tmp_path / "p.csv"
    tags = EventAccumulator(str(best.parents[1])).Reload().Tags()["images"]
    names = ["inducing_patches", "confusion", "calibration", "least_certain"]
    names += ["patch_weights"] if recipe in (RECIPE, DEEP) else []
    assert set(tags) == {f"gp/{name}" for name in names}
    cli("test", "--ckpt_path", best, "--output", metrics)
    assert json.loads(metrics.read_text())["test/accuracy"] > 0.9

    cli("predict", "--ckpt_path", best, "--input", stripes, "--output", table)
    predictions, model = pd.read_csv(table), lit_pso.load(best)
    assert list(predictions.columns) == ["label", "p_$slant", "p_across", "p_down"]
    with np.load(stripes) as archive:
        x = torch.tensor(archive["X"][5:8, None] * 255).round().byte()
        assert (predictions["label"] == archive["y"]).mean() > 0.9
    np.testing.assert_allclose(model(x).probs.detach(), predictions.iloc[5:8, 1:], atol=1e-4)


def test_a_pass_that_was_cut_short_starts_again(cli, stripes, tmp_path):
    cli(*fit_args(RECIPE, stripes, tmp_path / "whole", "--trainer.callbacks", "[]"))
    cut = "--trainer.max_steps", 1, "--trainer.callbacks", "[]"
    cli(*fit_args(RECIPE, stripes, tmp_path / "cut", *cut))
    cli("fit", "--ckpt_path", checkpoint(tmp_path / "cut", "last"), "--data.batch_size", 7)
    whole, resumed = (lit_pso.load(checkpoint(tmp_path / name)) for name in ("whole", "cut"))
    assert resumed.signed_monitor == pytest.approx(whole.signed_monitor, abs=1e-3)


def test_the_posterior_is_less_sure_of_unfamiliar_images(cli, stripes, tmp_path):
    cli(*fit_args(RECIPE, stripes, tmp_path, "--trainer.callbacks", "[]"))
    model = lit_pso.load(checkpoint(tmp_path))
    with np.load(stripes) as archive:
        familiar = model.posterior(archive["X"][:20, None])[1]
    checked = (torch.arange(28) // 2 + torch.arange(28)[:, None] // 2) % 2
    assert model.posterior(checked[None, None].float())[1].min() > 2 * familiar.max()
