import numpy as np
import pandas as pd
import pytest
import yaml

SMALL = {
    "model": {
        "init_args": {
            "steps": 45,
            "surface": {"init_args": {"blocks": 2, "depth": 2}},
            "down": {
                "init_args": {
                    "mixture": {"init_args": {"max_components": 2}},
                    "network": {"init_args": {"members": 2, "width": 8, "steps": 10}},
                }
            },
        }
    },
    "data": {"init_args": {"exclude": ["id"], "batch_size": 32}},
    "trainer": {"log_every_n_steps": 10},
}


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """An odd number of rows on a ring, with a rounded column and an identifier."""
    angle, noise = np.random.default_rng(0).normal(size=(2, 1011))
    x, y = (1 + 0.05 * noise) * [np.cos(2 * angle), np.sin(2 * angle)]
    frame = pd.DataFrame({"id": [f"{i:05}" for i in range(1011)], "$x_$": x, "y": y.round(2)})
    path = tmp_path_factory.mktemp("table") / "ring.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def fit_args(table):
    """The arguments of a small density fit in the given root. It draws figures only if asked."""
    small = table.with_name("small.yaml")
    small.write_text(yaml.safe_dump(SMALL))

    def make(root, *flags, figures=False):
        configs = ["--config", "configs/density.yaml", "--config", small]
        bare = [] if figures else ["--trainer.callbacks", "[]"]
        where = ["--data.path", table, "--trainer.default_root_dir", root]
        return ["fit", *configs, *bare, *where, *flags]

    return make


@pytest.fixture(scope="session")
def run(cli, fit_args, tmp_path_factory):
    """The folder of a finished run. Tests only read it."""
    root = tmp_path_factory.mktemp("runs")
    cli(*fit_args(root, figures=True))
    return root / "density/version_0"


@pytest.fixture(scope="session")
def best(run):
    return run / "checkpoints/best.ckpt"
