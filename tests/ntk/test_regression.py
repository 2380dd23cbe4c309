import contextlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import lit_pso
from datamodules import ImageFunction
from lit_pso.callbacks import KernelAlignment
from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.modules import Regression
from lit_pso.nets import RKHSSurface
from lit_pso.training import make_trainer

CONFIG = Path(__file__).parents[2] / "configs/examples/alignment.yaml"
# Brightness x + 10 y, with y counted from the bottom row.
RAMP = (np.arange(10) + 10 * np.arange(20)[::-1, None]).astype(np.uint8)


def fit(model, data, *callbacks):
    trainer = make_trainer(callbacks=list(callbacks), enable_progress_bar=False)
    trainer.fit(model, data)


def turned_with_a_tag(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "Turn clockwise to view", as a phone writes it.
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif)


def as_transparency(path):
    Image.fromarray(np.stack([0 * RAMP, 255 - RAMP], axis=-1)).save(path)


@pytest.mark.parametrize(
    "save",
    [
        Image.fromarray(RAMP).save,
        Image.fromarray(RAMP).convert("RGB").save,
        Image.fromarray(RAMP).convert("P").save,
        Image.fromarray(RAMP.astype(np.uint16)).save,
        turned_with_a_tag,
        as_transparency,
    ],
    ids=["grey", "colour", "palette", "16 bits", "turned", "transparent"],
)
def test_an_image_is_the_function_that_a_viewer_shows(save, tmp_path):
    save(tmp_path / "ramp.png")
    data = ImageFunction(tmp_path / "ramp.png")
    splits = [data.split(name) for name in ("train", "val", "test")]
    assert [len(split) for split in splits] == [160, 20, 20]
    x, y = torch.cat([split.x for split in splits]), torch.cat([split.y for split in splits])
    assert len(x.unique(dim=0)) == RAMP.size
    torch.testing.assert_close(y, x[:, :1] + 10 * x[:, 1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("x,y"), "cannot identify"),
        (lambda path: Image.new("L", (2, 2)).save(path), "10 or more pixels"),
    ],
)
def test_a_bad_image_is_named(write, message, tmp_path):
    write(tmp_path / "picture.png")
    with pytest.raises(UserError, match=rf"picture\.png.*{message}"):
        ImageFunction(tmp_path / "picture.png").split("train")


def test_the_experiments_config_fits_an_image_and_predicts_in_its_units(cli, tmp_path):
    Image.fromarray(RAMP).save(tmp_path / "ramp.png")
    flags = ["--data.path", "ramp.png", "--model.steps", 200, "--model.surface.depth", 2]
    with contextlib.chdir(tmp_path):
        cli("fit", "--config", CONFIG, *flags)
    run = tmp_path / "runs/alignment/version_0"
    cli("test", "--ckpt_path", run / "checkpoints/best.ckpt")  # It finds the image from anywhere.
    first, last = (dict(np.load(path)) for path in sorted(run.glob("kernel/*.npz")))
    assert np.square(last["residual"]).mean() < 0.01 * np.square(first["residual"]).mean()
    assert last["grid"][[0, -1]] == pytest.approx(np.array([[0, 0], [9, 19]]), abs=1e-4)

    (tmp_path / "ramp.png").unlink()
    (tmp_path / "new.csv").write_text("y,x\n5,2\n15,7\n")
    files = ["--input", tmp_path / "new.csv", "--output", tmp_path / "out.csv"]
    cli("predict", "--ckpt_path", run / "checkpoints/best.ckpt", *files)
    assert pd.read_csv(tmp_path / "out.csv")["mean"].tolist() == pytest.approx([52, 157], abs=4)
    loaded = lit_pso.load(run / "checkpoints/best.ckpt")
    assert loaded([[2.0, 5.0]]).item() == pytest.approx(52, abs=4)
    with pytest.raises(UserError, match="columns x, y"):
        loaded([[2.0]])


@pytest.mark.filterwarnings("ignore:No logger takes figures")
def test_on_an_rkhs_surface_each_eigenvectors_residual_decays_at_its_own_rate(tmp_path):
    x, rate = torch.rand(50, 2), 0.5
    data = TensorData(x, 100 * (5 * x).sin().sum(1))
    model = Regression(RKHSSurface, partial(torch.optim.SGD, lr=rate), steps=20, cooldown=1e-9)
    fit(model, data, KernelAlignment(every_n_steps=20, save=tmp_path))
    first, last = (dict(np.load(path)) for path in sorted(tmp_path.glob("*.npz")))
    np.testing.assert_array_equal(first["eigenvalues"], last["eigenvalues"])
    before, after = (first["eigenvectors"].T @ s["residual"].flatten() for s in (first, last))
    decay = (1 - rate * first["eigenvalues"] / len(data.split("train"))) ** 20
    np.testing.assert_allclose(after, decay * before, atol=1e-4)


def test_regression_refuses_data_without_one_numeric_target():
    with pytest.raises(UserError, match="one numeric target"):
        fit(Regression(), TensorData(torch.rand(50, 2)))
