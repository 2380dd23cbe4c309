"""Two simulated GPUs, `sim:0` and `sim:1`, which compute on the CPU and keep CUDA's rules.

An operator refuses tensors or generators of different devices, each device has its own random
stream, and autocast follows CUDA's lists. Torch cannot unload a backend, so `install` is for a
process of its own. To run a command on the device:

    python -m tests.device.simulator fit --config configs/examples/demo.yaml
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pooch
import torch
from filelock import FileLock
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors import accelerator_connector

from lit_pso.cli import main

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
_TORCH = Path(torch.__file__).parent
_MEMORY = 2**34


@functools.cache
def install():
    """Add the devices to torch, and make a Trainer choose the first as it would choose a GPU."""
    backend = ctypes.CDLL(str(_compiled()))
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _DeviceModule())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    backend.register_backend()
    torch.accelerator.get_memory_info = lambda device=None: (_MEMORY, _MEMORY)
    accelerator_connector._select_auto_accelerator = _Accelerator
    accelerator_connector.MixedPrecision = _MixedPrecision
    return _autocast_libraries()  # The cache keeps them, and so their kernels, alive.


def _compiled():
    """The backend as a shared library, which is built once for each source and torch."""
    source = Path(__file__).with_suffix(".cpp")
    version = hashlib.sha256(f"{source.read_text()}{torch.__version__}".encode()).hexdigest()
    library = pooch.os_cache("lit_pso") / f"simulator_{version[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".draft")
            options = ["-std=c++20", "-O1", "-fPIC", "-shared", "-isystem", _TORCH / "include"]
            links = ["-L", _TORCH / "lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([COMPILER, *options, source, *links, "-o", draft], check=True)
            draft.replace(library)
    return library


class _DeviceModule:
    """`torch.sim`, with the part of `torch.cuda`'s interface that torch itself calls."""

    current_device = staticmethod(torch.accelerator.current_device_index)
    synchronize = staticmethod(torch.accelerator.synchronize)

    def is_available(self):
        return True

    is_initialized = is_available

    def device(self, device):
        return torch.accelerator.device_index(_index(device))

    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed):
        self._generator(self.current_device()).manual_seed(seed)

    def manual_seed_all(self, seed):
        for index in range(self.device_count()):
            self._generator(index).manual_seed(seed)

    def get_rng_state(self, device):
        return self._generator(device).get_state()

    def set_rng_state(self, state, device):
        self._generator(device).set_state(state)

    def _is_in_bad_fork(self):
        return False

    def _generator(self, device):
        return torch._C._accelerator_getDefaultGenerator(_index(device))


def _index(device):
    return torch.accelerator._get_device_index(device, optional=True)


class _Accelerator(CUDAAccelerator):
    """One GPU, as far as Lightning can tell. There is no process group for two."""

    def setup_device(self, device):
        torch.accelerator.set_device_index(device.index)

    def setup(self, trainer):
        pass

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def parse_devices(devices):
        return devices if isinstance(devices, list) else list(range(int(devices)))

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", index) for index in devices]


class _MixedPrecision(MixedPrecision):
    def __init__(self, precision, device):
        super().__init__(precision, "sim" if device == "cuda" else device)


def _autocast_libraries():
    others, aten = (torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    choices = {
        "LOWER_PRECISION_FP": lambda dtypes: torch.get_autocast_dtype("sim"),
        "FP32": lambda dtypes: torch.float32,
        "FP32_SET_OPT_DTYPE": lambda dtypes: torch.float32,
        "PROMOTE": lambda dtypes: functools.reduce(torch.promote_types, dtypes),
    }
    for policy, choose in choices.items():
        for op in _operators_under(policy):
            aten.impl(op, functools.partial(_autocast, op, choose), "AutocastPrivateUse1")
    return others, aten


def _operators_under(policy):
    """The operators that torch's header lists for one of CUDA's autocast policies."""
    header = (_TORCH / "include/ATen/autocast_mode.h").read_text()
    macro = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
    assert macro, f"Torch's header no longer lists {policy}."
    for entry in macro.split("\\\n")[1:]:
        name, _, overload = entry.strip().removeprefix("_(").removesuffix(")").partition(", ")
        yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _autocast(op, choose, *args, **kwargs):
    def is_cast(value):
        narrow = torch.float32, torch.bfloat16, torch.float16
        return torch.is_tensor(value) and value.device.type == "sim" and value.dtype in narrow

    def cast(value):
        if isinstance(value, list):
            return [cast(item) for item in value]
        return value.to(choose(dtypes)) if is_cast(value) else value

    dtypes = [t.dtype for t in torch.utils._pytree.tree_leaves(args) if is_cast(t)]
    torch.set_autocast_enabled("sim", False)
    try:
        return op(*map(cast, args), **kwargs)
    finally:
        torch.set_autocast_enabled("sim", True)


if __name__ == "__main__":
    install()
    main()
