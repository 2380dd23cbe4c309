"""Fitting a Trainer to whatever started its processes: Lightning itself, torchrun or SLURM."""

import os
import sys
import threading
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from lit_pso.errors import LOST_PEER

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
    if (environment := getattr(trainer.strategy, "cluster_environment", None)) is None:
        return
    environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    if not environment.creates_processes_externally and os.name == "posix":
        os.environ[_PARENT] = f"{environment.main_port}:{os.getpid()}"
    elif environment.local_rank():
        port, _, parent = os.environ.pop(_PARENT, "").partition(":")
        if port == str(environment.main_port):
            threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()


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
