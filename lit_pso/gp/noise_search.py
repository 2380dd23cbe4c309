"""Changes to a regression's likelihood. Each takes a model, and gives it or a better one.

A change stays if it predicts each row better from other subjects' rows, and keeps the mean.
"""

import copy
import math
from dataclasses import replace
from typing import Literal

from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.kernel_search import scales
from lit_pso.gp.noise import LEAST_GAIN, Noise, least_gain
from lit_pso.gp.outliers import excess, is_skewed, robust_std, t_statistic
from lit_pso.gp.subset import Subset

Likelihood = Literal["auto", "gaussian", "student_t", "heteroscedastic", "warped", "count"]

_DOFS = 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 10.0


def outliers(subset: Subset, model: Exact, wanted: Likelihood) -> Exact:
    """Start again under Student-t noise if gross errors, on both sides, swamp the rest.

    What was learnt with them is worthless, down to the target's scale. Gross errors on one side
    are part of the mean, and stay with least squares.
    """
    y = subset.table.y
    if wanted not in ("auto", "student_t") or not robust_std(y - y.median()):
        return model
    plain_errors, plain_fit = subset.errors(model)
    if not excess(plain_errors) > 2:
        return model
    robust = copy.deepcopy(model)
    robust.noise_model = Noise(dof=3.0).standardising(y)
    robust = scales(subset, robust.reset(subset.rows))
    errors = subset.errors(robust)[0]
    misses_signal = t_statistic(errors.square() - plain_errors.square()) > 3
    if misses_signal or not excess(errors) > 3 or (wanted == "auto" and is_skewed(errors)):
        return model
    robust = _under(subset, robust, robust.noise_model)
    return robust if subset.errors(robust)[1] > plain_fit + 0.3 else model


def counts(subset: Subset, model: Exact, wanted: Likelihood) -> Exact:
    """Try the target as counts, if it has whole numbers that come near zero."""
    y = subset.table.y
    whole = bool(((y >= 0) & (y == y.round())).all())
    if wanted == "count" and not whole:
        raise UserError("--model.likelihood count needs a target of whole numbers from 0.")
    may_be = wanted == "auto" and whole and _nears_zero(y) and y.quantile(0.05) < 20
    if not (wanted == "count" or may_be):
        return model
    counted = _under(subset, model, Noise(counts=True).standardising(y))
    (y, own), (_, plain) = subset.held_out(counted), subset.held_out(model)
    gain = _total(own.log_prob(y)) - _total((plain.cdf(y + 0.5) - plain.cdf(y - 0.5)).log())
    # Many zeros can buy likelihood for a distribution that is far out in its mean and its spread.
    error = _rms(y - plain.mean)
    is_close = _rms(y - own.mean) < 1.1 * error and _rms(own.stddev) < 1.5 * error
    pays = gain > -0.02 * len(y) and is_close and _keeps_average(y, own.mean)
    return counted if wanted == "count" or pays else model


def warp(subset: Subset, model: Exact, wanted: Likelihood) -> Exact:
    """Try a warp of the target, if it is positive and comes near zero."""
    y = subset.table.y
    positive = bool((y > 0).all())
    if wanted == "warped" and not positive:
        raise UserError("--model.likelihood warped needs a target of numbers above 0.")
    may_be = wanted == "auto" and positive and _nears_zero(y) and not model.noise_model.counts
    if not (wanted == "warped" or may_be):
        return model
    knees = float(y.median()), 100 * float(y.max())
    warped = [_under(subset, model, Noise(knee=knee).standardising(y)) for knee in knees]
    y, plain = subset.held_out(model)
    tried = [(each, subset.held_out(each)[1]) for each in warped]
    best, own = max(tried, key=lambda pair: _total(pair[1].log_prob(y)))
    gain = (_total(own.log_prob(y)) - _total(plain.log_prob(y)) - LEAST_GAIN) / len(y)
    pays = gain > (0.02 if _rms(y - own.mean) < 1.03 * _rms(y - plain.mean) else 0.25)
    return best if wanted == "warped" or (pays and _keeps_average(y, own.mean)) else model


