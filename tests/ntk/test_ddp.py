"""Run as a script, this fits twice on two ranks: without the callback, then with it."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_pso.callbacks import KernelAlignment


class Stranger(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.layers(x).tanh())

    def training_step(self, batch):
        return (self(batch + self.global_rank) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_on_two_ranks():
    x = torch.linspace(-1, 1, 32).reshape(16, 2)
    for name, callbacks in {"off": [], "on": [KernelAlignment(x, None, 2, k=2, save=True)]}.items():
        torch.manual_seed(0)
        module = Stranger()
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        trainer = Trainer(max_steps=3, callbacks=callbacks, enable_checkpointing=False, **options)
        trainer.fit(module, iter([x] * 3))
        torch.save(module.state_dict(), f"{name}{trainer.global_rank}.pt")


def test_two_ranks_train_as_they_would_without_it_and_one_warns(tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([sys.executable, __file__], check=False, **options)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("No logger takes figures") == 1
    for rank in (0, 1):
        off, on = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("off", "on"))
        torch.testing.assert_close(on, off, atol=0, rtol=0)
    saved = sorted(path.name for path in (tmp_path / "kernel").iterdir())
    assert saved == [f"step_000000{step}.npz" for step in (0, 2, 3)]


if __name__ == "__main__":
    fit_on_two_ranks()
