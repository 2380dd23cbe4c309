"""`density.yaml` as a user runs it on small tables, against a validated Gaussian mixture.

Both see the same dequantised split. The time is the whole command's, figures included.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.mixture import GaussianMixture

import lit_pso
from benchmarks.fitting import DATA
from lit_pso.core import spec
from lit_pso.io import checkpoint

ROOT = Path(__file__).parents[1]
TABLES = DATA / "tables"


def table(name: str, exclude: str = "[]") -> list[str]:
    """The arguments that fit the default config to one of the real tables."""
    return ["configs/density.yaml", "--data.path", str(TABLES / name), "--data.exclude", exclude]


RUNS = {
    "faithful": table("faithful.csv"),
    "red": table("winequality-red.csv", "[quality]"),
}


def mixture_log_probs(train: np.ndarray, val: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Test log-densities under the size and the ridge that score best on the validation rows."""
    mean, std = train.mean(0), train.std(0)
    train, val, test = ((x - mean) / std for x in (train, val, test))

    def fit(size: int, ridge: float = 1e-6) -> GaussianMixture:
        return GaussianMixture(size, reg_covar=ridge, random_state=0).fit(train)

    fits: list[GaussianMixture] = []
    for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128):
        fits.append(fit(size))
        best = max(fits, key=lambda mixture: mixture.score(val))
        if best not in fits[-3:]:
            break
    # A ridge lets more components fit, so it is tried on the sizes from the best one up.
    sizes = [mixture.n_components for mixture in fits[fits.index(best) :]][:2]
    fits = [best, *(fit(size, ridge) for size in sizes for ridge in (1e-4, 1e-3, 1e-2))]
    best = max(fits, key=lambda mixture: mixture.score(val))
    return np.asarray(best.score_samples(test) - np.log(std).sum())


def measure(name: str) -> str:
    """Fit one data set in a new process, and score it on the test rows."""
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "train.py", "fit", "--config", *RUNS[name]]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--trainer.default_root_dir", root],
            cwd=ROOT,
            check=True,
            capture_output=True,
        )
        seconds = time.perf_counter() - start
        (path,) = Path(root).glob("*/*/checkpoints/best.ckpt")
        model = lit_pso.load(path).requires_grad_(False)
        data = spec.build(checkpoint.read(path)[checkpoint.KEY]["data"])
    test = data.split("test")
    ours = model.log_prob(test.x)
    added = model.density.heights(model.scaled(test.x)).mean() - model.density.log_z
    line = f"{name}: {seconds:.0f} s, log-likelihood {ours.mean():.3f}, surface adds {added:.3f}"
    peer = mixture_log_probs(*(data.split(part).x.numpy() for part in ("train", "val", "test")))
    gain = ours.numpy() - peer
    error = gain.std() / np.sqrt(len(gain))
    return f"{line}, mixture {peer.mean():.3f}, gain {gain.mean():+.3f} +- {error:.3f}"


if __name__ == "__main__":
    for chosen in sys.argv[1:] or RUNS:
        print(measure(chosen), flush=True)
