"""The convolutional GPs on CIFAR-10, as a user runs them, scored on all 10,000 test images.

Name the runs, or `ablation` for the small ones. The data is found through LIT_PSO_DATA.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lit_pso.cli import main

ROOT = Path(__file__).parents[1]
RECIPES = {name: f"--config configs/cifar10/{name}.yaml" for name in ("conv_gp", "deep_conv_gp")}

_QUICK = "--data.rows 10000 --trainer.callbacks [] --trainer.enable_progress_bar false"
_SMALL = f"{RECIPES['conv_gp']} {_QUICK} --model.patches 256 --model.stride 2"
_PLAIN = f"{_SMALL} --model.spherical false --model.lengthscale 1"
_TWO_BY_TWO = f"{_SMALL} --model.grid 2 --model.position_lengthscale 0.35"
_LEARNT = (
    f"{RECIPES['deep_conv_gp']} {_QUICK} --model.patch_sizes [5] --model.strides [2] "
    "--model.channels [] --model.inducing [[256]] --model.lengthscales [0.6] "
    "--model.outputscales [200] --model.position_lengthscale null --model.steps 600 "
    "--model.lr 0.01"
)
ABLATION = {
    "raw patches": f"{_PLAIN} --model.grid 1 --model.whiten false",
    "whitened": f"{_PLAIN} --model.grid 1",
    "spherical": f"{_SMALL} --model.grid 1",
    "positions": f"{_TWO_BY_TWO} --model.patches 64",
    "4 blocks": _TWO_BY_TWO,
    "16 blocks": _SMALL,
    "spherical, learnt": _LEARNT,
}


def score(root: str) -> str:
    """The test metrics of the run in a folder."""
    (best,) = Path(root).glob("*/*/checkpoints/best.ckpt")
    main(["test", "--ckpt_path", str(best), "--output", f"{root}/metrics.json"])
    metrics = json.loads(Path(root, "metrics.json").read_text())
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def fit_arguments(flags: str, root: str) -> list[str]:
    """The arguments of a fit."""
    places = ["--data.root", os.environ["LIT_PSO_DATA"], "--trainer.default_root_dir", root]
    return ["fit", *flags.split(), *places]


def run_recipe(name: str, root: str) -> str:
    """Fit in a process of its own, for its time and its peak memory."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "train.py", *fit_arguments(RECIPES[name], root)], cwd=ROOT, check=True
    )
    minutes = (time.perf_counter() - start) / 60
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    return f"{minutes:.1f} min, {gigabytes:.1f} GB, {score(root)}"


if __name__ == "__main__":
    results = {}
    for name in ABLATION if sys.argv[1:] == ["ablation"] else sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            if name in ABLATION:
                main(fit_arguments(ABLATION[name], folder))
                results[name] = score(folder)
            else:
                results[name] = run_recipe(name, folder)
    for name, result in results.items():
        print(f"{name}: {result}")
