import pytest
import torch
from gpytorch import kernels
from torch.testing import assert_close

from lit_pso.gp import GreedyVariancePlacement, KMeansPlacement, initialize_kernel, scaled_kernel

each_placement = pytest.mark.parametrize(
    "placement", [KMeansPlacement(), GreedyVariancePlacement(points_per_round=7)]
)


def unexplained(kernel, points, x):
    cross = kernel(points, x).to_dense()
    explained = (cross * torch.linalg.solve(kernel(points).to_dense(), cross)).sum(0)
    return kernel(x, diag=True) - explained


def test_greedy_rounds_pick_what_brute_force_picks(x):
    kernel = (kernels.LinearKernel() + kernels.MaternKernel()).double()
    points = GreedyVariancePlacement(points_per_round=4)(kernel, x, 10)
    assert_close(points[0], x[kernel(x, diag=True).argmax()])
    for count in range(1, 10):
        assert_close(points[count], x[unexplained(kernel, points[:count], x).argmax()])


@each_placement
def test_placed_points_follow_the_kernel_and_beat_random_rows(placement):
    x, kernel = torch.rand(300, 3).double(), kernels.MaternKernel(ard_num_dims=3).double()
    kernel.lengthscale = torch.tensor([0.1, 100.0, 100.0])
    placed = unexplained(kernel, placement(kernel, x, 20), x).mean()
    blind = placement(kernels.MaternKernel().double(), x, 20)
    assert placed < min(unexplained(kernel, other, x).mean() for other in (x[:20], blind))


@each_placement
def test_too_few_distinct_rows_are_all_used_and_repeated(placement, x):
    points = placement(kernels.RBFKernel().double(), x[:5].repeat(3, 1), 20)
    assert len(points) == 20
    assert torch.equal(points.unique(dim=0), x[:5].unique(dim=0))


@each_placement
def test_a_constant_input_stays_constant(placement, x):
    x[:, 1] = 3.0
    kernel = scaled_kernel(2).double()
    initialize_kernel(kernel, x, x[:, 0])
    assert_close(placement(kernel, x, 8)[:, 1], x[:8, 1])


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: scaled_kernel(2),
        lambda: kernels.ScaleKernel(kernels.RBFKernel() + kernels.MaternKernel(active_dims=[1])),
    ],
)
def test_the_start_follows_the_units_of_the_data(kernel, x, y):
    small, large = kernel().double(), kernel().double()
    initialize_kernel(small, x, y)
    initialize_kernel(large, 1000 * x, 30 * y)
    assert_close(large(1000 * x).to_dense(), 900 * small(x).to_dense(), rtol=1e-5, atol=1e-5)
