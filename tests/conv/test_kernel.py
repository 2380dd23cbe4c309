import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from torch.autograd import gradcheck
from torch.distributions import MultivariateNormal, kl_divergence

from lit_pso.gp import BlockVariationalDistribution, fit_closed_form
from lit_pso.gp.conv import (
    ConvolutionalGP,
    ConvolutionalKernel,
    HiddenLayer,
    Patches,
    PatchVariationalStrategy,
    chunks,
    fused,
)
from lit_pso.gp.conv.model import GridGP
from lit_pso.gp.conv.normal_equations import NormalEquations
from lit_pso.gp.conv.strategy import grid_points

SHAPE = (2, 7, 6)


@pytest.fixture(params=[2**20, 40], ids=["one chunk", "many chunks"])
def _chunks(request, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_size", lambda like: request.param)


def images(count):
    return torch.rand(count, 2 * 7 * 6, dtype=torch.float64)


def make_kernel(stride=1, tuned=False, positions=True):
    cut = Patches(SHAPE, 3, stride, normalise=tuned, whiten=tuned)
    kernel = ConvolutionalKernel(cut, MaternKernel(1.5) if positions else None, tuned).double()
    cut.fit(images(20))
    kernel.lengthscale, kernel.outputscale = 1.3, 2.0
    kernel.weights.data.normal_(1, 0.5)
    return kernel


def plain_covariance(kernel, first, second):
    """g's kernel from GPyTorch's RBF, between two sets of (patches, positions)."""
    rbf = RBFKernel().double().initialize(lengthscale=1.0)
    scaled = (patches / kernel.lengthscale for patches, _ in (first, second))
    covariance = kernel.outputscale * rbf(*scaled).to_dense()
    if kernel.position_kernel is None:
        return covariance
    return covariance * kernel.position_kernel(first[1], second[1]).to_dense()


def plain_terms(kernel, points, x):
    """Kzx and Kxx, by forming the covariance of every patch with every other."""
    patches, log_amplitudes = kernel.embed(x)
    everywhere = patches.flatten(0, 1), kernel.patches.positions.repeat(len(x), 1)
    weights = kernel.weights * log_amplitudes[..., 0].exp() / len(kernel.weights)
    averaging = torch.block_diag(*weights[:, None]).T
    cross = plain_covariance(kernel, (points[:, :-2], points[:, -2:]), everywhere) @ averaging
    return cross, averaging.T @ plain_covariance(kernel, everywhere, everywhere) @ averaging


def test_patches_are_the_images_windows():
    x, cut = images(2), Patches(SHAPE, 3, stride=2)
    assert cut.grid == (3, 2)
    assert torch.equal(cut(x)[1, 3], x[1].view(SHAPE)[:, 2:5, 2:5].flatten())
    assert cut.positions[3].tolist() == [0.5, 1.0]


def test_whitened_patches_have_unit_mean_square_and_ignore_brightness():
    x, cut = images(50).cumsum(1) / 20, Patches(SHAPE, 3, normalise=True, whiten=True).double()
    cut.fit(x)
    assert float(cut(x).square().sum(-1).mean()) == pytest.approx(1)
    torch.testing.assert_close(cut(x + 0.3), cut(x))


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize(
    "options", [{}, {"stride": 2, "positions": False}, {"tuned": True}], ids=str
)
def test_the_fused_path_equals_the_plain_one_in_value_and_gradients(options):
    kernel, x = make_kernel(**options), images(3).requires_grad_()
    points = (kernel.draw_points(images(4), 5) + 0.01).requires_grad_()
    cross, full = plain_terms(kernel, points, x)
    expected = cross, full.diagonal(), full
    actual = kernel.cross_covariance(points, x), kernel(x, diag=True), kernel(x).to_dense()
    for ours, plain in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, plain)
        probe, leaves = torch.randn_like(plain), [x, points, *kernel.parameters()]
        gradients = (
            torch.autograd.grad(term, leaves, probe, retain_graph=True, materialize_grads=True)
            for term in (ours, plain)
        )
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(kernel(x, x.flip(0), diag=True), full.flip(1).diagonal())


@pytest.mark.usefixtures("_chunks")
def test_gradcheck():
    def leaf(*shape):
        return (0.5 * torch.randn(shape, dtype=torch.float64)).requires_grad_()

    def symmetric(patches, scale, weights):
        return fused.self_sums(patches, scale, weights + weights.T)

    assert gradcheck(fused.CrossSums.apply, (leaf(2, 5, 3), leaf(11, 3), leaf(5, 11)))
    assert gradcheck(symmetric, (leaf(2, 10, 3), leaf(), leaf(10, 10)))


def test_float32_agrees_and_stays_on_its_device():
    kernel, x = make_kernel(tuned=True), images(3)
    points, results = kernel.draw_points(x, 5), []
    for dtype in (torch.float64, torch.float32):
        leaves = [x.to(dtype).requires_grad_(), points.to(dtype).requires_grad_()]
        kernel.to(dtype)
        with torch.device("meta"):
            total = (
                kernel.cross_covariance(*leaves[::-1]).sum() + kernel(leaves[0], diag=True).sum()
            )
            results.append([total, *torch.autograd.grad(total, leaves)])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


