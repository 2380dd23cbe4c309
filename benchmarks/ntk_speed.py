"""Time the model kernel against `vmap(grad)` with a Jacobian product, and its top eigenpairs.

python -m benchmarks.ntk_speed [gram | eigenpairs | eigenpairs-formed]

Times are CPU seconds of one thread.
"""

import argparse
import itertools
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from lit_pso import ntk
from lit_pso.nets import DenseSurface


def jacobian_rows(net: nn.Module, x: Tensor) -> list[Tensor]:
    """Return the per-sample gradients of each parameter, as in PyTorch's NTK tutorial."""
    parameters = {name: p.detach() for name, p in net.named_parameters()}
    gradient = grad(lambda p, row: functional_call(net, p, (row[None],))[0])
    return [block.flatten(1) for block in vmap(gradient, (None, 0))(parameters, x).values()]


def usual_recipe(net: nn.Module, x: Tensor) -> Tensor:
    """Return J J' by one product for each parameter."""
    return torch.stack([block @ block.T for block in jacobian_rows(net, x)]).sum(0)


def tuned_recipe(net: nn.Module, x: Tensor, tile: int = 250) -> Tensor:
    """Return J J' with the same tiling and use of symmetry that `ntk.gram` has."""
    starts = range(0, len(x), tile)
    rows = {start: jacobian_rows(net, x[start : start + tile]) for start in starts}
    total = x.new_zeros(len(x), len(x))
    for i, j in itertools.combinations_with_replacement(starts, 2):
        for left, right in zip(rows[i], rows[j], strict=True):
            total[i : i + tile, j : j + tile].addmm_(left, right.T)
    return total.triu() + total.triu(1).T


def timed(function: Callable[[], Tensor], repeats: int) -> tuple[float, Tensor]:
    """Return a function's median CPU seconds and its result."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds), result


def compare_gram(net: nn.Module) -> None:
    """Print the time of each way to the matrix of 2,000 points."""
    x = torch.randn(2000, 2)
    ways = (ntk.gram, usual_recipe, tuned_recipe)
    for way in ways:
        way(net, x[:16])  # Leaves imports and first-call costs out of the timings.
    ours, expected = timed(partial(ntk.gram, net, x), repeats=9)
    print(f"ntk.gram: {ours:.3f} s")
    for peer in ways[1:]:
        seconds, found = timed(partial(peer, net, x), repeats=1)
        gap = (found - expected).norm() / expected.norm()
        print(f"{peer.__name__}: {seconds:.1f} s, {seconds / ours:.0f} times, differs by {gap:.0e}")


def time_eigenpairs(net: nn.Module, matrix_free: bool | None) -> None:
    """Print the time and memory of the top 32 pairs on 10,000 points, then check them."""
    x = torch.randn(10_000, 2)
    start = time.process_time()
    values, vectors = ntk.eigenpairs(net, x, k=32, matrix_free=matrix_free)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    errors = (ntk.gram(net, x) @ vectors - vectors * values).norm(dim=0) / values
    print(f"{seconds:.1f} s, process peak {peak:.2f} GiB, max |Gv - lv| / l {errors.max():.0e}")


def main() -> None:
    """Run one measurement on six hidden layers of width 256, in float32."""
    tasks: dict[str, Callable[[nn.Module], None]] = {
        "gram": compare_gram,
        "eigenpairs": partial(time_eigenpairs, matrix_free=None),
        "eigenpairs-formed": partial(time_eigenpairs, matrix_free=False),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks, nargs="?", default="gram")
    task = tasks[parser.parse_args().task]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    task(DenseSurface(2, width=256, depth=6))


if __name__ == "__main__":
    main()
