"""A GP's inputs in a table's terms: which are times, and what the kernel does with each."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from lit_pso.data import Schema
from lit_pso.data.scaling import InputScaling
from lit_pso.gp.kernel_search import WIDE
from lit_pso.gp.structure import StructuredKernel


def time_axes(schema: Schema, x: Tensor) -> tuple[list[int], bool]:
    """The inputs that may have seasons, and whether the first is the time of a series.

    That is a date, or else an input at even steps. Without one, each of a few inputs is tried.
    """
    names, dates, even, numbers = schema.feature_names, [], [], []
    for column in schema.inputs:
        if not column.categories and (column.date_format or len(schema.inputs) <= WIDE):
            steps = x[:, place := names.index(column.name)].unique().diff()
            regular = (
                len(steps) > max(20, len(x) / 20)
                and (steps / steps.min() < 1.01).double().mean() > 0.6
            )
            dates += [place] * bool(column.date_format)
            even += [place] * bool(
                regular and (len(schema.inputs) == 1 or len(steps) > 0.9 * len(x))
            )
            numbers.append(place)
    series = dates or even
    return series or numbers * (len(numbers) <= 3), bool(series)


def described(kernel: Kernel, schema: Schema, scaling: InputScaling) -> str:
    """The kernel's parts in a line, with periods in the data's units."""
    if not isinstance(kernel, StructuredKernel):
        return type(kernel.base_kernel).__name__
    names, time = schema.feature_names, kernel.structure.time

    def along(scales: Tensor) -> str:
        if scales.numel() < len(names):
            return "all inputs alike"
        order = scales.flatten().argsort().tolist()
        return ", ".join([names[i] for i in order if scales[0, i] < 10 * scales.min()][:4])

    words = [f"smooth in {along(kernel.base_kernel.lengthscale)}"]
    extras: dict[str, Any] = dict(kernel.extras)
    for name, part in extras.items():
        if name.startswith("season"):
            period = float(scaling.std[time] / part.base_kernel.frequency)
            unit = " days" * any(c.date_format and c.name == names[time] for c in schema.inputs)
            words.append(f"a season of {period:.5g}{unit} in {names[time]}")
        elif name == "fine":
            words.append(f"fine detail in {along(part.base_kernel.lengthscale)}")
        else:
            words.append("a linear part" if name == "linear" else f"a slow trend in {names[time]}")
    return " + ".join(words)
