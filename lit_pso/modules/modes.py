"""Train and eval mode, for a model that may hold a user's own layers."""

from contextlib import ExitStack

from gpytorch.constraints import Interval
from torch import nn


def start_training(model: nn.Module) -> None:
    """Put a loaded model in train mode. In a new one, a layer that the user froze stays so."""
    # All GPyTorch's constraints share one softplus, which any other model may have left in eval.
    constraints = (module for module in model.modules() if isinstance(module, Interval))
    for module in constraints if model.training else [model]:
        module.train()


def all_in_eval(model: nn.Module) -> ExitStack:
    """Switch to eval mode, and afterwards give each layer the mode that it had."""
    stack = ExitStack()
    for module in model.modules():
        stack.callback(setattr, module, "training", module.training)
    model.eval()
    return stack


def users_layers_in_eval(model: nn.Module) -> ExitStack:
    """Switch off dropout and batch statistics in users' layers. `eval` would clear GP caches."""
    stack = ExitStack()
    for module in model.modules():
        if module.training and not type(module).__module__.startswith(("lit_pso.", "gpytorch.")):
            module.training = False
            stack.callback(setattr, module, "training", True)
    return stack
