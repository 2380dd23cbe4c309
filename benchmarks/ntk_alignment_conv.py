"""The alignment study on convolutional networks: do the top eigenvectors turn towards the labels?

python -m benchmarks.ntk_alignment_conv
"""

import itertools

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from benchmarks.fitting import DATA
from benchmarks.ntk_alignment_report import TOP, spread
from datamodules import CIFAR10
from lit_pso import ntk
from lit_pso.data import Batch

WIDTH, STEPS, BATCH, PROBES, SEEDS = 32, 1200, 64, 300, 3
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.003),
}


def network(depth: int) -> nn.Module:
    """So many convolutions with batch norm, on an 8 x 8 grid, then a mean and a linear layer."""
    inner = [nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(depth - 1)]
    units = ([c, nn.BatchNorm2d(WIDTH), nn.ReLU()] for c in [nn.Conv2d(3, WIDTH, 4, 4), *inner])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)
    return nn.Sequential(*itertools.chain(*units, head))


def measure(net: nn.Module, probes: Batch) -> Tensor:
    """The labels' energy in the top eigenvectors, that of shuffled labels, and the accuracy."""
    assert probes.y is not None
    x, labels = probes.x / 64 - 2, one_hot(probes.y).float()
    torch.optim.swa_utils.update_bn([x], net)
    vectors = ntk.eigenpairs(net.eval(), x, k=TOP, output="trace").vectors
    targets = (y - y.mean(0) for y in (labels, labels[torch.randperm(len(x))]))
    energies = [ntk.relative_energy(vectors, y)[-1] for y in targets]
    return torch.stack([*energies, (net(x).argmax(1) == probes.y).float().mean()])


def run(data: CIFAR10, name: str, depth: int, seed: int) -> Tensor:
    """The measures on held-out images, before and after training."""
    torch.manual_seed(seed)
    net, train, probes = network(depth), data.split("train"), data.split("val")[seed * PROBES :]
    optimizer, before = OPTIMIZERS[name](net.parameters()), measure(net, probes[:PROBES])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    net.train()
    for rows in torch.randint(len(train), (STEPS, BATCH)):
        batch = train[rows]
        optimizer.zero_grad()
        cross_entropy(net(batch.x / 64 - 2), torch.as_tensor(batch.y)).backward()
        optimizer.step()
        schedule.step()
    return torch.stack([before, measure(net, probes[:PROBES])])


def main() -> None:
    """Print means and standard deviations over the seeds, as Markdown."""
    data = CIFAR10(DATA)
    print(f"By chance the top {TOP} of {PROBES} hold {TOP / PROBES:.3f}.")
    print("| Training | Depth | Energy, start | End | Shuffled labels, end | Accuracy |")
    for name, depth in itertools.product(OPTIMIZERS, (2, 4, 6)):
        runs = torch.stack([run(data, name, depth, seed) for seed in range(SEEDS)])
        cells = map(spread, [runs[:, 0, 0], *runs[:, 1].T])
        print("|", " | ".join([name, str(depth), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
