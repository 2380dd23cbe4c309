"""Does the model kernel align with the target, and does depth help? The talk's experiment, smaller.

    python -m benchmarks.ntk_alignment [--folder runs/ntk_alignment] [--figures docs/images]

Each run is kept in the folder, so an interrupted experiment goes on where it stopped.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from benchmarks.ntk_alignment_report import BANDS, PIXELS, TOP, Run, report
from datamodules.image import ImageFunction
from lit_pso import ntk
from lit_pso.io.files import replacing
from lit_pso.nets import DenseSurface
from lit_pso.pso import LDE, force_loss

WIDTH, STEPS, BATCH = 64, 10_000, 256
MEASURED = (0, 10, 30, 100, 300, 1000, 2000, 3000, 5000, 7000, 9000, STEPS)


class Loss(Protocol):
    """A way to learn a function of the pixels x."""

    x: Tensor
    target: Tensor
    descent_rate: float

    def force(self, heights: Tensor) -> Tensor:
        """Return the exact net force at every pixel."""

    def on_batch(self, net: nn.Module) -> Tensor:
        """Return the loss on a random batch."""


class LeastSquares:
    """Regress the standardised brightness."""

    descent_rate = 0.1

    def __init__(self, x: Tensor, brightness: Tensor) -> None:
        self.x, self.target = x, (brightness - brightness.mean()) / brightness.std()

    def force(self, heights: Tensor) -> Tensor:
        return self.target - heights

    def on_batch(self, net: nn.Module) -> Tensor:
        rows = torch.randint(len(self.x), (BATCH,))
        return (self.target[rows] - net(self.x[rows])).square().mean() / 2


class Pso:
    """Learn log P^U / P^D by PSO-LDE, with P^U in proportion to brightness and P^D uniform."""

    descent_rate = 0.2  # Near balance its force has half the slope of least squares'.

    def __init__(self, x: Tensor, brightness: Tensor) -> None:
        self.x, self.ratio = x, (brightness + 5) / (brightness + 5).mean()
        self.target, self.instance = self.ratio.log(), LDE()

    def force(self, heights: Tensor) -> Tensor:
        up, down = self.instance.magnitudes(heights)
        return self.ratio * up - down

    def on_batch(self, net: nn.Module) -> Tensor:
        up = self.ratio.multinomial(BATCH, replacement=True)
        heights = net(self.x[torch.cat([up, torch.randint(len(self.x), (BATCH,))])])
        return force_loss(self.instance, *heights.chunk(2))


LOSSES: dict[str, Callable[[Tensor, Tensor], Loss]] = {"least squares": LeastSquares, "PSO": Pso}


def measure(net: nn.Module, loss: Loss) -> dict[str, Tensor]:
    """Return the measures of one moment."""
    pairs = ntk.eigenpairs(net, loss.x, k=BANDS[-1])
    heights, target = net(loss.x).detach(), loss.target - loss.target.mean()
    force = loss.force(heights)
    shares = ntk.relative_energy(pairs.vectors, force)[[last - 1 for last in BANDS]]
    return {
        "energy": ntk.relative_energy(pairs.vectors, target)[TOP - 1],
        "alignment": ntk.alignment(ntk.gram(net, loss.x), target),
        "error": (loss.target - heights).square().mean() / target.square().mean(),
        "force": shares.diff(prepend=torch.zeros(1), append=torch.ones(1)) * force.square().mean(),
    }


def pictures(net: nn.Module, loss: Loss) -> Tensor:
    """Return the output and the top seven eigenfunctions on a grid over the image."""
    ticks = [torch.linspace(column.min(), column.max(), 96) for column in loss.x.T]
    grid = torch.stack(torch.meshgrid(*ticks, indexing="xy"), dim=-1).flatten(0, 1)
    functions = ntk.eigenfunctions(net, loss.x, ntk.eigenpairs(net, loss.x, k=7), grid)
    return torch.cat([net(grid).detach()[None], functions.T]).unflatten(1, (96, 96))


def train(run: Run) -> dict[str, Tensor]:
    """Train one network, and return its measures over time."""
    torch.manual_seed(run.seed)
    pixels = ImageFunction(rows=PIXELS, seed=run.seed).split("train")
    assert pixels.y is not None
    x = (pixels.x - pixels.x.mean(0)) / pixels.x.std(0)
    loss = LOSSES[run.loss](x.float(), pixels.y.flatten().float())
    net = DenseSurface(2, WIDTH, run.depth, "leaky_relu")
    descent = run.optimizer == "GD"
    kind, rate = (torch.optim.SGD, loss.descent_rate) if descent else (torch.optim.Adam, 0.003)
    optimizer = kind(net.parameters(), lr=rate)
    # A constant rate leaves the surface oscillating, so the last tenth brings it to rest.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, 10 * (1 - s / STEPS)))

    history, before = [measure(net, loss)], pictures(net, loss)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        if descent:
            heights = net(loss.x)
            heights.backward(-loss.force(heights.detach()) / PIXELS)
        else:
            loss.on_batch(net).backward()
        optimizer.step()
        schedule.step()
        if step in MEASURED:
            history.append(measure(net, loss))
    series = {name: torch.stack([moment[name] for moment in history]) for name in history[0]}
    after = pictures(net, loss)
    return series | {"step": torch.tensor(MEASURED), "pictures": torch.stack([before, after])}


def main() -> None:
    """Make the runs that the folder lacks, then print the tables and draw the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ntk_alignment"))
    parser.add_argument("--figures", type=Path, help="where to draw; by default, the folder")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # Deep networks' gradients would slow a CPU down.
    results = {}
    for run in itertools.starmap(
        Run, itertools.product(LOSSES, ("GD", "Adam"), (2, 4, 6), range(2))
    ):
        path = arguments.folder / "{} {} depth {} seed {}.pt".format(*run).replace(" ", "_")
        if not path.exists():
            print(f"Training {run}", flush=True)
            with replacing(path) as scratch:
                torch.save(train(run), scratch)
        results[run] = torch.load(path, weights_only=True)
    report(results, arguments.figures or arguments.folder)


if __name__ == "__main__":
    main()
