"""The same fit of CIFAR-10 on more and more devices: GPUs if there are any, else one-thread ranks.

python -m benchmarks.device_scaling [conv_gp] [deep_conv_gp] [deep_kernel_gp] [--devices 1 2]

The batch of all devices together stays the same. GPUs get the shipped recipes, and CPUs smaller
ones. The data is found through LIT_PSO_DATA.
"""

import argparse
import os
import re
import tempfile
import time

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.processes import python

DATA = os.environ.get("LIT_PSO_DATA", "data")
GPUS, CORES = torch.cuda.device_count(), sorted(os.sched_getaffinity(0))
BATCHES = {"conv_gp": 1000, "deep_conv_gp": 64, "deep_kernel_gp": 64}
ON_CPUS = {
    "conv_gp": "--model.patches 384",
    "deep_conv_gp": "--model.steps 300 --model.validate_every 300",
    "deep_kernel_gp": "--model.steps 300",
}


class Stopwatch(Callback):
    """Prints the time of a fit, from its first step to its last checkpoint.

    On a CPU it also gives each rank a core of its own, as a GPU's rank has its GPU.
    """

    def __init__(self) -> None:
        if not GPUS:
            os.sched_setaffinity(0, {CORES[int(os.environ.get("LOCAL_RANK", 0))]})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.print(f"Fitted in {time.perf_counter() - self.start:.1f} s.")


def measure(recipe: str, devices: int) -> tuple[float, float, float]:
    """The seconds of the fit and of the whole command, and the validation accuracy."""
    torchrun = f"-m torch.distributed.run --master-port {find_free_network_port()}"
    launcher = f"{torchrun} --nproc-per-node {devices}" if devices > 1 else ""
    flags = (
        f"--config configs/cifar10/{recipe}.yaml --data.batch_size {BATCHES[recipe] // devices} "
        f"--trainer.devices {devices} --trainer.enable_progress_bar false "
        "--trainer.callbacks+=benchmarks.device_scaling.Stopwatch "
    ) + ("" if GPUS else ON_CPUS[recipe])
    with tempfile.TemporaryDirectory() as root:
        places = "--data.root", DATA, "--trainer.default_root_dir", root
        cost = python(*launcher.split(), "train.py", "fit", *flags.split(), *places, threads=1)
    (fit,), (accuracy,) = (
        re.findall(rf"{label} +([\d.]+)", cost.output) for label in ("Fitted in", "val/accuracy")
    )
    return float(fit), cost.seconds, float(accuracy)


if __name__ == "__main__":
    counts = [count for count in (1, 2, 4, 8) if count <= (GPUS or len(CORES))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(BATCHES))
    parser.add_argument("--devices", type=int, nargs="+", default=counts)
    args = parser.parse_args()
    for name in args.recipes:
        first = None
        for count in args.devices:
            fit, whole, accuracy = result = measure(name, count)
            first = first or result
            print(
                f"{name} on {count}: fit {fit:.1f} s ({first[0] / fit:.2f} times faster), command "
                f"{whole:.1f} s ({first[1] / whole:.2f} times), accuracy {accuracy:.4f}",
                flush=True,
            )
