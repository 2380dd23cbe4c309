import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from lit_pso import pso
from lit_pso.nets.layers import with_outputs


class TwoExperts(nn.Module):
    """Unit Gaussians either side of zero, whose product is the standard one."""

    features = 2
    laws = Normal(torch.tensor([[-1.5, 0.0], [1.5, 0.0]]), 1.0)

    def with_experts(self, x):
        experts = self.laws.log_prob(x[:, None]).sum(2)
        return experts.logsumexp(1) - math.log(2), experts

    def log_prob(self, x):
        return self.with_experts(x)[0]

    def sample(self, count):
        return self.laws.sample((count // 2,)).flatten(0, 1)


def pooled(train, val):
    density = pso.TiltedDensity(
        TwoExperts(), with_outputs(nn.Linear(2, 1), 1, zero=True)
    ).requires_grad_(False)
    density.pool(train, val, density.down.sample(10_000))
    return density


def test_it_finds_the_product_of_experts_and_keeps_no_rows_for_that():
    density, x = pooled(torch.randn(200, 2), torch.randn(1000, 2)), torch.randn(2000, 2)
    assert (density.log_prob(x) - Normal(0, 1).log_prob(x).sum(1)).square().mean() < 0.02
    assert density.sample(2000).std(0).tolist() == pytest.approx([1, 1], abs=0.07)
    assert not len(density.pooled.neighbours.points)


def test_a_down_density_that_is_right_is_left_alone():
    assert not pooled(TwoExperts().sample(200), TwoExperts().sample(500)).is_pooled


def test_near_repeats_gain_and_the_density_stays_whole():
    train = TwoExperts().sample(64)
    val, test = (
        torch.cat([train.repeat(4, 1) + 0.05 * torch.randn(256, 2), TwoExperts().sample(256)])
        for _ in range(2)
    )
    density, axis = pooled(train, val), torch.linspace(-6, 6, 400)
    assert (density.log_prob(test) - density.down.log_prob(test)).mean() > 0.3
    mass = density.log_prob(torch.cartesian_prod(axis, axis)).exp().sum() * axis.diff()[0] ** 2
    assert float(mass) == pytest.approx(1, abs=0.05)

    loaded = pso.TiltedDensity(TwoExperts(), with_outputs(nn.Linear(2, 1), 1, zero=True))
    loaded.load_state_dict(density.state_dict())
    assert torch.equal(loaded.log_prob(test), density.log_prob(test))
    x = test[-4:].double().requires_grad_()
    torch.testing.assert_close(loaded.double().log_prob(x), loaded.log_prob(x.detach()))
    assert torch.autograd.gradcheck(loaded.log_prob, x)
