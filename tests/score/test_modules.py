import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import lit_pso
from datamodules import Banana
from lit_pso import UserError
from lit_pso.data import TensorData
from lit_pso.modules import KernelScore, SlicedScoreMatching
from lit_pso.nets import DenseSurface, SmoothSurface
from lit_pso.score import SSGE
from lit_pso.training import make_trainer

STD = np.array([0.1, 50.0])
NETWORK = ["--model", "SlicedScoreMatching", "--model.steps", 20, "--model.surface.width", 8]
CURL_FREE = ["--model.estimator", "NuMethod", "--model.estimator.steps", 4]


def fit(model, data):
    make_trainer(enable_progress_bar=False).fit(model, datamodule=data)
    return model


@pytest.mark.parametrize("flags", [["--model.estimator.width", 1], CURL_FREE, NETWORK])
def test_scores_and_their_loss_are_in_the_files_units(cli, flags, tmp_path):
    rows = np.random.default_rng(0).normal([7, -300], STD, (2400, 2))
    train, test, output = (tmp_path / name for name in ("train.csv", "test.csv", "output"))
    pd.DataFrame(rows[:400], columns=["a", "b"]).to_csv(train, index=False)
    pd.DataFrame(rows[400:, ::-1], columns=["b", "a"]).to_csv(test, index=False)
    run = ["--trainer.default_root_dir", tmp_path, "--trainer.callbacks", "[]"]
    cli("fit", "--config", "configs/score.yaml", "--data.path", train, *flags, *run)
    best = tmp_path / "score/version_0/checkpoints/best.ckpt"

    cli("predict", "--ckpt_path", best, "--input", test, "--output", output)
    scores = pd.read_csv(output)
    assert list(scores) == ["score_a", "score_b"]
    assert np.mean(((scores + (rows[400:] - [7, -300]) / STD**2) * STD) ** 2) < 0.05
    np.testing.assert_allclose(lit_pso.load(best)(rows[400:]).detach(), scores, atol=1e-4)

    cli("test", "--ckpt_path", best, "--data.test_path", test, "--output", output)
    metrics = json.loads(output.read_text())  # The true score's loss is -sum(1 / variance) / 2.
    assert metrics["test/score_matching_loss"] == pytest.approx(-50, rel=0.15)
    assert metrics["test/standardised_loss"] == pytest.approx(-1, rel=0.15)


def test_sliced_score_matching_learns_a_curve():
    data = Banana(rows=5000, held_out_rows=500)
    network = fit(SlicedScoreMatching(partial(SmoothSurface, width=32, depth=2), steps=200), data)
    gaussian = fit(KernelScore(partial(SSGE, width=1.0, eigenfunctions=0)), data)
    found, plain = (model.progress.metrics["val/score_error"] for model in (network, gaussian))
    assert found < plain / 5


@pytest.mark.parametrize("seed", range(3))
def test_sliced_score_matching_does_not_fit_spikes_to_a_small_table(seed):
    torch.manual_seed(seed)
    model = fit(SlicedScoreMatching(), TensorData(torch.randn(500, 2), seed=seed))
    x = torch.randn(1000, 2)
    assert (model.score(x) + x).square().mean() < 0.1


def test_what_has_no_score_is_refused():
    with pytest.raises(UserError, match="'x1' is constant"):
        fit(KernelScore(), TensorData(torch.randn(50, 2) * torch.tensor([1, 0])))
    with pytest.raises(UserError, match="ReLU"):
        fit(SlicedScoreMatching(DenseSurface), TensorData(torch.randn(50, 2)))
