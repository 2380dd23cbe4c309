"""Finding what would make a gradient step wait for a device, on any device."""

import contextlib

import torch
from lightning.pytorch import Callback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Beside those that torch tags: factorisations that check their result, and tensors made of lists.
_CHECKED = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "lift_fresh"}
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operators(TorchDispatchMode):
    """Keeps the names of the operators that wait, and of the collectives."""

    def __init__(self):
        super().__init__()
        self.waits, self.collectives = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = name in _CHECKED or _TAGS & set(function.tags)
        if function.namespace == "c10d":
            self.collectives.append(name)
        elif waits:
            self.waits.append(name)
        return function(*args, **(kwargs or {}))


class _Copies(TorchFunctionMode):
    """These reach no operator on a CPU."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := getattr(function, "__name__", "")) in ("tolist", "numpy", "cpu"):
            self.waits.append(name)
        return function(*args, **(kwargs or {}))


class WaitCounter(Callback):
    """Watches each gradient step, from the model's `training_step` to the end of the optimiser's.

    Attributes:
        steps: The waits of each step but the first, which sets things up.
    """

    def __init__(self):
        self.steps, self._watching = [], contextlib.ExitStack()

    def on_train_batch_start(self, trainer, module, *args):
        # Lightning's own logging makes tensors of numbers.
        if trainer.global_step and not module.reporting:
            seen = self._watching.enter_context(Operators())
            self._watching.enter_context(_Copies(seen.waits))
            self.steps.append(seen.waits)

    def on_train_batch_end(self, *args):
        self._watching.close()

    on_exception = on_train_batch_end
