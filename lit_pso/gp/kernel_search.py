"""Changes to a kernel. Each takes a model, and gives it or a better one.

A change stays if it raises the evidence by more than its new parameters could by chance.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.noise import LEAST_GAIN
from lit_pso.gp.seasons import strongest_frequency
from lit_pso.gp.structure import StructuredKernel
from lit_pso.gp.subset import Subset, predictive

WIDE = 24  # With more inputs than this, a subset cannot be trusted to give each a lengthscale.
_LATEST = 0.15  # The share of a series on which forecasts are judged.


def scales(subset: Subset, model: Exact) -> Exact:
    """Start from long and from short lengthscales, since the evidence has several optima."""
    count, width = subset.rows.x.shape
    starts = [model]
    if width > WIDE and isinstance(model.kernel, StructuredKernel):
        shared = _grown(subset, model, shared=True)
        shared.kernel.base_kernel.lengthscale = math.sqrt(width)
        return subset.best(shared, [model] if 4 * width < count else [], price=width)
    if (spacing := 6 * count ** (-1 / width)) < 1.5:
        starts.append(short := copy.deepcopy(model))
        for part in short.kernel.modules():
            if getattr(part, "has_lengthscale", False) and type(part).__name__ != "PeriodicKernel":
                part.raw_lengthscale.data += (
                    math.log(spacing / 2) * part.raw_lengthscale.requires_grad
                )
    return subset.best(model, starts[1:], price=1)


def linear(subset: Subset, model: Exact) -> Exact:
    """Add a linear part, which many inputs need and a few can do without."""
    if subset.rows.x.shape[1] <= WIDE:
        return model
    grown = _grown(subset, model, linear=True)
    grown.kernel.extras["linear"].outputscale = model.kernel.outputscale.detach() / 2
    return subset.best(model, [grown], price=-1)


def season(subset: Subset, model: Exact, times: Sequence[int]) -> Exact:
    """Add the period that stands out most in the spectrum along one of the `times`."""
    kernel, x = model.kernel, subset.table.x.double().numpy(force=True)
    count, y = kernel.structure.seasons, model.noise_model.bulk_targets(subset.table.y)[:, 0]
    parts = (part for name, part in kernel.extras.items() if name.startswith("season"))
    known = [float(part.base_kernel.frequency.detach()) for part in parts]
    others = x[:, : WIDE if x.shape[1] > 1 else 0]
    found = [
        (*strongest_frequency(x[:, t], y.numpy(force=True), others, known), t)
        for t in ([kernel.structure.time] if count else times)
    ]
    frequency, power, harmonic, time = max(found, key=lambda entry: entry[1], default=(0, 0, 0, 0))
    if not frequency:
        return model
    grown = _grown(subset, model, seasons=count + 1, time=time)
    span = float(x[:, time].max() - x[:, time].min())
    part = grown.kernel.extras[f"season {count + 1}"]
    part.base_kernel.tune(frequency, span, harmonic)
    part.base_kernel.lengthscale, part.outputscale = 2 * span, max(4 * power / len(x), 1e-5)
    # The base may have followed the season so far. It starts again, above the period.
    scales = grown.kernel.base_kernel.raw_lengthscale.data[0]
    scales[time % len(scales)].clamp_(min=math.log(3 / frequency))
    return subset.best(model, [grown], price=2 * LEAST_GAIN)


def trend(subset: Subset, model: Exact, time: int) -> Exact:
    """Add a line and a slow curve to a series, if they help to forecast its latest rows."""
    time = model.kernel.structure.time if model.kernel.structure.seasons else time
    grown = _grown(subset, model, linear=True, trend=True, time=time)
    extras, scale = grown.kernel.extras, float(model.kernel.outputscale.detach())
    extras["linear"].outputscale, extras["trend"].outputscale = 0.3, 0.3
    extras["trend"].base_kernel.lengthscale = 3.0
    grown.kernel.outputscale = min(scale, 3 * float(model.noise.detach().mean()))
    scales = grown.kernel.base_kernel.raw_lengthscale.data[0]
    scales[time % len(scales)].clamp_(max=-2)
    grown.kernel.base_kernel.alpha = 1.0
    return subset.best(model, [grown], price=0, bonus=lambda m: 10 * _forecast(subset, m, time))


def fine(subset: Subset, model: Exact) -> Exact:
    """Add a rougher part with lengthscales of its own, as for a place beside other inputs."""
    (count, width), kernel = subset.rows.x.shape, model.kernel
    if not 1 < width <= WIDE or count < 150 or kernel.structure.shared:
        return model
    grown, scales = _grown(subset, model, fine=True), kernel.base_kernel.lengthscale.detach()
    part = grown.kernel.extras["fine"]
    part.base_kernel.lengthscale = scales.square() / scales.min() / 3
    part.outputscale = (model.noise.mean() + kernel.outputscale / 30).detach()
    grown.kernel.base_kernel.lengthscale = scales.maximum(scales.median())
    return subset.best(model, [grown], price=2 * LEAST_GAIN + width)


def _forecast(subset: Subset, model: Exact, time: int) -> float:
    """The mean log-likelihood of the latest rows, given the earlier ones."""
    earlier, latest = split_in_time(subset.rows, time)
    if not (len(earlier.x) and len(latest.x)) or latest.y.shape[1] > 1:
        return 0.0
    marginals = model.marginals(earlier, latest.x)
    return float(predictive(model, latest, marginals).log_prob(latest.y).clamp(min=-1e3).mean())


def _grown(subset: Subset, model: Exact, **changes: Any) -> Exact:
    grown = copy.deepcopy(model)
    grown.kernel = model.kernel.grown(subset.rows.x.shape[1], **changes)
    return grown


def split_in_time(rows: Rows, time: int) -> tuple[Rows, Rows]:
    """The earlier rows, and the latest."""
    t = rows.x[:, time]
    latest = t > t.max() - _LATEST * (t.max() - t.min())
    return rows.take(~latest), rows.take(latest)
