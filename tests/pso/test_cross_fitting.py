"""The parts of a cross-fitted ratio, and its drift report."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from lit_pso.metrics import Divergence, drift
from lit_pso.metrics.drift import Labelled, drift_report
from lit_pso.pso.starts.combining import combine
from lit_pso.pso.starts.folds import Sample
from lit_pso.pso.starts.trees import TreeSurface


def test_copies_share_a_fold_and_a_common_value_is_dealt_out():
    rows = torch.randn(300, 2)
    fold = Sample.of(torch.cat([rows, rows, torch.zeros(500, 2)]), None, 5).fold
    assert torch.equal(fold[:300], fold[300:600])
    assert min(fold[:300].bincount()) > 40
    assert min(fold[600:].bincount()) > 70


def test_factors_are_a_logistic_regressions_and_never_negative():
    sign = torch.tensor([1.0, -1.0]).double().repeat(2000)
    heights = torch.randn(4000, 3).double() + sign[:, None] * torch.tensor([0.5, 0.2, -0.3])
    factors, _ = combine(heights, sign, sign.abs())
    peer = LogisticRegression().fit(heights[:, :2], sign)
    assert factors.tolist() == pytest.approx([*peer.coef_[0], 0, *peer.intercept_], abs=0.005)
    assert not combine(torch.randn(4000, 3).double(), sign, sign.abs())[0].any()


def test_trees_find_a_step_and_a_replica_never_sees_its_fold():
    up, down = torch.rand(2, 3000, 2)
    up[:1000, 0] /= 2  # So it is 4/3 as dense on the left, and 2/3 on the right.
    samples, trees = tuple(Sample.of(x, None, 3) for x in (up, down)), TreeSurface(3)
    trees.fit(samples, 30)
    heights = torch.stack([trees(torch.tensor([[0.2, 0.5], [0.8, 0.5]]), k) for k in range(3)])
    assert heights.mean(0).exp().tolist() == pytest.approx([4 / 3, 2 / 3], abs=0.1)

    marked = up.index_fill(1, torch.tensor(1), 9).where(samples[0].fold[:, None] == 0, up)
    trees.fit((samples[0]._replace(x=marked), samples[1]), 1)
    far = [float(trees(torch.tensor([[0.8, 9.0]]), k)) for k in range(3)]
    assert far[0] < 0.1 < 0.3 < min(far[1:])


def test_the_error_of_replicas_is_the_jackknifes():
    """Each replica is the mean of the folds that it keeps, so the error is that of their mean.

    A KL's also has the bias that so much noise causes.
    """
    folds = torch.randn(5).double()
    replicas = ((folds.sum() - folds) / 4).expand(100, 5)
    error = Divergence("kl", True, 5)(replicas, replicas[:0])
    sem = stats.sem(folds)
    assert float(error) == pytest.approx(np.hypot(sem, sem**2 / 2), rel=1e-4)


def rows(count, columns, shift=0.0, weighted=False):
    """Weights, if any, narrow the numerator's first column to the denominator's width."""
    x, up = torch.randn(2 * count, columns).double(), torch.arange(2 * count) < count
    x[:count] += shift
    if not weighted:
        return Labelled(x, up)
    x[:count, 0] *= 1.5
    return Labelled(x, up, (-x[:, 0].square() * (1 - 1 / 1.5**2) / 2).exp().where(up, 1))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_equal_laws_give_uniform_p_values(weighted, monkeypatch):
    monkeypatch.setattr(drift, "_SHUFFLES", 111)
    values = []
    for _ in range(150):
        test, train = rows(40, 2, weighted=weighted), rows(100, 2, weighted=weighted)
        values.append(drift_report(lambda x: x.sum(1), test, train, {"a": 1, "b": 1}, 1).p_value)
    assert stats.kstest(values, "uniform").pvalue > 0.01
    assert 0.01 < np.mean(np.less(values, 0.05)) < 0.11


def test_shifted_columns_come_first_with_their_gaps():
    shift = torch.zeros(20).index_put((torch.tensor([4, 13]),), torch.tensor([0.3, 0.6]))
    test, train = rows(100, 20, shift), rows(800, 20, shift)
    names = {f"x{i}": 1 for i in range(20)}
    report = drift_report(lambda x: x @ shift.double(), test, train, names, 1)
    assert report.p_value < 0.001
    assert list(report.columns)[:2] == ["x13", "x4"]
    assert report.columns["x4"].gap == pytest.approx(stats.ks_2samp(*train.x[:, 4].chunk(2))[0])


def test_a_change_of_dependence_alone_is_found_and_placed():
    test, train = rows(300, 3), rows(300, 3)
    for x in (test.x, train.x):
        x[:300, 2] = 0.7 * x[:300, 1] + 0.51**0.5 * x[:300, 2]
    report = drift_report(lambda x: x[:, 1] * x[:, 2], test, train, dict.fromkeys("abc", 1), 1)
    assert report.p_value < 0.01
    assert list(report.columns)[-1] == "a"
