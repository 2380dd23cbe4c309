"""The fast route: a linear layer's share of the kernel, from one forward and backward pass."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_pso.nets import BlockLinear
from lit_pso.ntk.outputs import Outputs

__all__ = ["Factors", "factor_layers", "nearly_equal", "widened"]


@dataclass(frozen=True)
class Factors:
    """A linear layer's Jacobian, kept as the two factors of each row.

    Sample n's gradient by the weights of block b is the outer product of the block's input A and
    the gradient D by its output, so the layer adds sum_b (A_b A_b') * (D_b D_b') to the kernel.
    A bias is an input that is always 1, and further outputs are further columns of D.

    Attributes:
        inputs: A, with shape (blocks, N, in).
        gradients: D, with shape (blocks, N, out).
    """

    inputs: Tensor
    gradients: Tensor

    @classmethod
    def cat(cls, parts: Sequence["Factors"]) -> "Factors":
        """Join the factors of several batches."""
        return cls(
            torch.cat([part.inputs for part in parts], dim=1),
            torch.cat([part.gradients for part in parts], dim=1),
        )

    def __getitem__(self, rows: slice) -> "Factors":
        return Factors(self.inputs[:, rows], self.gradients[:, rows])

    def add_inner(self, other: "Factors", total: Tensor) -> None:
        """Add J J_other' to total."""
        # One block at a time stays in the cache.
        factors = self.inputs, other.inputs.mT, self.gradients, other.gradients.mT
        for a, a2, d, d2 in zip(*factors, strict=True):
            total.addcmul_(a @ a2, d @ d2)

    def pull(self, force: Tensor) -> Tensor:
        """Return J' v, the step in the weights, for a force v with shape (N,)."""
        return self.inputs.mT @ (force[:, None] * self.gradients)

    def push(self, step: Tensor) -> Tensor:
        """Return J u, the move of each output, for a step u in the weights."""
        return (self.inputs @ step).mul_(self.gradients).sum((0, 2))


def factor_layers(net: Outputs, x: Tensor) -> tuple[Tensor, dict[nn.Module, Factors]]:
    """Return the outputs, and the factors of the linear layers that have exact ones on this batch.

    A layer qualifies if it ran once, nothing else used its parameters, and its row n affects
    sample n alone. All three are observed, not assumed from the architecture.
    """
    values, calls = _record(net, x)
    uses = _parameter_uses(values)
    traffic = {
        layer: (a, z)
        for layer, [(a, z), *repeats] in calls.items()
        if not repeats
        and z.requires_grad
        and len(a) == len(x)
        and a.numel() == len(x) * a.shape[-1]
        and all(uses[p] == 1 for p in layer.parameters(recurse=False) if p.requires_grad)
    }
    if not traffic:
        return values.detach(), {}

    # Powers of two scale a backward pass without rounding, so the test below can be strict.
    generator = torch.Generator(x.device).manual_seed(0)
    marks = 2.0 ** (torch.randperm(len(x), generator=generator, device=x.device) % 8)
    marks = marks.to(values.dtype)
    outputs = [z for _, z in traffic.values()]
    found: dict[nn.Module, list[Tensor]] = {layer: [] for layer in traffic}
    for column in values.unbind(1):
        plain, marked = (
            torch.autograd.grad(column, outputs, weights, retain_graph=True, allow_unused=True)
            for weights in (torch.ones_like(marks), marks)
        )
        for layer, d, d_marked in zip(traffic, plain, marked, strict=True):
            if d is None:
                continue
            d = d.reshape(len(x), -1)
            if nearly_equal(d_marked.reshape(d.shape) / marks[:, None], d):
                found[layer].append(d)
    return values.detach(), {
        layer: _factors(layer, traffic[layer][0].detach(), gradients)
        for layer, gradients in found.items()
        if len(gradients) == values.shape[1]
    }


def nearly_equal(a: Tensor, b: Tensor) -> bool:
    """Tell whether two runs of one computation agree, but for the order of their sums.

    NaN agrees with anything: a diverged network gains nothing from a slower route.
    """
    return not (a - b).norm() > 100 * torch.finfo(widened(a.dtype)).eps * b.norm()


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the kernel of such a network is summed: float32 at least."""
    return torch.promote_types(dtype, torch.float32)


def _record(net: Outputs, x: Tensor) -> tuple[Tensor, dict[nn.Module, list[tuple[Tensor, Tensor]]]]:
    """Run the network, and keep the input and output of each call to a linear layer."""
    calls: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def keep(layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        (a,) = (*args, *kwargs.values())
        calls[layer].append((a, output))
        return output.clone()  # The next operation may work in place.

    with ExitStack() as hooks:
        for layer in filter(_is_linear, net.modules()):
            hooks.enter_context(layer.register_forward_hook(keep, prepend=True, with_kwargs=True))
        return net(x), calls


def _is_linear(layer: nn.Module) -> bool:
    """Tell whether a module runs a known linear map of a trainable weight or bias, and no other."""
    forward = getattr(layer.forward, "__func__", None)
    own = {name for name, p in layer.named_parameters(recurse=False) if p.requires_grad}
    return forward in (nn.Linear.forward, BlockLinear.forward) and set() < own <= {"weight", "bias"}


def _parameter_uses(values: Tensor) -> Counter[Tensor]:
    """Count the operations that read each parameter on the way to these values."""
    uses: Counter[Tensor] = Counter()
    pending = [values.grad_fn] if values.grad_fn else []
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if hasattr(node, "variable"):
                uses[node.variable] += 1  # type: ignore[union-attr]
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return uses


def _factors(layer: nn.Module, inputs: Tensor, gradients: list[Tensor]) -> Factors:
    """Split a layer's input, and its gradient for each of the network's outputs, into blocks."""
    blocks = len(layer.weight) if isinstance(layer, BlockLinear) else 1
    a, *ds = (t.reshape(len(t), blocks, -1).transpose(0, 1) for t in (inputs, *gradients))
    read_by = {"weight": a, "bias": torch.ones_like(a[..., :1])}
    columns = [
        read_by[name] for name, p in layer.named_parameters(recurse=False) if p.requires_grad
    ]
    dtype = widened(a.dtype)
    return Factors(torch.cat(columns, dim=2).to(dtype), torch.cat(ds, dim=2).to(dtype))
