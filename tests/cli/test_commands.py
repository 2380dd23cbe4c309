import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_pso
from lit_pso.data import encoding
from lit_pso.io.tables import reading
from lit_pso.modules import Density


def weights(path):
    return lit_pso.load(path).state_dict()


def test_a_run_has_its_files_and_its_dashboard(run):
    assert {p.name for p in (run / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    tags = EventAccumulator(str(run)).Reload().Tags()
    assert {"val/log_likelihood", "val/log_z", "val/ess", "train/force_up"} <= set(tags["scalars"])
    figures = {"density/surface", "density/marginals", "density/forces", "kernel/eigenfunctions"}
    assert figures <= set(tags["images"])
    assert "custom_scalars__config__" in tags["tensors"]


def test_the_saved_config_repeats_the_run(cli, run, best, tmp_path, capsys, exactly):
    quicker = ["--trainer.default_root_dir", tmp_path, "--trainer.callbacks", "[]"]
    cli("fit", "--config", run / "config.yaml", *quicker)
    again = tmp_path / "density/version_0/checkpoints/best.ckpt"
    torch.testing.assert_close(weights(again), weights(best), **exactly)
    said = capsys.readouterr()
    assert f"predict --ckpt_path {again} --input new.csv" in said.out
    assert "'y' by 0.01" in said.err


def test_validate_and_test_score_the_stored_splits(cli, best, tmp_path):
    scores = {}
    for command in ("validate", "test"):
        cli(command, "--ckpt_path", best, "--output", tmp_path / "metrics.json")
        scores |= json.loads((tmp_path / "metrics.json").read_text())
    at_fit = lit_pso.load(best).progress.metrics["val/log_likelihood"]
    assert scores["val/log_likelihood"] == pytest.approx(at_fit, abs=1e-5)
    assert scores["test/log_likelihood"] != scores["val/log_likelihood"]


def test_a_checkpoint_alone_is_enough(cli, cli_error, fit_args, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(table, "mine.csv")
    cli(*fit_args("runs", "--data.path", "mine.csv", "--trainer.max_steps", 7))
    shutil.move("runs/density/version_0/checkpoints/best.ckpt", "model.ckpt")
    frame = pd.read_csv(table, dtype={"id": str})
    frame[:500].to_csv("mine.csv", index=False)
    assert "has changed since the fit" in cli_error("test", "--ckpt_path", "model.ckpt")
    shutil.move("mine.csv", "other.csv")
    assert "has changed" in cli_error(
        "test", "--ckpt_path", "model.ckpt", "--data.path", "other.csv"
    )

    frame.iloc[:, ::-1].assign(extra="x").to_csv("new.csv", index=False, sep=";", decimal=",")
    files = ["--input", "new.csv", "--output", "scores.csv", "--keep", "[id]"]
    cli("predict", "--ckpt_path", "model.ckpt", *files)
    scores = pd.read_csv("scores.csv", dtype={"id": str})
    expected = lit_pso.load("model.ckpt").log_prob(frame.iloc[:, 1:].to_numpy()).detach()
    assert list(scores.columns) == ["id", "log_density"]
    assert scores["id"].equals(frame["id"])
    np.testing.assert_allclose(scores["log_density"], expected, atol=1e-5)

    cli("sample", "--ckpt_path", "model.ckpt", "--count", 77, "--output", "draws.csv")
    draws = pd.read_csv("draws.csv")
    assert (list(draws.columns), len(draws)) == (["$x_$", "y"], 77)

    cli("test", "--ckpt_path", "model.ckpt", "--data.test_path", "new.csv", "--output", "m.json")
    measured = json.loads((tmp_path / "m.json").read_text())["test/log_likelihood"]
    assert measured == pytest.approx(float(expected.mean()), abs=0.01)
    assert {p.name for p in (tmp_path / "runs/density").iterdir()} == {"version_0"}


def test_dropped_rows_get_empty_predictions_in_their_place(cli, best, tmp_path):
    (tmp_path / "new.csv").write_text("$x_$,y\n1,0\n0.5,\n0,1\n")
    files = ["--input", tmp_path / "new.csv", "--output", tmp_path / "out.csv"]
    cli("predict", "--ckpt_path", best, *files, "--data.missing", "drop")
    assert pd.read_csv(tmp_path / "out.csv")["log_density"].isna().tolist() == [False, True, False]
    (tmp_path / "new.csv").write_text("$x_$,y\n1,NA\n")
    cli("predict", "--ckpt_path", best, *files, "--data.missing", "drop")
    assert pd.read_csv(tmp_path / "out.csv")["log_density"].isna().tolist() == [True]


def test_predict_writes_each_piece_before_it_reads_far_ahead(
    cli, best, table, tmp_path, monkeypatch
):
    args = "predict", "--ckpt_path", best, "--input", table, "--keep", "[id]", "--output"
    cli(*args, tmp_path / "whole.csv")
    written = []

    def watched(*args):
        for piece in reading.read_pieces(*args):
            written.append(sum(len(p.read_text().split()) for p in tmp_path.glob(".*.pieces.csv")))
            yield piece

    monkeypatch.setattr(reading, "PIECE_ROWS", 100)
    monkeypatch.setattr(encoding, "read_pieces", watched)
    cli(*args, tmp_path / "pieces.csv")
    assert written == [0, 0, *range(101, 1000, 100)]
    files = (
        pd.read_csv(tmp_path / name, dtype={"id": str}) for name in ("whole.csv", "pieces.csv")
    )
    pd.testing.assert_frame_equal(*files, atol=1e-4)


def test_a_resumed_run_keeps_a_limit_until_it_has_reached_it(
    cli, fit_args, tmp_path, monkeypatch, capsys
):
    last = tmp_path / "density/version_0/checkpoints/last.ckpt"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):  # noqa: PT012
        patch.setattr(Density, "on_train_batch_start", lambda *_: signal.raise_signal(2))
        cli(*fit_args(tmp_path, "--trainer.max_steps", 5, "--model.steps", 9))
    for ending in ("Finished after 5 steps", "Finished after 9 steps", "nothing to resume"):
        cli("fit", "--ckpt_path", last)
        assert ending in capsys.readouterr().out


def test_init_from_starts_a_new_run_from_the_weights(cli, best, table, tmp_path):
    (other := tmp_path / "other.csv").write_text("".join(table.read_text().splitlines(True)[:200]))
    tiny = "--trainer.max_steps", 1, "--model.optimizer.lr", 1e-12
    cli(
        "fit",
        "--init_from",
        best,
        "--data.path",
        other,
        "--trainer.default_root_dir",
        tmp_path,
        *tiny,
    )
    before, after = map(lit_pso.load, (best, tmp_path / "density/version_0/checkpoints/best.ckpt"))
    torch.testing.assert_close(list(after.scaling.buffers()), list(before.scaling.buffers()))
    trained = [[p for p in model.parameters() if p.requires_grad] for model in (after, before)]
    torch.testing.assert_close(*trained)
    assert after.data_spec["init_args"]["path"] == str(other)


def test_a_new_learning_rate_counts_on_resuming(cli, fit_args, tmp_path):
    last = tmp_path / "density/version_0/checkpoints/last.ckpt"
    cli(*fit_args(tmp_path, "--trainer.max_steps", 30))
    before = lit_pso.load(last).online.state_dict()
    cli("fit", "--ckpt_path", last, "--trainer.max_steps", 35, "--model.optimizer.lr", 1e-12)
    torch.testing.assert_close(lit_pso.load(last).online.state_dict(), before)


def test_max_time_cuts_the_down_density_short_and_leaves_a_model(cli, fit_args, tmp_path):
    endless = ["--model.down.network.steps", 10**7, "--model.down.network.epochs", 10**7]
    cli(*fit_args(tmp_path, *endless, "--trainer.max_time", "00:00:00:01"))
    model = lit_pso.load(tmp_path / "density/version_0/checkpoints/last.ckpt")
    assert not model.started  # So resuming fits it again.
    assert model.log_prob(model.sample(5)).isfinite().all()


def test_a_replaced_part_does_not_inherit_the_default_parts_settings(cli, fit_args, tmp_path):
    cli(*fit_args(tmp_path, "--model.optimizer", "SGD", "--trainer.max_steps", 1))
    model = lit_pso.load(tmp_path / "density/version_0/checkpoints/best.ckpt")
    assert model.arguments["optimizer"](model.parameters()).defaults["weight_decay"] == 0


def test_flags_win_wherever_they_stand_and_read_as_meant(cli, fit_args, tmp_path):
    command, *usual = fit_args(tmp_path, "--trainer.max_steps", 1, "--model.down.network", "null")
    cli(command, "--name", "mine", "--data.columns", "y", *usual)
    run = tmp_path / "mine/version_0"
    model = lit_pso.load(run / "checkpoints/best.ckpt")
    assert (model.schema.feature_names, len(model.density.down.parts)) == (["y"], 2)
    cli("test", "--config", run / "config.yaml", "--ckpt_path", run / "checkpoints/best.ckpt")


def test_mixed_precision_leaves_the_down_density_alone(best):
    down = lit_pso.load(best).density.down
    x = down.sample(100)
    with torch.autocast("cpu"):
        mixed = down.log_prob(x)
    assert torch.equal(mixed, down.log_prob(x))


def test_best_is_the_earlier_model_if_plain_pso_overfits(cli, tmp_path, capsys):
    np.save(path := tmp_path / "few.npy", np.random.default_rng(0).normal(size=(100, 8)))
    flags = "--model.steps", 200, "--model.lr", 0.02, "--trainer.callbacks", "[]"
    where = "--trainer.default_root_dir", tmp_path
    cli("fit", "--config", "configs/pso.yaml", "--data.path", path, *flags, *where)
    assert "The checkpoint is of this earlier model" in capsys.readouterr().out
    best, last = (lit_pso.load(next(tmp_path.rglob(f"{name}.ckpt"))) for name in ("best", "last"))
    assert best.signed_monitor > last.signed_monitor + 0.1
