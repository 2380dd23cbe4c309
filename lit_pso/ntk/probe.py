"""What a module tells the kernel callback about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from lit_pso.ntk.points import Points


@dataclass(frozen=True)
class KernelProbe:
    """A network, the points at which to watch its kernel, and what it is learning there.

    A LightningModule with a method `kernel_probe(count) -> KernelProbe | None` tells
    `KernelAlignment` what to watch. It gives about `count` points, the same ones at every call, or
    None while there is nothing to probe yet. It runs on rank zero alone, so it must not
    communicate, change the module or draw from the global random state.

    Attributes:
        net: The network f. Its parameters that require gradients define the kernel.
        inputs: The N probe points, as `net` takes them: a tensor, or a tuple or dict of them.
        target: The finite values that `net(inputs)` should reach, where they are known. For a
            network with several outputs, integers are class labels. For logits of shape (N, T, C)
            they are one for each position, where a negative one is ignored.
        force: Maps `net(inputs)` to the net force on each output: minus the loss's derivative, on
            any scale. By default it is the residual, `target - net(inputs)`.
        names: A label for each input column.
        to_units: Maps inputs to the user's units for the figures' axes, column by column.
        has_residual: False where neither `force` nor that difference is the net force.
        describe: Turns a point's token ids into its text, for the figures.
        is_sampled: Whether the force is that of random samples, as in PSO, and so stays noisy.

    Example:
        >>> import torch
        >>> x = torch.linspace(-1, 1, 50)[:, None]
        >>> KernelProbe(nn.Linear(1, 1), x, target=x.sin(), names=["time"]).inputs.shape
        torch.Size([50, 1])
    """

    net: nn.Module
    inputs: Points
    target: Tensor | None = None
    force: Callable[[Tensor], Tensor] | None = None
    names: Sequence[str] | None = None
    to_units: Callable[[Tensor], Tensor] | None = None
    has_residual: bool = True
    describe: Callable[[Tensor], str] | None = None
    is_sampled: bool = False
