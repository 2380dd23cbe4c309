import pytest
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from lit_pso.metrics import RMSE, CalibrationError, IntervalCoverage


def in_batches(metric, *tensors):
    for batch in zip(*(tensor.split([0, 700, 9300]) for tensor in tensors), strict=True):
        metric.update(*batch)
    return metric.compute().item()


def test_gaussian_errors_have_their_deviation_and_their_coverage():
    errors, std = 3 * torch.randn(10_000), torch.full((10_000,), 3.0)
    assert in_batches(RMSE(), errors) == pytest.approx(errors.norm().item() / 100, rel=1e-5)
    for level in (0.5, 0.95):
        assert in_batches(IntervalCoverage(level), errors, std) == pytest.approx(level, abs=0.01)


def test_the_calibration_error_equals_that_of_torchmetrics():
    logits = torch.randn(10_000, 4)
    labels, probs = torch.distributions.Categorical(logits=logits).sample(), (2 * logits).softmax(1)
    expected = multiclass_calibration_error(probs, labels, num_classes=4).item()
    assert in_batches(CalibrationError(), probs, labels) == pytest.approx(expected, rel=1e-4)