def test_it_trains_in_a_plain_gpytorch_script():
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self, kernel, points):
            q = BlockVariationalDistribution([6, 6])
            super().__init__(PatchVariationalStrategy(self, points, q))
            self.covar_module = kernel

        def forward(self, x):
            zeros = x.new_zeros(len(x))
            return gpytorch.distributions.MultivariateNormal(zeros, self.covar_module(x))

    y = torch.arange(60) % 2
    x = images(60).float() * 0.3 + 0.7 * y[:, None] * (torch.arange(84) % 2)
    kernel = ConvolutionalKernel(Patches(SHAPE, 3))
    model = Model(kernel, kernel.draw_points(x, 12))
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, 60)
    optimizer = torch.optim.Adam(elbo.parameters(), 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (-elbo(model(x), 2.0 * y - 1)).backward()
        optimizer.step()
    assert torch.equal((model.eval()(x).mean > 0).long(), y)


def test_points_on_every_patch_give_the_exact_gp():
    kernel, x, y = make_kernel(stride=2), images(4), torch.randn(4, dtype=torch.float64)
    places = kernel.patches.positions.repeat(4, 1)
    points = torch.cat([kernel.embed(x)[0].flatten(0, 1), places], 1)
    model, new = ConvolutionalGP(kernel, [points], jitter=1e-10).eval(), images(2)
    fit_closed_form(model, x, y, noise=0.01)
    prior = plain_terms(kernel, points, torch.cat([x, new]))[1]
    gain = torch.linalg.solve(prior[:4, :4] + 0.01 * torch.eye(4), prior[:4, 4:]).T
    torch.testing.assert_close(model(new).mean, gain @ y)
    torch.testing.assert_close(model(new).variance, (prior[4:, 4:] - gain @ prior[:4, 4:]).diag())


def test_the_grids_closed_form_is_that_of_solve_gp_on_the_same_points():
    kernel, x, y = make_kernel(tuned=True), images(40), torch.randn(40, 3, dtype=torch.float64)
    points = grid_points(kernel.draw_points(x, 5)[:, :-2], side=2)
    plain, grid = (kind(kernel, points, 3, "shared", 1e-8) for kind in (ConvolutionalGP, GridGP))
    fit_closed_form(plain, x, y, noise=0.01)
    strategy = grid.variational_strategy
    with torch.no_grad():
        sums = NormalEquations.zeros(strategy.q)
        for rows, targets in zip(x.split(15), y.split(15), strict=True):
            sums.add(strategy.features(rows), targets)
        means = sums.mean(0.01, torch.zeros_like(sums.correlation), tolerance=1e-8)
        for block, mean, root in zip(strategy.q.blocks, means, sums.roots(0.01), strict=True):
            block.mean.copy_(mean)
            block.root.copy_(root)
    ours, theirs = (model.eval()(x[:7] / 2) for model in (grid, plain))
    torch.testing.assert_close(ours.mean, theirs.mean, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.variance, theirs.variance, atol=1e-5, rtol=1e-4)


def test_a_hidden_layer_has_the_moments_and_the_kl_of_its_kronecker_gaussian():
    layer, x = HiddenLayer(Patches((2, 3, 3), 3), channels=3, inducing=[4, 2]).double(), images(1)
    strategy, x = layer.gp.variational_strategy, x[:, :18]
    layer.gp.covar_module.base_kernel.lengthscale = 4.0
    for parameter in (*strategy.q.parameters(), layer.channel_roots):
        parameter.data += 0.4 * torch.randn_like(parameter)
    projection, kl = strategy.project(x), 0
    mean = torch.tensor([x[0, 4], x[0, 13], 0])
    covariance = projection.residual * torch.eye(3)
    for block, mixing, a in zip(
        strategy.q.blocks, layer.channel_roots, projection.features, strict=True
    ):
        root = torch.kron(mixing.tril(), block.root.tril())
        q = MultivariateNormal(block.mean.flatten(), root @ root.T)
        kl += kl_divergence(q, MultivariateNormal(0 * q.mean, torch.eye(len(root)).double()))
        reading = torch.kron(torch.eye(3).double(), a.T.contiguous())
        mean, covariance = mean + reading @ q.mean, covariance + reading @ root @ root.T @ reading.T
    torch.testing.assert_close(layer.kl_divergence(), kl)
    draws = layer(x.expand(50_000, -1))
    torch.testing.assert_close(draws.mean(0), mean, atol=0.02, rtol=0)
    torch.testing.assert_close(draws.T.cov(), covariance, atol=0.02, rtol=0.02)


def test_the_kernel_broadcasts_over_batches():
    kernel, first, second = make_kernel(), images(6).unflatten(0, (2, 3)), images(4)
    each = torch.stack([kernel(batch, second).to_dense() for batch in first])
    torch.testing.assert_close(kernel(first, second).to_dense(), each)
