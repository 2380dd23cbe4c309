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
    """Watches all that happens from the end of one gradient step to the end of the next.

    Attributes:
        steps: The phase, the waits and the collectives of each step that follows another.
    """

    def __init__(self):
        self.steps, self._watching, self._open = [], contextlib.ExitStack(), False

    def on_train_batch_end(self, trainer, module, *args):
        self._watching.close()
        if module.reporting and self._open:  # Lightning's own logging makes tensors of numbers.
            self.steps[-1][1][:] = [name for name in self.steps[-1][1] if name != "lift_fresh"]
        polls = trainer.world_size > 1 and module.polling
        self._open = module.phase.descends and module.is_within_round and not polls
        if self._open:
            seen = self._watching.enter_context(Operators())
            self._watching.enter_context(_Copies(seen.waits))
            self.steps.append((module.phase.name, seen.waits, seen.collectives))

    def on_exception(self, *args):
        self._watching.close()
