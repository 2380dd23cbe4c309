"""A tiny fit of each model family. Every check in this folder runs on every row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from torch.nn import Conv2d
from torch.optim import Adam

import datamodules
from lit_pso import modules, priors, pso, score
from lit_pso.nets import (
    BayesianNet,
    BlockDiagonalSurface,
    DenseSurface,
    Encoder,
    RandomFilters,
    RandomProjection,
    SmoothSurface,
)


@dataclass(frozen=True)
class Family:
    """How to make a model and its data, among the files of `write_data`.

    `input` is the file to predict for, if the model predicts.
    """

    model: Callable
    data: Callable
    input: str | None = "new.csv"


def write_data(folder):
    """Files to learn from, and `new` ones with an odd number of rows to score and predict for."""
    rng = np.random.default_rng(0)
    # The table leaves 190 training rows: ranks can halve a batch that holds them all.
    for name, rows in {"table": 211, "other": 60, "new": 37}.items():
        a, b, noise = rng.normal(0.7 * (name == "other"), size=(3, rows))
        columns = {"a": a, "b": a**2 / 2 + b / 2, "c": np.sin(2 * a) + b + noise / 5}
        side = np.array(["low", "mid", "top"])[np.digitize(columns["c"], [-0.5, 0.5])]
        pd.DataFrame(columns | {"side": side}).to_csv(folder / f"{name}.csv", index=False)
    for name, rows in {"images": 71, "new": 13}.items():
        y, (row, column) = np.arange(rows) % 3, np.indices((8, 8))
        waves = np.sin(np.stack([column, row, row + column])[y] + rng.uniform(0, 7, (rows, 1, 1)))
        x = 0.5 + 0.2 * waves + 0.1 * rng.normal(size=waves.shape)
        np.savez(folder / f"{name}.npz", X=x.clip(0, 1), y=y)


def _table(kind, columns, **settings):
    return partial(kind, "table.csv", test_path="new.csv", columns=list(columns), **settings)


_SURFACE = partial(BlockDiagonalSurface, blocks=2, block_size=4, depth=2, frequencies=(2,))
_DENSE = partial(DenseSurface, width=8, depth=2)
_NETWORK = partial(pso.Autoregressive, members=2, width=4, depth=2, components=2, steps=3)
_DOWN = partial(pso.Blend, mixture=partial(pso.GaussianMixture, max_components=1), network=_NETWORK)
_GP = {"inducing": [8, 8], "hyper_steps": 3, "hyper_rows": 64, "steps": 8}
_BNN = {"net": partial(BayesianNet, width=8), "steps": 11, "functions": 9, "prior_steps": 3}
_ENCODER = {
    "encoder": partial(Encoder, channels=2, hidden=8, code=3),
    "steps": 6,
    "classifier_epochs": 1,
}
_IMAGES = partial(datamodules.Images, "images.npz", test_path="new.npz")

FAMILIES = {
    "pso": Family(
        partial(modules.PSO, _DENSE, down=pso.Gaussian, steps=12, standardise=True),
        _table(datamodules.Table, "ab"),
    ),
    "density": Family(
        partial(modules.Density, _SURFACE, _DOWN, steps=6), _table(datamodules.Table, "ab")
    ),
    "anomaly": Family(
        partial(modules.Anomaly, _DENSE, steps=6, table=partial(pso.MaskedTable, width=4, steps=3)),
        _table(datamodules.Table, ["a", "side"]),
    ),
    "conditional_density": Family(
        partial(modules.ConditionalDensity, _DENSE, _NETWORK, steps=6, draws=8),
        _table(datamodules.Table, "c", given=["a", "side"]),
    ),
    "ratio": Family(
        partial(modules.Ratio, surface=_DENSE, steps=6, bridges=2, folds=2),
        partial(
            datamodules.TwoTables,
            "table.csv",
            "other.csv",
            numerator_test_path="new.csv",
            denominator_test_path="other.csv",
        ),
    ),
    "mutual_information": Family(
        partial(modules.MutualInformation, _DENSE, steps=6, folds=2, trees=30),
        _table(datamodules.Table, "b", given=["a"], val_fraction=0.4),
    ),
    "generator": Family(
        partial(modules.Generator, _DENSE, _DENSE, steps=6), _table(datamodules.Table, "ab"), None
    ),
    "kernel_score": Family(
        partial(modules.KernelScore, partial(score.SSGE, width=1.0)),
        _table(datamodules.Table, "ab"),
    ),
    "sliced_score": Family(
        partial(modules.SlicedScoreMatching, partial(SmoothSurface, width=8, depth=2), steps=21),
        _table(datamodules.Table, "ab"),
    ),
    "bnn": Family(
        partial(modules.FunctionalBNN, **_BNN),
        _table(datamodules.RegressionTable, "ab", target="c"),
    ),
    "bnn_implicit": Family(
        partial(modules.FunctionalBNN, partial(priors.PiecewisePrior, draws=16), **_BNN),
        _table(datamodules.RegressionTable, "ab", target="c"),
    ),
    "regression": Family(
        partial(modules.Regression, _DENSE, partial(Adam, lr=0.01), steps=21),
        _table(datamodules.RegressionTable, "ab", target="c"),
    ),
    "gp_regression": Family(
        partial(modules.GPRegression, **_GP), _table(datamodules.RegressionTable, "ab", target="c")
    ),
    "gp_classification": Family(
        partial(modules.GPClassification, search=False, **_GP),
        _table(datamodules.ClassificationTable, "ab", target="side"),
    ),
    "backbone_gp": Family(
        partial(
            modules.BackboneGPClassification,
            backbone=partial(Conv2d, in_channels=1, out_channels=2, kernel_size=8),
            tuning_steps=8,
            search=False,
            **_GP,
        ),
        _IMAGES,
        "new.npz",
    ),
    "mige": Family(
        partial(modules.MIGE, sketch=partial(RandomFilters, size=4, filters=2), **_ENCODER),
        _IMAGES,
        "new.npz",
    ),
    "critic_infomax": Family(
        partial(
            modules.CriticInfoMax, sketch=partial(RandomProjection, size=4), mirror=True, **_ENCODER
        ),
        _IMAGES,
        "new.npz",
    ),
    "conv_gp": Family(
        partial(modules.ConvGP, patches=6, grid=3, patch_size=3, noises=(0.1, 0.01)),
        _IMAGES,
        "new.npz",
    ),
    "deep_conv_gp": Family(
        partial(
            modules.DeepConvGP,
            patch_sizes=(2, 3),
            channels=(2,),
            inducing=((3, 3), (6, 6)),
            steps=4,
            validate_every=2,
        ),
        _IMAGES,
        "new.npz",
    ),
    "pooled_conv_gp": Family(
        partial(
            modules.DeepConvGP,
            pooled_patches=(6,),
            pooled_channels=(3,),
            pools=(4,),
            inducing=((4, 4),),
            steps=6,
            validate_every=3,
        ),
        _IMAGES,
        "new.npz",
    ),
    "deep_kernel_gp": Family(
        partial(
            modules.DeepKernelGP,
            (4, 6),
            (2,),
            inducing=(4, 4),
            mirror=True,
            shift=1,
            steps=8,
            lr=0.005,
        ),
        _IMAGES,
        "new.npz",
    ),
}
CLOSED_FORMS = "kernel_score", "conv_gp"
