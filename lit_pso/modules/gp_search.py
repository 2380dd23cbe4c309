"""The phase in which a GP on a table finds its structure, and the words for what it found."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_pso.core.phase import Phase
from lit_pso.core.seeding import seeded
from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import InputScaling
from lit_pso.gp.exact import Exact, Rows, with_neighbours
from lit_pso.gp.search import WIDE, Search
from lit_pso.gp.structure import StructuredKernel

if TYPE_CHECKING:
    from lit_pso.modules.gp import GPModule

SEARCH_ROWS, POOL_ROWS = 512, 100_000
_SKEWED = 0.12  # Nats that an asinh must add to a column's Gaussian likelihood to be worth a try.


def search_phase(module: "GPModule", train: Batch) -> Phase:
    """One step for each change that may be tried. The module holds the best model so far."""
    pool, count = train[:POOL_ROWS], min(SEARCH_ROWS, module.hyper_rows)
    times, is_series = time_axes(module.inputs, pool.x)

    def search(near: bool = is_series) -> Search:
        rows, steps = module.regressed(module.scaled_rows(pool)), module.hyper_steps
        with seeded(module.device, module.progress.seed, "subset"):
            chosen = neighbourly(module.exact, rows, count) if near else slice(count)
        unseen = torch.ones_like(rows.x[:, 0], dtype=torch.bool)
        unseen[chosen] = False
        some, others = module.counted(rows.take(chosen)), rows.take(unseen).take(slice(8192))
        return Search(some, rows, others, times, is_series, module.wanted_law, steps)

    def bend(model: Exact) -> Exact:
        """Straighten skewed inputs, such as sizes, whose ratios then become differences."""
        with module.device:
            before, bent = module.scaling, InputScaling(module.inputs.features)
        bent.fit(train.x.to(module.device), _SKEWED, spare=times if is_series else [])
        if len(before.mean) > WIDE or torch.equal(bent.mean, before.mean):
            return model
        plain, module.scaling = search().fitted(model), bent
        straightened = module.fresh_exact()
        if search().fitted(straightened) > plain + 2:
            return straightened
        module.scaling = before
        return model

    def change(name: str, near: bool = is_series) -> Callable[[Exact], Exact]:
        return lambda model: getattr(search(near), name)(model)

    law = [change("link"), change("scatter"), change("scatter")] * (module.wanted_law != "gaussian")
    first = [change("scales"), *[change("outliers")] * bool(law)]
    changes = [*first, *law]
    if isinstance(module.gp.covar_module, StructuredKernel):
        seasons = [change("season")] * 3 * bool(times)
        parts = [change("linear"), *seasons, change("trend"), change("fine", near=True)]
        changes = [*first, bend, *law[:1], *parts, *law[1:]]

    def step(batch: object, index: int) -> None:
        module.adopt(changes[index](module.exact))

    return Phase("structure", len(changes), step, shared_noise=True, settle=module.fit_sketch)


def neighbourly(model: Exact, rows: Rows, count: int) -> Tensor:
    """The indices of a subset that holds near neighbours, as the finest part of the kernel sees."""
    finest = dict(getattr(model.kernel, "extras", {})).get("fine", model.kernel).base_kernel
    scales = finest.lengthscale.detach() if isinstance(model.kernel, StructuredKernel) else 1
    return with_neighbours(rows.x / scales, count)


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


def described(model: Exact, schema: Schema, scaling: InputScaling) -> str:
    """The kernel's parts in a line, with periods in the data's units."""
    if not isinstance(kernel := model.kernel, StructuredKernel):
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
