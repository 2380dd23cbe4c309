"""What the process with the simulated GPUs does."""

import contextlib
import faulthandler
import gc
import warnings

import torch

from lit_pso.training import quiet_lightning
from tests.device import simulator
from tests.processes import PATIENCE


def start():
    torch.set_num_threads(1)
    simulator.install()
    gc.freeze()
    gc.set_threshold(50_000)


def run(test, arguments, folder, filters):
    """Call a test in the folder, and with the warning filters, that it had in pytest's process."""
    torch.manual_seed(0)
    faulthandler.dump_traceback_later(PATIENCE, exit=True)  # A hang ends the process.
    try:
        with contextlib.chdir(folder), warnings.catch_warnings():
            warnings.filters[:] = filters
            with quiet_lightning():
                test(**arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
