"""A physics-informed network for Burgers' equation, for five minutes: `python -m examples.pinn`.

u_t + u u_x = 0.01 u_xx / pi, from u(x, 0) = -sin(pi x), with u = 0 at x = -1 and 1 (Raissi,
Perdikaris and Karniadakis, 2019).
"""

import math

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lit_pso.callbacks import KernelAlignment


def derivative(values: Tensor, by: Tensor) -> Tensor:
    """Of each point's value, by its own input."""
    return torch.autograd.grad(values.sum(), by, create_graph=True)[0]


class Model(LightningModule):
    """The solution u(x, t)."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.net(torch.stack([x, t], 1))[:, 0]

    def training_step(self, batch: Tensor) -> Tensor:
        x, t = (2 * batch[:, 0] - 1).requires_grad_(), batch[:, 1].clone().requires_grad_()
        u = self(x, t)
        slope = derivative(u, x)
        residual = derivative(u, t) + u * slope - 0.01 / math.pi * derivative(slope, x)
        x, t = x.detach()[:128], t.detach()[:128]
        terms = {
            "interior": residual.square().mean(),
            "start": (self(x, 0 * t) + (math.pi * x).sin()).square().mean(),
            "boundary": self(x.sign(), t).square().mean(),
        }
        self.log_dict(terms)
        return terms["interior"] + 10 * (terms["start"] + terms["boundary"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.rand(200, 1024, 2), batch_size=None)  # type: ignore[arg-type]


if __name__ == "__main__":
    Trainer(max_time="00:00:05:00", callbacks=[KernelAlignment()]).fit(Model())
