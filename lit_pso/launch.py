"""Fitting a Trainer to whatever started its processes: Lightning itself, torchrun or SLURM."""

import os
import threading
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

_PARENT = "LIT_PSO_PARENT_PID"


def with_launchers_devices(options: dict[str, Any]) -> dict[str, Any]:
    """Trainer arguments with torchrun's numbers of devices and nodes, where they give none."""
    if not TorchElasticEnvironment.detect() or options["devices"] not in (1, "auto"):
        return options
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return options | {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}


def join_launch(trainer: Trainer) -> None:
    """Refuse devices that are not the launcher's, and tie the processes' lives together."""
    if (environment := getattr(trainer.strategy, "cluster_environment", None)) is None:
        return
    environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    if not environment.creates_processes_externally and os.name == "posix":
        os.environ[_PARENT] = str(os.getpid())
    elif environment.local_rank() and (parent := os.environ.pop(_PARENT, None)):
        threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()


def _end_with(parent: int) -> None:
    """Lightning's first process watches those that it starts, but none of them watches it.

    Were it killed, they would hold their devices until a collective timed out.
    """
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
