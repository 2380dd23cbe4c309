"""What needs a process of its own: several devices, and signals."""

import json
import signal
import time

import pandas as pd
import pytest
import torch

import lit_pso

SPY = """
import torch
from lightning.pytorch import Callback

class Spy(Callback):
    def __init__(self, folder: str):
        self.folder = folder

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if module.phase.name == "surface" and module.progress.step == 15:
            seen = {"up": batch.x, "down": module._blocks["push"][1], "state": module.state_dict()}
            torch.save(seen, f"{self.folder}/rank{trainer.global_rank}.pt")
"""


def finish(process, status=0):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == status, output
    assert "Traceback" not in output
    assert "Warning" not in output
    return output


def test_two_ranks_draw_their_own_samples_and_share_weights(
    start_cli, fit_args, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spy.py").write_text(SPY)
    spy = json.dumps({"class_path": "spy.Spy", "init_args": {"folder": str(tmp_path)}})
    flags = ["--trainer.devices", 2, f"--trainer.callbacks+={spy}"]
    assert finish(start_cli(*fit_args("runs", *flags, figures=True))).count("Finished") == 1
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)
    assert first["state"]["density.tilt.surface.output.weight"].any()
    for samples in ("up", "down"):
        assert (first[samples][:32] != second[samples][:32]).all()
    assert [p.name for p in (tmp_path / "runs/density").iterdir()] == ["version_0"]


@pytest.mark.parametrize("command", ["test", "predict"])
def test_two_ranks_give_the_results_of_one(cli, start_cli, best, table, tmp_path, command):
    source = ["--input", table] if command == "predict" else ["--data.test_path", table]
    args = [command, "--ckpt_path", best, *source, "--data.eval_batch_size", 100]
    cli(*args, "--output", tmp_path / "one")
    two = ["--trainer.accelerator", "cpu", "--trainer.devices", 2]
    finish(start_cli(*args, *two, "--output", tmp_path / "two"))
    read = pd.read_csv if command == "predict" else lambda p: pd.read_json(p, typ="series")
    results = (torch.tensor(read(tmp_path / name).to_numpy()) for name in ("one", "two"))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_ctrl_c_leaves_a_usable_model(start_cli, fit_args, tmp_path):
    endless = ["--model.steps", 10**7, "--model.epochs", 10**7, "--trainer.max_time", "00:00:03:00"]
    process = start_cli(*fit_args(tmp_path, *endless))
    assert any("surface" in line for line in process.stdout)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert "fit --ckpt_path" in finish(process, status=130)
    model = lit_pso.load(tmp_path / "density/version_0/checkpoints/last.ckpt")
    assert (model.progress.phase, model.progress.finished) == (3, False)
    assert model.progress.step > 0
    assert model.log_prob(model.sample(5)).isfinite().all()
