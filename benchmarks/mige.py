"""Features learnt without labels on CIFAR-10, by layer, scored on all 10,000 test images.

python -m benchmarks.mige [RUN ...]

The data is found through LIT_PSO_DATA.
"""

import sys
import tempfile
import time

from benchmarks.conv_accuracy import fit_arguments, score
from lit_pso.cli import main

RUNS = {
    "mige": "--config configs/cifar10/mige.yaml",
    "untrained": "--config configs/cifar10/mige.yaml --model.steps 0",
    "pso": "--config configs/cifar10/pso_infomax.yaml",
    "projection": "--config configs/cifar10/mige_projection.yaml --model.steps 300",
}

if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            main(fit_arguments(f"{RUNS[name]} --trainer.enable_progress_bar false", folder))
            minutes = (time.process_time() - start) / 60
            print(f"{name}: {minutes:.1f} CPU minutes, {score(folder)}", flush=True)
