"""Subjects count as one in a ratio's folds, errors and drift test; clean samples raise no alarm."""

import functools

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks import sweep
from benchmarks.ratio_problems import dependent_gaussians
from lit_pso import training
from lit_pso.data import TensorData, TwoTensors
from lit_pso.metrics import Divergence, drift
from lit_pso.metrics.drift import Labelled, drift_report
from lit_pso.modules import MutualInformation, Ratio
from lit_pso.nets import ShallowSurface

LIGHT = {"surface": functools.partial(ShallowSurface, width=16), "trees": 10, "steps": 20}


def fit(model, data):
    trainer = training.fit(model, data, enable_progress_bar=False)
    return model, trainer.test(model, data, verbose=False)[0]


def visits(subjects, each, columns=3):
    """Noisy rows of some subjects, and each row's subject."""
    subject = torch.arange(subjects).repeat(each)
    x = torch.randn(subjects, columns)[subject] + 0.1 * torch.randn(len(subject), columns)
    return x.double(), subject


def test_new_subjects_of_one_population_show_no_drift_and_raise_no_warning(caplog):
    (up, first), (down, second) = visits(100, 10), visits(100, 10)
    data = TwoTensors(up, down, numerator_group=first, denominator_group=second + 100)
    model, metrics = fit(Ratio(**LIGHT), data)
    assert metrics["test/p_value"] > 0.05
    assert model.log_ratio(torch.randn(500, 3)).abs().mean() < 0.1
    assert "Warning" not in caplog.text


@pytest.mark.parametrize("shared", [0, 30], ids=["other subjects", "the same subjects"])
def test_subjects_give_uniform_p_values_and_a_shift_is_still_found(shared, monkeypatch):
    monkeypatch.setattr(drift, "_SHUFFLES", 111)

    def p_value(shift):
        centres = torch.randn(70, 2).double()
        group = torch.cat([torch.arange(30).repeat(6), torch.arange(40).repeat(2) + 30 - shared])
        up = torch.arange(len(group)) < 180
        x = centres[group] + 0.1 * torch.randn(len(group), 2) + shift * up[:, None]
        rows = Labelled(x, up, None, group)
        return drift_report(lambda x: x.sum(1), rows, None, {"a": 1, "b": 1}, 1).p_value

    values = [p_value(0) for _ in range(100)]
    assert stats.kstest(values, "uniform").pvalue > 0.01
    assert np.mean(np.less(values, 0.05)) < 0.11
    assert p_value(1) < 0.02


def test_the_error_of_a_divergence_is_that_of_its_subjects_means():
    (x, subject), error = visits(40, 5, 1), Divergence("kl", standard_error=True)
    for rows in torch.arange(200).split(64):
        error.update(x[rows, 0], x[:0, 0], groups=(subject[rows], None))
    assert float(error.compute()) == pytest.approx(stats.sem(x.view(5, 40).mean(0)))


def test_subjects_with_independent_traits_show_no_mutual_information():
    x, subject = visits(150, 8, 2)
    _, metrics = fit(MutualInformation(**LIGHT), TensorData(x[:, 0], given=x[:, 1], group=subject))
    assert abs(metrics["test/mutual_information"]) < 0.03


@pytest.mark.parametrize(("nats", "columns"), [(3, 5), (6, 5), (6, 1)])
def test_the_information_of_gaussians_is_covered_without_a_warning(nats, columns, caplog):
    x, y = dependent_gaussians(1500, nats, columns)
    model, metrics = fit(MutualInformation(**LIGHT), TensorData(y, given=x))
    estimate, error = metrics["test/mutual_information"], metrics["test/mutual_information_se"]
    assert estimate - 3 * error < nats < estimate + 2 * error
    assert error < 0.05 + 0.03 * nats
    assert "lower bound" in model.test_report
    assert "Warning" not in caplog.text


def test_the_information_of_thirty_rows_with_few_values_is_right_or_doubted():
    assert sweep.run("mutual_information", "few values", 30).outcome != "silent and wrong"
