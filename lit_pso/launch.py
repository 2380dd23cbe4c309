"""Fitting a Trainer to whatever started its processes: Lightning itself, torchrun or SLURM."""

import functools
import os
import signal
import sys
import threading
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lit_pso.core.errors import LOST_PEER, UserError

# Set by the process that starts the other ranks. Whatever else it starts inherits this too, so the
# value names the launch, by its port, as well as the process.
_PARENT = "LIT_PSO_PARENT"


def with_launchers_devices(options: dict[str, Any]) -> dict[str, Any]:
    """Trainer arguments with torchrun's numbers of devices and nodes, where they give none."""
    if not TorchElasticEnvironment.detect() or options["devices"] not in (1, "auto"):
        return options
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return options | {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}


def join_launch(trainer: Trainer) -> None:
    """Refuse devices that are not the launcher's, and tie the processes' lives together."""
    if TorchElasticEnvironment.detect():
        _watch_launcher(os.getppid())
    if (environment := getattr(trainer.strategy, "cluster_environment", None)) is None:
        return
    environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    if not environment.creates_processes_externally and os.name == "posix":
        os.environ[_PARENT] = f"{environment.main_port}:{os.getpid()}"
    elif environment.local_rank():
        port, _, parent = os.environ.pop(_PARENT, "").partition(":")
        if port == str(environment.main_port):
            threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()


def require_whole_job(trainer: Trainer) -> None:
    """Refuse to run as one of several SLURM tasks that would each fit a model of their own."""
    lone = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if lone or not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return
    if (tasks := int(os.environ["SLURM_NTASKS"])) not in (1, trainer.world_size):
        raise UserError(
            f"SLURM runs {tasks} tasks, but --trainer.devices times --trainer.num_nodes is "
            f"{trainer.world_size}. Make them equal, and let each task see all of its node's GPUs "
            "(--gpus-per-node, not --gpus-per-task). For separate runs, set SLURM_JOB_NAME=bash."
        )


@functools.cache
def _watch_launcher(launcher: int) -> None:
    """Torchrun dies of a signal such as SIGUSR1 without passing it on. Stop as on SIGTERM."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _end_with(parent: int) -> None:
    """Lightning's first process watches those that it starts, but none of them watches it.

    Were it killed, they would hold their devices until a collective timed out.
    """
    while os.getppid() == parent:
        time.sleep(1)
    try:
        print(f"error: {LOST_PEER}", file=sys.stderr, flush=True)
    finally:  # The parent may have taken the other end of the stream with it.
        os._exit(1)
