"""Finding a kernel's structure and the noise's law, one change at a time, on a subset of the rows.

A change to the kernel stays if it raises the evidence by more than its new parameters could by
chance. A change to the law stays if it predicts each row better from the others.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from gpytorch.kernels import RQKernel
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.kernels import initialize_kernel
from lit_pso.gp.noise import LEAST_GAIN, Noise, least_gain
from lit_pso.gp.outliers import excess, is_skewed, robust_std, t_statistic
from lit_pso.gp.seasons import strongest_frequency
from lit_pso.gp.structure import StructuredKernel

Likelihood = Literal["auto", "gaussian", "student_t", "heteroscedastic", "warped", "count"]

WIDE = 24  # With more inputs than this, a subset cannot be trusted to give each a lengthscale.
_STEPS, _PULL = 40, 0.25
_DOFS = 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 10.0
_LATEST = 0.15  # The share of a series on which forecasts are judged.


@dataclass
class Search:
    """The changes to try. Each takes a model, and gives it or a better one.

    Attributes:
        rows: The subset that models are fitted to.
        all_rows: Many more rows, for spectra.
        others: Some of those that are not in the subset, among which rare outliers show.
        times: The inputs along which there may be seasons.
        is_series: Whether the first of those is the time of a series.
        likelihood: The law that the user asks for.
        steps: The most steps in one model's fit.
    """

    rows: Rows
    all_rows: Rows
    others: Rows
    times: Sequence[int] = ()
    is_series: bool = False
    likelihood: Likelihood = "gaussian"
    steps: int = _STEPS

    def fitted(self, model: Exact, steps: int | None = None) -> float:
        """Fit a model in place, and give its score."""
        pull = _PULL if isinstance(model.kernel, StructuredKernel) else 0.0
        return model.fit(self.rows, min(self.steps, steps or _STEPS), pull)

    def scales(self, model: Exact) -> Exact:
        """Start from long and from short lengthscales, since the evidence has several optima."""
        count, width = self.rows.x.shape
        starts = [model]
        if width > WIDE and isinstance(model.kernel, StructuredKernel):
            shared = self._grown(model, shared=True)
            shared.kernel.base_kernel.lengthscale = math.sqrt(width)
            return (
                self._best(shared, [model], price=width)
                if 4 * width < count
                else self._best(shared)
            )
        if (spacing := 6 * count ** (-1 / width)) < 1.5:
            starts.append(short := copy.deepcopy(model))
            for part in short.kernel.modules():
                if (
                    getattr(part, "has_lengthscale", False)
                    and type(part).__name__ != "PeriodicKernel"
                ):
                    part.raw_lengthscale.data += (
                        math.log(spacing / 2) * part.raw_lengthscale.requires_grad
                    )
        return self._best(model, starts[1:], price=1)

    def outliers(self, model: Exact) -> Exact:
        """Start again under Student-t noise if gross errors, on both sides, swamp the rest.

        What was learnt with them is worthless, down to the target's scale. Gross errors on one
        side are part of the mean, and stay with least squares.
        """
        y, is_free = self.all_rows.y, self.likelihood == "auto"
        if not (is_free or self.likelihood == "student_t") or not robust_std(y - y.median()):
            return model
        plain_errors, plain_fit = self._judged(model)
        if not excess(plain_errors) > 2:
            return model
        robust = copy.deepcopy(model)
        robust.law = Noise(dof=3.0).standardising(y)
        start(robust, self.rows)
        robust = self.scales(robust)
        errors = self._judged(robust)[0]
        misses_signal = t_statistic(errors.square() - plain_errors.square()) > 3
        if misses_signal or not excess(errors) > 3 or (is_free and is_skewed(errors)):
            return model
        robust = self._with_law(robust, robust.law, keep_scaling=True)
        return robust if self._judged(robust)[1] > plain_fit + 0.3 else model

    def linear(self, model: Exact) -> Exact:
        """Add a linear part, which many inputs need and a few can do without."""
        if self.rows.x.shape[1] <= WIDE:
            return model
        grown = self._grown(model, linear=True)
        grown.kernel.extras["linear"].outputscale = model.kernel.outputscale.detach() / 2
        return self._best(model, [grown], price=-1)

    def season(self, model: Exact) -> Exact:
        """Add the period that stands out most in the spectrum."""
        kernel, x = model.kernel, self.all_rows.x.double().numpy(force=True)
        count, y = kernel.structure.seasons, model.law.bulk_targets(self.all_rows.y)[:, 0]
        parts = (part for name, part in kernel.extras.items() if name.startswith("season"))
        known = [float(part.base_kernel.frequency.detach()) for part in parts]
        found = [
            (
                *strongest_frequency(
                    x[:, t], y.numpy(force=True), x[:, : WIDE * (x.shape[1] > 1)], known
                ),
                t,
            )
            for t in ([kernel.structure.time] if count else self.times)
        ]
        frequency, power, time = max(found, key=lambda entry: entry[1], default=(0, 0, 0))
        if not frequency:
            return model
        grown, span = (
            self._grown(model, seasons=count + 1, time=time),
            float(x[:, time].max() - x[:, time].min()),
        )
        part = grown.kernel.extras[f"season {count + 1}"]
        part.base_kernel.tune(frequency, span)
        part.base_kernel.lengthscale, part.outputscale = 2 * span, max(4 * power / len(x), 1e-5)
        # The base may have followed the season so far. It starts again, above the period.
        scales = grown.kernel.base_kernel.raw_lengthscale.data[0]
        scales[time % len(scales)].clamp_(min=math.log(3 / frequency))
        return self._best(model, [grown], price=2 * LEAST_GAIN)

    def trend(self, model: Exact) -> Exact:
        """Add a line and a slow curve to a series, if they help to forecast its latest rows."""
        if not self.is_series:
            return model
        time = model.kernel.structure.time if model.kernel.structure.seasons else self.times[0]
        grown = self._grown(model, linear=True, trend=True, time=time)
        extras, scale = grown.kernel.extras, float(model.kernel.outputscale.detach())
        extras["linear"].outputscale, extras["trend"].outputscale = 0.3, 0.3
        extras["trend"].base_kernel.lengthscale = 3.0
        grown.kernel.outputscale = min(scale, 3 * float(model.noise.detach().mean()))
        grown.kernel.base_kernel.raw_lengthscale.data[
            0, time % len(grown.kernel.base_kernel.lengthscale[0])
        ].clamp_(max=-2)
        grown.kernel.base_kernel.alpha = 1.0
        return self._best(model, [grown], price=0, bonus=lambda m: 10 * self.forecast(m, time))

    def fine(self, model: Exact) -> Exact:
        """Add a rougher part with lengthscales of its own, as for a place beside other inputs."""
        (count, width), kernel = self.rows.x.shape, model.kernel
        if not 1 < width <= WIDE or count < 150 or kernel.structure.shared:
            return model
        grown, scales = self._grown(model, fine=True), kernel.base_kernel.lengthscale.detach()
        part = grown.kernel.extras["fine"]
        part.base_kernel.lengthscale = scales.square() / scales.min() / 3
        part.outputscale = (model.noise.mean() + kernel.outputscale / 30).detach()
        grown.kernel.base_kernel.lengthscale = scales.maximum(scales.median())
        return self._best(model, [grown], price=2 * LEAST_GAIN + width)

    def forecast(self, model: Exact, time: int) -> float:
        """The mean log-likelihood of the latest rows, given the earlier ones."""
        earlier, latest = split_in_time(self.rows, time)
        if not (len(earlier.x) and len(latest.x)) or latest.y.shape[1] > 1:
            return 0.0
        marginals = model.marginals(earlier, latest.x)
        law = model.law.predictive(latest.x, *marginals, model.noise.detach())
        return float(law.log_prob(latest.y).clamp(min=-1e3).mean())

    def link(self, model: Exact) -> Exact:
        """Try the target as counts, or warped where it is positive."""
        y, wanted = self.all_rows.y, self.likelihood
        whole, positive = bool(((y >= 0) & (y == y.round())).all()), bool((y > 0).all())
        if (wanted == "count" and not whole) or (wanted == "warped" and not positive):
            needs = "whole numbers from 0" if wanted == "count" else "numbers above 0"
            raise UserError(f"--model.likelihood {wanted} needs a target of {needs}.")
        near_zero = bool(y.quantile(0.05) < y.median() / 2 or y.median() == 0)
        if wanted == "count" or (
            wanted == "auto" and whole and near_zero and y.quantile(0.05) < 20
        ):
            counted = self._with_law(model, Noise(counts=True))
            gain = self._held_out(counted)[0] - self._held_out(model, cells=True)[0]
            pays = gain > -0.02 * len(self.rows.x) and self._keeps_moments(counted, model)
            if wanted == "count" or pays:
                return counted
        if not (wanted == "warped" or (wanted == "auto" and positive and near_zero)):
            return model
        knees = float(y.median()), 100 * float(y.max())
        warped = [self._with_law(model, Noise(knee=knee)) for knee in knees]
        (fit, error), best = max(((self._held_out(m), m) for m in warped), key=lambda pair: pair[0])
        plain_fit, plain_error = self._held_out(model)
        gain = (fit - plain_fit - LEAST_GAIN) / len(self.rows.x)
        pays = gain > (0.02 if error < 1.03 * plain_error else 0.25)
        return best if wanted == "warped" or (pays and self._keeps_moments(best, model)) else model

    def scatter(self, model: Exact) -> Exact:
        """Try heavy tails, or noise that varies, whichever the errors point to more."""
        law, wanted, count = model.law, self.likelihood, len(self.rows.x)
        if law.counts or wanted not in ("auto", "student_t", "heteroscedastic"):
            return model
        rows, marginals = self._counted(model)
        noise, options = model.noise.detach(), list[tuple[float, Noise]]()
        # Where a large table's subset errs mostly for want of rows, the "noise" is the function's
        # own detail, and weights against it would blur the mean. Validation rows judge it later.
        is_sparse = len(self.all_rows.x) > 8 * count and marginals[1].mean() > 3 * noise.mean()
        if wanted == "auto" and is_sparse:
            return model
        if law.spread is None and wanted != "student_t":
            varying, price = law.varying(rows.x, rows.y, *marginals, noise)
            options.append((_log_likelihood(varying, rows, marginals, noise) - price, varying))
        if not law.knee and wanted != "heteroscedastic":
            options.append(self._tails(model)[:2])
        before = _log_likelihood(law, rows, marginals, noise)
        fit, best = max(options, key=lambda option: option[0], default=(before, law))
        least = least_gain(count, 0.05) if best.dof and not law.dof else least_gain(count)
        if wanted == "auto" and fit - before < least:
            return model
        changed = self._with_law(model, best, keep_scaling=True)
        if wanted == "auto" and best.dof and not law.dof:
            # Heavy tails move f from the mean towards the mode.
            is_worse = self._held_out(changed)[1] > 1.005 * self._held_out(model)[1]
            if is_worse or is_skewed(self._judged(changed)[0]):
                light = (law for fit, law in options if not law.dof and fit - before > least / 2)
                other = next(light, None)
                return self._with_law(model, other, keep_scaling=True) if other else model
        return changed

    def _tails(self, model: Exact) -> tuple[float, Noise, float]:
        """The best fit of Student-t noise, its law, and the factor on its variance."""
        rows, marginals = self._counted(model)
        tried = [
            (_log_likelihood(law, rows, marginals, factor * model.noise.detach()), law, factor)
            for law in (replace(model.law, dof=dof) for dof in _DOFS)
            for factor in (1.0, 0.7, 0.4, 0.1, 0.01)
        ]
        return max(tried, key=lambda entry: entry[0])

    def _with_law(self, model: Exact, law: Noise, keep_scaling: bool = False) -> Exact:
        changed = copy.deepcopy(model)
        changed.law = law if keep_scaling else law.standardising(self.all_rows.y)
        if law.counts:
            changed.log_noise.data.fill_(-1.5)
            changed.kernel.outputscale = 0.3
        for _ in range(2 if law.dof else 0):
            _, changed.law, factor = self._tails(changed)
            changed.log_noise.data += math.log(factor)
            self.fitted(changed, 15)
        self.fitted(changed, 20)
        return changed

    def _counted(self, model: Exact) -> tuple[Rows, tuple[Tensor, Tensor]]:
        """The rows that count, and the marginals of f at each when it is left out."""
        kept = slice(None) if self.rows.mask is None else self.rows.mask
        mean, variance = model.left_out(self.rows)
        return self.rows.take(kept), (mean[kept], variance[kept])

    def _held_out(self, model: Exact, cells: bool = False) -> tuple[float, float]:
        """The rows' log-likelihood, as masses if they are `cells`, and their RMSE."""
        rows, marginals = self._counted(model)
        law = model.law.predictive(rows.x, *marginals, model.noise.detach())
        each = (
            (law.cdf(rows.y + 0.5) - law.cdf(rows.y - 0.5)).log() if cells else law.log_prob(rows.y)
        )
        return float(each.clamp(min=-1e3).sum()), float((rows.y - law.mean).square().mean().sqrt())

    def _keeps_moments(self, model: Exact, plain: Exact) -> bool:
        """Whether a link's held-out means, and for counts their spread, are of the right size.

        A link can gain likelihood by its shape near zero, and be far out in both.
        """
        rows, marginals = self._counted(model)
        law = model.law.predictive(rows.x, *marginals, model.noise.detach())
        if model.law.counts:
            error = self._held_out(plain)[1]
            if law.stddev.square().mean().sqrt() > 1.5 * error:
                return False
            if self._held_out(model)[1] > 1.1 * error:
                return False
        return bool((law.mean.sum() / rows.y.sum()).log().abs() < math.log(1.5))

    def _judged(self, model: Exact) -> tuple[Tensor, float]:
        """The held-out errors of the subset and the other rows, and their mean log-likelihood."""
        parts = [self._counted(model), (self.others, model.marginals(self.rows, self.others.x))]
        errors, fits = [], []
        for rows, marginals in parts:
            weight = torch.ones_like(rows.y) if rows.weight is None else rows.weight[:, None]
            law = model.law.predictive(rows.x, *marginals, model.noise.detach() / weight)
            errors.append((rows.y - law.mean) * weight.sqrt())
            fits.append(law.log_prob(rows.y).clamp(min=-1e3))
        return torch.cat(errors)[:, 0], float(torch.cat(fits).mean())

    def _grown(self, model: Exact, **changes: Any) -> Exact:
        grown = copy.deepcopy(model)
        grown.kernel = model.kernel.grown(self.rows.x.shape[1], **changes)
        return grown

    def _best(
        self,
        model: Exact,
        rivals: Sequence[Exact] = (),
        price: float = 0.0,
        bonus: Callable[[Exact], float] = lambda model: 0.0,
    ) -> Exact:
        scores = [self.fitted(each) + bonus(each) for each in (model, *rivals)]
        scores[0] += price
        return [model, *rivals][scores.index(max(scores))]


@torch.no_grad()
def start(model: Exact, rows: Rows) -> None:
    """Set a model's hyperparameters to their starting values."""
    initialize_kernel(model.kernel, rows.x, model.law.bulk_targets(rows.y).to(rows.x))
    model.log_noise.fill_((0.1 * model.kernel.outputscale).log())
    for parameter in model.mean.parameters():
        parameter.zero_()
    for part in model.kernel.modules():
        if isinstance(part, RQKernel) and isinstance(model.kernel, StructuredKernel):
            part.raw_alpha.zero_()


def split_in_time(rows: Rows, time: int) -> tuple[Rows, Rows]:
    """The earlier rows, and the latest."""
    t = rows.x[:, time]
    latest = t > t.max() - _LATEST * (t.max() - t.min())
    return rows.take(~latest), rows.take(latest)


def _log_likelihood(
    law: Noise, rows: Rows, marginals: tuple[Tensor, Tensor], noise: Tensor
) -> float:
    noise = noise if rows.weight is None else noise / rows.weight[:, None]
    return float(law.predictive(rows.x, *marginals, noise).log_prob(rows.y).sum())
