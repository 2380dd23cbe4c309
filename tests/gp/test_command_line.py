"""The GPs on tables, from the command line."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_pso
from tests.gp.test_modules import assert_is_the_closed_form, sectors, table
from tests.processes import TWO_DEVICES, command, start_pair

FLAGS = ["--model.inducing", "[24,24]", "--model.hyper_steps", 25, "--model.hyper_rows", 128]


def fit_arguments(tmp_path, task, target, rows=601):
    x, y = table(rows)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})
    frame["side"] = np.array(["north", "east", "$west$"])[sectors(x, 3)]
    frame.to_csv(tmp_path / "table.csv", index=False)
    data = "--data.path", tmp_path / "table.csv", "--data.target", target
    config = "--config", f"configs/gp_{task}.yaml", "--trainer.default_root_dir", tmp_path
    return "fit", *config, *data, *FLAGS


def outputs(cli, tmp_path):
    """The last run's test metrics, its predictions beside the table, and its figures' tags."""
    run = sorted(tmp_path.glob("gp_*/version_*"))[-1]
    best, scores = ("--ckpt_path", run / "checkpoints/best.ckpt"), tmp_path / "scores.csv"
    cli("test", *best, "--output", tmp_path / "metrics.json")
    cli(
        "predict",
        *best,
        "--input",
        tmp_path / "table.csv",
        "--output",
        scores,
        "--keep",
        "[y,side]",
    )
    tags = EventAccumulator(str(run)).Reload().Tags()["images"]
    return json.loads((tmp_path / "metrics.json").read_text()), pd.read_csv(scores), tags


def test_regression_from_the_command_line(cli, tmp_path):
    cli(*fit_arguments(tmp_path, "regression", "y"), "--data.columns", "[a]")
    metrics, scores, tags = outputs(cli, tmp_path)
    assert list(scores) == ["y", "side", "mean", "std", "latent_std", "lower", "upper"]
    assert metrics["test/rmse"] == pytest.approx((scores["mean"] - scores["y"]).std(), rel=0.2)
    assert set(metrics) == {"test/rmse", "test/log_likelihood", "test/coverage"}
    assert set(tags) == {"gp/calibration", "gp/posterior"}


@pytest.mark.parametrize("target", ["NO", "a: b"])
def test_a_targets_name_is_never_read_as_yaml(cli_error, tmp_path, target):
    assert f"no column {target!r}" in cli_error(*fit_arguments(tmp_path, "regression", target))


def test_text_labels_from_the_command_line(cli, tmp_path):
    cli(*fit_arguments(tmp_path, "classification", "side"), "--model.steps", 10)
    metrics, scores, tags = outputs(cli, tmp_path)
    assert list(scores) == ["y", "side", "label", "p_$west$", "p_east", "p_north"]
    assert (scores["label"] == scores["side"]).mean() > 0.93
    assert metrics["test/accuracy"] > 0.85
    assert tags == ["gp/relevance", "gp/calibration"]


def test_a_composite_kernel_from_yaml_is_rebuilt_by_its_checkpoint(cli, tmp_path):
    (tmp_path / "kernel.yaml").write_text("""
    model:
      init_args:
        kernel:
          class_path: lit_pso.gp.SumKernel
          init_args:
            parts:
              - {class_path: gpytorch.kernels.PeriodicKernel, init_args: {active_dims: [0]}}
              - {class_path: gpytorch.kernels.MaternKernel, init_args: {nu: 1.5}}
              - class_path: lit_pso.gp.ProductKernel
                init_args: {parts: [gpytorch.kernels.RBFKernel, gpytorch.kernels.LinearKernel]}
    """)
    cli(*fit_arguments(tmp_path, "regression", "y"), "--config", tmp_path / "kernel.yaml")
    assert outputs(cli, tmp_path)[0]["test/rmse"] < 0.25
    model = lit_pso.load(next(tmp_path.rglob("best.ckpt")))
    periodic, matern, _ = (part.base_kernel for part in model.gp.covar_module.base_kernel.parts)
    assert (periodic.lengthscale.numel(), matern.lengthscale.numel(), matern.nu) == (1, 5, 1.5)


def test_a_prior_on_a_hyperparameter_counts(cli, tmp_path):
    prior = {"class_path": "gpytorch.priors.NormalPrior", "init_args": {"loc": 5, "scale": 0.01}}
    settings = {"lengthscale_prior": prior, "ard_num_dims": 1}
    kernel = json.dumps({"class_path": "gpytorch.kernels.RBFKernel", "init_args": settings})
    cli(*fit_arguments(tmp_path, "regression", "y"), "--model.kernel", kernel)
    kernel = lit_pso.load(next(tmp_path.rglob("best.ckpt"))).gp.covar_module.base_kernel
    assert kernel.lengthscale.item() == pytest.approx(5, abs=0.4)


def test_two_devices_sum_their_shares_of_the_closed_form(tmp_path):
    # 481 training rows in batches of 2 x 120 leave the second device nothing in the last step.
    args = *fit_arguments(tmp_path, "regression", "y"), *TWO_DEVICES, "--data.batch_size", 120
    for rank in start_pair(tmp_path, command, *args):
        rank.finish()
    path = next(tmp_path.rglob("best.ckpt"))
    model = lit_pso.load(path)
    train = lit_pso.core.spec.build(torch.load(path)["lit_pso"]["data"]).split("train")
    assert len(train) == 481
    assert_is_the_closed_form(model, train)
