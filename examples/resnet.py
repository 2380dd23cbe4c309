"""ResNet-18 on CIFAR-10 for five minutes: `python -m examples.resnet`."""

import os
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from datamodules import CIFAR10
from lit_pso.callbacks import KernelAlignment


def unit(before: int, after: int, size: int, stride: int) -> nn.Module:
    """A convolution and its batch norm."""
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Block(nn.Module):
    """A residual block (He et al., 2016)."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first, self.second = unit(before, after, 3, stride), unit(after, after, 3, 1)
        self.shortcut = unit(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class Model(LightningModule):
    """ResNet-18 in its usual form for 32 x 32 images."""

    def __init__(self) -> None:
        super().__init__()
        widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
        self.stem, self.head = unit(3, 64, 3, 1), nn.Linear(512, 10)
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))

    def forward(self, images: Tensor) -> Tensor:
        x = (images / 64 - 2).movedim(1, 3).contiguous().movedim(3, 1)  # Channels last is faster.
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)

    def train_dataloader(self) -> DataLoader:
        rows = CIFAR10(Path(os.environ.get("LIT_PSO_DATA", "data"))).split("train")
        return DataLoader(TensorDataset(rows.x, torch.as_tensor(rows.y)), 64, shuffle=True)


if __name__ == "__main__":
    Trainer(max_time="00:00:05:00", callbacks=[KernelAlignment()]).fit(Model())
