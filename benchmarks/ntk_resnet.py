"""The kernel of ResNet-18 on 256 CIFAR-10 images, for one output, in training steps of batch 64.

python -m benchmarks.ntk_resnet [--peers asdl nngeometry vmap] [--images 256]

The peers need `pip install asdfghjkl nngeometry`, and up to 14 GB.
Times are CPU seconds of one thread.
"""

import argparse
import resource
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.fitting import DATA
from benchmarks.ntk_speed import timed
from datamodules import CIFAR10
from examples.resnet import Model
from lit_pso import ntk


def by_vmap(net: nn.Module, x: Tensor) -> Tensor:
    """Per-sample gradients of 32 images at a time, all kept, and one product for each parameter."""
    weights = {name: p.detach() for name, p in net.named_parameters()}
    gradient = grad(lambda p, image: functional_call(net, p, (image[None],))[0, 0])
    parts = [vmap(gradient, (None, 0))(weights, some) for some in x.split(32)]
    total = torch.zeros(len(x), len(x))
    for name in weights:
        rows = torch.cat([part.pop(name).flatten(1) for part in parts])
        total.addmm_(rows, rows.T)
    return total


class FirstOutput(nn.Module):
    """The network with only the output whose kernel is wanted, for packages that take them all."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)[:, :1]


def by_asdl(net: nn.Module, x: Tensor) -> Tensor:
    """ASDL's exact kernel, layer by layer in one pass. Its Hadamard one only approximates."""
    from asdl.kernel import empirical_class_wise_direct_ntk

    return empirical_class_wise_direct_ntk(FirstOutput(net), x)[..., 0]


def by_nngeometry(net: nn.Module, x: Tensor) -> Tensor:
    """NNGeometry's Gram matrix, from one batch, since it repeats passes for each pair of them."""
    from nngeometry import GramMatrix

    loader = DataLoader(TensorDataset(x.float()), len(x))
    return GramMatrix(FirstOutput(net), loader).to_torch().view(len(x), len(x))


PEERS = {"asdl": by_asdl, "nngeometry": by_nngeometry, "vmap": by_vmap}


def main() -> None:
    """Print each route's cost, and how far it is from the exact kernel."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[])
    parser.add_argument("--images", type=int, default=256)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net, rows = Model(), CIFAR10(DATA).split("train")[: max(64, arguments.images)]
    optimizer = net.configure_optimizers()

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(rows.x[:64]), torch.as_tensor(rows.y)[:64])
        loss.backward()
        optimizer.step()
        return loss

    one = timed(step, repeats=4)[0]
    torch.optim.swa_utils.update_bn([rows.x], net)
    print(f"A training step {one:.2f} s")
    x = rows.x[: arguments.images]
    ours = partial(ntk.gram, net.eval(), x, output=0)
    routes = {"exact": ours, **{f"sketch {k}": partial(ours, sketch=k) for k in (32, 64)}}
    routes |= {name: partial(PEERS[name], net, x) for name in arguments.peers}
    exact = None
    for name, route in routes.items():
        seconds, gram = timed(route, repeats=1)
        exact = gram if exact is None else exact
        mine, true = (torch.linalg.eigh(each).eigenvectors[:, -16:] for each in (gram, exact))
        print(
            f"{name}: {seconds / one:.1f} steps, error {(gram - exact).norm() / exact.norm():.1e}, "
            f"overlap of the top 16 {(mine.T @ true).square().sum() / 16:.2f}, process peak so far "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
