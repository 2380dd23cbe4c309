"""Two simulators with box priors, their true posteriors, and a classifier test between samples.

The problems are as in Lueckmann et al. (2021), Benchmarking simulation-based inference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lit_pso.nets import BlockLinear


@dataclass(frozen=True)
class Problem:
    """A prior that is uniform within +-`reach`, a simulator, and draws given one observation."""

    parameters: int
    reach: float
    simulate: Callable[[Tensor], Tensor]
    posterior: Callable[[Tensor, int], Tensor]

    def pairs(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Parameters from the prior, and a simulation of each."""
        torch.manual_seed(seed)
        theta = self.reach * (2 * torch.rand(count, self.parameters) - 1)
        return theta, self.simulate(theta)


def _crescent(count: int) -> Tensor:
    angle, radius = math.pi * (torch.rand(count) - 0.5), 0.1 + 0.01 * torch.randn(count)
    return torch.stack([radius * angle.cos() + 0.25, radius * angle.sin()], 1)


def moons(theta: Tensor) -> Tensor:
    """A crescent, shifted by the parameters after a turn and a fold."""
    a, b = theta.T
    return _crescent(len(theta)) + torch.stack([-(a + b).abs(), b - a], 1) / math.sqrt(2)


def moons_posterior(x: Tensor, count: int) -> Tensor:
    """Exact draws: take a crescent's point away, and undo the fold to either side."""
    folded, across = (x - _crescent(200 * count)).T
    along = folded * torch.randn_like(folded).sign()
    theta = torch.stack([along - across, along + across], 1) / math.sqrt(2)
    return theta[(folded < 0) & (theta.abs() < 1).all(1)][:count]


def slcp(theta: Tensor) -> Tensor:
    """Four points of a 2-D Gaussian, whose mean, spreads and correlation the parameters set."""
    first, second = torch.randn(2, len(theta), 4)
    rho = theta[:, 4:].tanh()
    noise = torch.stack([first, rho * first + (1 - rho**2).sqrt() * second], 2)
    return (theta[:, None, :2] + theta[:, None, 2:4] ** 2 * noise).flatten(1)


def _slcp_log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
    spread, rho = theta[:, 2:4] ** 2, theta[:, 4].tanh()
    u, v = ((x.view(4, 2, 1) - theta[:, :2].T) / spread.T).unbind(1)
    squares = (u**2 + v**2 - 2 * rho * u * v).sum(0) / (1 - rho**2)
    value = -squares / 2 - 4 * spread.log().sum(1) - 2 * (1 - rho**2).log()
    return value.where((theta.abs() < 3).all(1), -math.inf)


def slcp_posterior(x: Tensor, count: int) -> Tensor:
    """Sequential Monte Carlo in one of the four mirrored modes, and then random signs."""
    theta = 6 * torch.rand(count, 5, dtype=torch.float64) - 3
    powers = torch.cat([torch.zeros(1), torch.logspace(-4, 0, 24)])
    for gain, power in zip(powers.diff(), powers[1:], strict=True):
        theta[:, 2:4].abs_()
        theta = theta[(gain * _slcp_log_likelihood(theta, x)).softmax(0).multinomial(count, True)]
        current = _slcp_log_likelihood(theta, x)
        for _ in range(100 if power == 1 else 6):  # Metropolis, by differences of other particles.
            step = (theta - theta.roll(1, 0))[torch.randperm(count)]
            proposal = theta + torch.rand(count, 1) * step
            new = _slcp_log_likelihood(proposal, x).where((proposal[:, 2:4] > 0).all(1), -math.inf)
            accept = torch.rand(count).log() < power * (new - current)
            theta, current = proposal.where(accept[:, None], theta), new.where(accept, current)
    theta[:, 2:4] *= torch.randn(count, 2).sign()
    return theta.float()


PROBLEMS = {
    "moons": Problem(2, 1.0, moons, moons_posterior),
    "slcp": Problem(5, 3.0, slcp, slcp_posterior),
}


def classifier_accuracy(reference: Tensor, draws: Tensor, steps: int = 1500) -> Tensor:
    """For each of (observations, N, d) samples, how well a network tells them apart; 0.5 is best.

    Each observation has its own network, with two hidden layers, and a third of the rows test it.
    """
    torch.manual_seed(0)
    count, rows, d = reference.shape
    std, mean = torch.std_mean(reference, 1, keepdim=True)
    x = ((torch.cat([reference, draws], 1) - mean) / std).transpose(0, 1).flatten(1)
    y = (torch.arange(2 * rows) < rows).float()[:, None].expand(-1, count)
    test, train = torch.randperm(2 * rows).tensor_split([2 * rows // 3])
    first, second, last = (BlockLinear(count, *pair) for pair in ((d, 50), (50, 50), (50, 1)))
    net = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), last)
    optimizer = torch.optim.Adam(net.parameters(), 0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in train[torch.randint(len(train), (steps, 256))]:
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(net(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    return ((net(x[test]) > 0) == y[test]).float().mean(0)
