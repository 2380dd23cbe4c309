"""What CUDA refuses under `deterministic=True`, refused on any device.

The list is that of `torch.use_deterministic_algorithms`, in the names of the operators that raise.
"""

import contextlib
import os
import re
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALWAYS = re.compile(
    r"_?(avg_pool3d|adaptive_(avg|max)_pool[23]d|fractional_max_pool[23]d|reflection_pad[123]d"
    r"|upsample_(bi|tri)?(linear|cubic)[123]d(_aa)?|grid_sampler_[23]d|ctc_loss)_backward"
    r"|max_unpool[23]d|nll_loss2d(_forward)?|put_?|histc"
)


def _is_refused(function, args, kwargs):
    name = function.overloadpacket.__name__
    given = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | kwargs
    if name in ("median", "nanmedian"):
        return "dim" in given
    if name == "bincount":
        return given.get("weights") is not None
    if name in ("scatter_reduce", "scatter_reduce_"):
        return given["reduce"] == "prod"
    if name in ("_embedding_bag_backward", "_embedding_bag_dense_backward"):
        return given["mode"] == 2  # The maximum.
    return bool(_ALWAYS.fullmatch(name))


class _Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if _is_refused(function, args, kwargs or {}):
            raise AssertionError(f"{function} has no deterministic implementation on CUDA.")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def as_on_deterministic_cuda():
    """Refuse those operators, and afterwards undo what a deterministic Trainer sets."""
    try:
        with mock.patch.dict(os.environ), _Refusing():
            yield
    finally:
        torch.use_deterministic_algorithms(False)
