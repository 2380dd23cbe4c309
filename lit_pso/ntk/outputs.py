"""A network as a plain function of its inputs: chosen outputs, evaluated without side effects."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError

__all__ = ["Output", "Outputs", "undisturbed"]

Output = int | Literal["trace"] | None
"""Whose kernel: one output by its index, the sum over all of them, or None for the only one."""


class Outputs(nn.Module):
    """The chosen outputs of a network, with shape (N, C).

    Example:
        >>> Outputs(nn.Linear(2, 5), 3)(torch.zeros(4, 2)).shape
        torch.Size([4, 1])
    """

    def __init__(self, net: nn.Module, output: Output) -> None:
        super().__init__()
        if not (output is None or output == "trace" or isinstance(output, int)):
            raise UserError(f"output={output!r} is not valid. Pass an index or 'trace'.")
        self.net = net
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        # A copy escapes inference mode, and spares x from a network that works in place.
        values = self.net(x.clone())
        if not isinstance(values, Tensor):
            raise UserError(
                f"The network returns a {type(values).__name__}, but its kernel needs a tensor. "
                "Wrap it in a module that returns the tensor to watch."
            )
        if torch.atleast_1d(values).shape[0] != len(x) and len(x) > 1:
            raise UserError(
                f"The network maps {len(x)} inputs to shape {tuple(values.shape)}, but its kernel "
                "needs one row for each input. Pass the part of it that predicts, not a loss."
            )
        return self.select(values.reshape(len(x), -1))

    def select(self, values: Tensor) -> Tensor:
        """Keep the chosen columns of a matrix that has one for each of the network's outputs."""
        count = values.shape[1]
        if self.output is None and count > 1:
            raise UserError(
                f"The network has {count} outputs. Pass output=0 to {count - 1} for the kernel of "
                "one, or output='trace' for the sum over all."
            )
        if not isinstance(self.output, int):
            return values
        if not -count <= self.output < count:
            raise UserError(f"output={self.output} is out of range. Pick from 0 to {count - 1}.")
        return values[:, self.output, None]

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that define the kernel, by name."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}


@contextmanager
def undisturbed(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a network in eval mode with gradients on, then restore its modes and the random state.

    Dropout is off and batch norm uses its running statistics, so that the network is a fixed
    function of one input. Autocast and compilation are off too.

    Example:
        >>> net = nn.Dropout()
        >>> with undisturbed(net, torch.device("cpu")):
        ...     net(torch.ones(3))
        tensor([1., 1., 1.])
        >>> net.training
        True
    """
    with ExitStack() as stack:
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # Nothing is compiled unless the compiler, which takes a second to import, is loaded.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN cannot differentiate a recurrent layer in eval mode.
        if device.type == "cuda" and any(isinstance(m, nn.RNNBase) for m in net.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        # Not eval() and train(): some modules override them to merge or rewrite their weights.
        for module in net.modules():
            if module.training:
                module.training = False
                stack.callback(setattr, module, "training", True)
        yield
