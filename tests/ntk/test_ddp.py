import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_pso.callbacks import KernelAlignment
from tests.processes import PAIR_ACCELERATOR, start_pair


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


def fit_without_and_with_the_callback():
    warnings.showwarning = lambda message, *_: print(message)
    x = torch.linspace(-1, 1, 32).reshape(16, 2)
    for name, callbacks in {"off": [], "on": [KernelAlignment(x, None, 2, k=2, save=True)]}.items():
        torch.manual_seed(0)
        module = Stranger()
        options = {"accelerator": PAIR_ACCELERATOR, "devices": 2, "logger": False}
        trainer = Trainer(max_steps=3, callbacks=callbacks, enable_checkpointing=False, **options)
        trainer.fit(module, iter([x] * 3))
        torch.save(module.state_dict(), f"{name}{trainer.global_rank}.pt")


def test_two_ranks_train_as_they_would_without_it_and_one_warns(tmp_path, monkeypatch, exactly):
    monkeypatch.chdir(tmp_path)
    outputs = [rank.finish() for rank in start_pair(tmp_path, fit_without_and_with_the_callback)]
    assert [output.count("No logger takes figures") for output in outputs] == [1, 0]
    for rank in (0, 1):
        off, on = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("off", "on"))
        torch.testing.assert_close(on, off, **exactly)
    saved = sorted(path.name for path in (tmp_path / "kernel").iterdir())
    assert saved == [f"step_000000{step}.npz" for step in (0, 2, 3)]
