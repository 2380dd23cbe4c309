import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lit_pso import modules, pso
from lit_pso import sklearn as estimators

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 2)), columns=["a", "b"])
NOISY = X.a + 0.3 * RNG.normal(size=400)
GP = {"inducing": [16, 16], "model_options": {"hyper_steps": 15, "hyper_rows": 100}}
# Each estimator, its module, its y, and a score that it must beat.
CASES = {
    "DensityEstimator": (
        {"steps": 5, "model_options": {"down": pso.Gaussian}},
        modules.Density,
        None,
        stats.norm.logpdf(X).sum(1).mean() - 0.05,
    ),
    "RatioEstimator": (
        {"steps": 20, "model_options": {"folds": 2, "trees": 10}},
        modules.Ratio,
        NOISY > 0,
        -0.7,
    ),
    "GPRegressor": (GP, modules.GPRegression, NOISY, 0.85),
    "GPClassifier": (
        GP | {"steps": 5},
        modules.GPClassification,
        np.where(NOISY > 0, "yes", "no"),
        0.85,
    ),
}


def outputs(estimator, x):
    return (getattr(estimator, "score_samples", None) or estimator.predict)(x)


@pytest.mark.parametrize("name", estimators.__all__)
def test_it_fits_clones_pickles_and_leaves_no_trace(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments, module, y, least = CASES[name]
    estimator, state = getattr(estimators, name)(**arguments), torch.get_rng_state()
    with pytest.raises(NotFittedError):
        outputs(estimator, X)
    assert estimator.fit(X, y).score(X, y) > least
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr().out == ""
    assert torch.equal(torch.get_rng_state(), state)

    expected = outputs(estimator, X)
    assert expected.shape == (400,)
    np.testing.assert_array_equal(outputs(pickle.loads(pickle.dumps(estimator)), X), expected)
    from_arrays = clone(estimator).fit(X.to_numpy(), y)
    np.testing.assert_array_equal(outputs(from_arrays, X.to_numpy()), expected)
    with pytest.raises(ValueError, match="feature names"):
        outputs(estimator, X[["b", "a"]])

    defaults = getattr(estimators, name)().get_params()
    for argument, parameter in inspect.signature(module).parameters.items():
        assert defaults.get(argument, parameter.default) == parameter.default


def test_a_search_over_a_pipeline_prefers_the_sharp_density():
    density = estimators.DensityEstimator(**CASES["DensityEstimator"][0])
    pipeline = make_pipeline(StandardScaler(), density)
    search = GridSearchCV(pipeline, {"densityestimator__blur": [2.0, 0.0]}, cv=2).fit(X)
    assert search.best_params_ == {"densityestimator__blur": 0.0}
    first, second = (search.best_estimator_[-1].sample(3, random_state=1) for _ in range(2))
    assert first.shape == (3, 2)
    np.testing.assert_array_equal(first, second)


def test_sample_weights_turn_a_wide_numerator_into_a_standard_one():
    rng, y = np.random.default_rng(1), np.arange(8000) < 4000
    x = rng.normal(size=(8000, 2)) * np.where(y, 2, 1)[:, None] + np.where(y, 0, 0.5)[:, None]
    weight = np.where(y, np.exp(-3 * np.square(x).sum(1) / 8), 7.0)
    ratio = estimators.RatioEstimator(20, model_options={"folds": 2, "trees": 10}).fit(x, y, weight)
    truth = 0.25 - 0.5 * X.to_numpy().sum(1)
    assert np.sqrt(np.square(ratio.predict(X.to_numpy()) - truth).mean()) < 0.12
    assert ratio.score(x, y, weight) > ratio.score(x, y)


def test_a_regressor_gives_deviations_for_several_targets_and_writes_where_asked(tmp_path):
    y = np.stack([NOISY, 10 * NOISY], 1)
    regressor = estimators.GPRegressor(**GP, trainer_options={"folder": tmp_path}).fit(X, y)
    mean, std = regressor.predict(X, return_std=True)
    assert mean.shape == (400, 2)
    assert np.median(std, 0) == pytest.approx([0.3, 3], rel=0.3)
    assert (tmp_path / "checkpoints/best.ckpt").exists()