def scatter(subset: Subset, model: Exact, wanted: Likelihood) -> Exact:
    """Try heavy tails, or noise that varies, whichever the errors point to more."""
    now, count = model.noise_model, len(subset.rows.x)
    if now.counts or wanted not in ("auto", "student_t", "heteroscedastic"):
        return model
    rows, marginals = subset.rows, model.left_out(subset.rows)
    noise, options = model.noise.detach(), list[tuple[float, Noise]]()
    # Where a large table's subset errs mostly for want of rows, the "noise" is the function's own
    # detail, and weights against it would blur the mean. Validation rows judge it later.
    is_sparse = len(subset.table.x) > 8 * count and marginals[1].mean() > 3 * noise.mean()
    if wanted == "auto" and is_sparse:
        return model
    if now.spread is None and wanted != "student_t":
        varying, price = now.varying(rows.x, rows.y, *marginals, noise)
        options.append((_log_likelihood(varying, rows, marginals, noise) - price, varying))
    if not now.knee and wanted != "heteroscedastic":
        options.append(_tails(subset, model)[:2])
    before = _log_likelihood(now, rows, marginals, noise)
    fit, best = max(options, key=lambda option: option[0], default=(before, now))
    gains_tails = best.dof and not now.dof
    least = least_gain(count, 0.05) if gains_tails else least_gain(count)
    if wanted == "auto" and fit - before < least:
        return model
    changed = _under(subset, model, best)
    if wanted == "auto" and gains_tails:  # They move f from the mean towards the mode.
        own, plain = (_rms(rows.y - subset.held_out(each)[1].mean) for each in (changed, model))
        if own > 1.005 * plain or is_skewed(subset.errors(changed)[0]):
            light = [each for fit, each in options if not each.dof and fit - before > least / 2]
            return _under(subset, model, light[0]) if light else model
    return changed


def _tails(subset: Subset, model: Exact) -> tuple[float, Noise, float]:
    """The best fit of Student-t noise, that noise, and the factor on its variance."""
    rows, marginals = subset.rows, model.left_out(subset.rows)
    tried = [
        (_log_likelihood(tailed, rows, marginals, factor * model.noise.detach()), tailed, factor)
        for tailed in (replace(model.noise_model, dof=dof) for dof in _DOFS)
        for factor in (1.0, 0.7, 0.4, 0.1, 0.01)
    ]
    return max(tried, key=lambda entry: entry[0])


def _under(subset: Subset, model: Exact, noise_model: Noise) -> Exact:
    """A copy of a model, fitted under another noise model."""
    changed = copy.deepcopy(model)
    changed.noise_model = noise_model
    if noise_model.counts:  # From too low a dispersion, the kernel would chase single counts.
        y, plain = subset.held_out(model)
        dispersion = (_rms(y - plain.mean) ** 2 - float(y.mean())) / (_rms(plain.mean) ** 2 + 1e-3)
        changed.log_noise.data.fill_(math.log(max(dispersion, 0.2)))
        changed.kernel.outputscale = 0.3
    for _ in range(2 if noise_model.dof else 0):
        _, changed.noise_model, factor = _tails(subset, changed)
        changed.log_noise.data += math.log(factor)
        subset.fit(changed, 15)
    subset.fit(changed, 20)
    return changed


def _log_likelihood(
    noise_model: Noise, rows: Rows, marginals: tuple[Tensor, Tensor], noise: Tensor
) -> float:
    predicted = noise_model.predictive(rows.x, *marginals, rows.noise(noise))
    return float(predicted.log_prob(rows.y).sum())


def _nears_zero(y: Tensor) -> bool:
    return bool(y.quantile(0.05) < y.median() / 2 or y.median() == 0)


def _keeps_average(y: Tensor, means: Tensor) -> bool:
    return bool((means.sum() / y.sum()).log().abs() < math.log(1.5))


def _total(log_probs: Tensor) -> float:
    return float(log_probs.clamp(min=-1e3).sum())


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
