"""The kernel of ResNet-18 on 256 CIFAR-10 images, for one output, in training steps of batch 64.

python -m benchmarks.ntk_resnet [--peer]

The peer, `vmap(grad)`, needs about 14 GB.
"""

import argparse
import resource
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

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


def main() -> None:
    """Print each route's cost, and how far it is from the exact kernel."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="store_true")
    with_peers = parser.parse_args().peer
    torch.manual_seed(0)
    net, rows = Model(), CIFAR10(DATA).split("train")[:256]
    optimizer = net.configure_optimizers()

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(rows.x[:64]), torch.as_tensor(rows.y)[:64])
        loss.backward()
        optimizer.step()
        return loss

    one = timed(step, repeats=4)[0]
    torch.optim.swa_utils.update_bn([rows.x], net)
    print(f"{torch.get_num_threads()} threads, a training step {one:.2f} s")
    ours = partial(ntk.gram, net.eval(), rows.x, output=0)
    routes = {"exact": ours, **{f"sketch {k}": partial(ours, sketch=k) for k in (32, 64)}}
    exact = None
    for name, route in (
        routes | {"vmap(grad)": partial(by_vmap, net, rows.x)} if with_peers else routes
    ).items():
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
