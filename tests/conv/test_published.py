"""The published configs sum over patches in float32, and get the ELBO and gradient of float64."""

import pytest
import torch
from torch.nn.functional import interpolate

from lit_pso.gp.conv import fused
from tests.conv.configs import built
from tests.shipped import ROOT


def inputs_of_last_layer(model, x):
    noise = torch.Generator().manual_seed(0)
    for layer in model.hidden:
        x = layer(x, noise)
    return x


@torch.no_grad()
def start(model, x):
    """Put the inducing points on patches of the images, and q well away from the prior."""
    for layer in model.hidden:
        points = layer.gp.variational_strategy.inducing_points
        patches = layer.patches(x).flatten(0, 1)
        points.copy_(patches[torch.randperm(len(patches))[: len(points)]])
        for block in layer.gp.variational_strategy.q.blocks:
            block.mean.normal_(std=0.1)
        x = layer(x)
    strategy = model.gp.variational_strategy
    points = strategy.inducing_points
    # As after k-means, no two points are equal.
    distinct = model.gp.covar_module.draw_points(x, 2 * len(points)).unique(dim=0)
    points.copy_(distinct[torch.randperm(len(distinct))[: len(points)]])
    for block in strategy.q.blocks:
        block.mean.normal_()
        block.root.mul_(0.3)


def elbo_and_gradients(model, x):
    latent = model.gp(inputs_of_last_layer(model, x))
    y = latent.mean.topk(2).indices[:, 1]  # For a hopeless class, RobustMax has no gradient.
    kl = sum(part.kl_divergence() for part in (model.gp.variational_strategy, *model.hidden))
    elbo = model.likelihood.expected(y, latent.mean, latent.variance).mean() - kl / 45_000
    learnt = {name: value for name, value in model.named_parameters() if value.requires_grad}
    # RobustMax does not depend on the functions' scale, so this gradient is rounding alone.
    del learnt["gp.covar_module.raw_outputscale"], learnt["no_loss.weight"]
    gradients = torch.autograd.grad(elbo, list(learnt.values()))
    return elbo.item(), dict(zip(learnt, gradients, strict=True))


@pytest.mark.parametrize("name", ["1layer_solve", "3layer_solve"])
def test_float32_sums_keep_the_elbo_and_its_gradient(name, monkeypatch):
    model = built(ROOT / f"configs/cifar10/published_{name}.yaml", shrink=4).double()
    # Smooth images have patches that are nearly alike, and so a Kzz that magnifies errors.
    smooth = interpolate(torch.rand(18, 3, 4, 4).double() - 0.5, 32, mode="bicubic")
    x = (smooth + 0.02 * torch.randn_like(smooth)).flatten(1)
    start(model, x[2:])
    dtypes, backend = [], fused.backend
    monkeypatch.setattr(fused, "backend", lambda left: dtypes.append(left.dtype) or backend(left))

    elbo, gradients = elbo_and_gradients(model, x[:2])
    assert set(dtypes) == {torch.float32}
    dtypes.clear()
    model.gp.covar_module.float32_sums = False
    exact_elbo, exact_gradients = elbo_and_gradients(model, x[:2])
    assert set(dtypes) == {torch.float64}

    assert elbo == pytest.approx(exact_elbo, rel=1e-4)
    for key, exact in exact_gradients.items():
        assert (gradients[key] - exact).norm() < 2e-3 * exact.norm(), key
