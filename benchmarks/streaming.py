"""The memory and error of a GP regression on a stream of generated rows, under a stock Trainer.

python -m benchmarks.streaming [--rows 50000000] [--inducing 64 64]
"""

import argparse
import resource
import time
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_pso.modules import GPRegression
from lit_pso.training import quiet_lightning

BATCH, COLUMNS, NOISE = 4000, 4, 0.3


def truth(x: Tensor) -> Tensor:
    """The function behind the targets."""
    return (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2] + x[:, 3] / 2


class Generated(IterableDataset):
    """So many batches, each made when it is asked for."""

    def __init__(self, batches: int) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(self.batches):
            x = 2 * torch.rand(BATCH, COLUMNS) - 1
            yield x, truth(x) + NOISE * torch.randn(BATCH)


def main() -> None:
    """Fit, and print the rows used, the time, the peak memory and the error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--inducing", type=int, nargs="+", default=[64, 64])
    args = parser.parse_args()
    torch.manual_seed(0)
    model, start = GPRegression(args.inducing), time.perf_counter()
    with quiet_lightning():
        trainer = Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            max_epochs=-1,
            devices=1,
        )
        trainer.fit(model, Generated(args.rows // BATCH), Generated(1))
    x = 2 * torch.rand(10_000, COLUMNS) - 1
    error = (model(x).mean[:, 0].cpu() - truth(x)).square().mean().sqrt()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{trainer.global_step * BATCH:,} rows in {time.perf_counter() - start:.0f} s and "
        f"{peak:.2f} GB; RMSE to the true function {error:.4f}"
    )


if __name__ == "__main__":
    main()
