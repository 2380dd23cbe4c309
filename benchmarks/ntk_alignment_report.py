"""The tables and figures of `benchmarks.ntk_alignment`."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

TOP, PIXELS = 20, 2000
BANDS = (5, 20, 100)
BAND_NAMES = [f"{a + 1} to {b}" for a, b in itertools.pairwise((0, *BANDS))] + ["the rest"]


class Run(NamedTuple):
    """What tells one run from another."""

    loss: str
    optimizer: str
    depth: int
    seed: int


Series = dict[str, Tensor]
Groups = dict[str, dict[int, Series]]


def report(results: dict[Run, Series], folder: Path) -> None:
    """Print the tables and write the figures."""
    groups: Groups = {}
    for (loss, optimizer, depth), runs in itertools.groupby(results, key=lambda run: run[:3]):
        seeds = [results[run] for run in runs]
        stacked = {name: torch.stack([seed[name] for seed in seeds]) for name in seeds[0]}
        groups.setdefault(f"{loss}, {optimizer}", {})[depth] = stacked
    print_tables(groups)
    figures = {"energy": energy_figure, "force": force_figure, "eigenfunctions": pictures_figure}
    folder.mkdir(parents=True, exist_ok=True)
    for name, draw in figures.items():
        path = folder / f"ntk_{name}.png"
        draw(groups).savefig(path, dpi=90)
        Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def spread(values: Tensor, digits: int = 2) -> str:
    """A mean and a standard deviation."""
    return f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"


def print_tables(groups: Groups) -> None:
    """Print means and standard deviations over the seeds, as Markdown."""
    print(f"By chance the top {TOP} of {PIXELS} hold {TOP / PIXELS:.3f}.")
    print("| Training | Depth | Energy, start | Highest | End | Alignment, start | End | Error |")
    for setting, depths in groups.items():
        for depth, series in depths.items():
            energy, alignment = series["energy"], series["alignment"]
            cells = [spread(e) for e in (energy[:, 0], energy.amax(1), energy[:, -1])]
            cells += [spread(a, 3) for a in (alignment[:, 0], alignment[:, -1])]
            print(
                "|", " | ".join([setting, str(depth), *cells, spread(series["error"][:, -1])]), "|"
            )
    print("\n| Training | Depth |", " | ".join(BAND_NAMES), "|")
    for (setting, depths), depth in itertools.product(groups.items(), (2, 6)):
        force = depths[depth]["force"]
        cells = [f"{left:.0e}" for left in (force[:, -1] / force[:, 0]).mean(0)]
        print("|", " | ".join([setting, str(depth), *cells]), "|")


def energy_figure(groups: Groups) -> Figure:
    """Draw the target's energy in the top eigenfunctions over time, for each depth."""
    figure, [panels] = _panels(groups, f"target's energy in the top {TOP}")
    for axes, depths in zip(panels, groups.values(), strict=True):
        for depth, series in depths.items():
            _band(axes, series["step"][0], series["energy"], f"depth {depth}")
        axes.axhline(TOP / PIXELS, color="0.5", linestyle=":", label="chance")
    panels[0].legend(frameon=False)
    return figure


def force_figure(groups: Groups) -> Figure:
    """Draw the net force along each band of eigenfunctions over time, relative to its start."""
    figure, rows = _panels(groups, "net force left, depth 2", "net force left, depth 6")
    for panels, depth in zip(rows, (2, 6), strict=True):
        for axes, depths in zip(panels, groups.values(), strict=True):
            force = depths[depth]["force"]
            for name, left in zip(BAND_NAMES, (force / force[:, :1]).unbind(2), strict=True):
                _band(axes, depths[depth]["step"][0], left, name)
            axes.set(yscale="log", ylim=(1e-6, 3))
    rows[1][3].legend(frameon=False, title="eigenfunctions", loc="lower left", ncols=2, fontsize=8)
    return figure


def pictures_figure(groups: Groups) -> Figure:
    """Draw the first seed's output and top eigenfunctions at depth 6, before and after."""
    descent, adam = (groups[f"least squares, {name}"][6]["pictures"][0] for name in ("GD", "Adam"))
    rows = {"start": descent[0], "after GD": descent[1], "after Adam": adam[1]}
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(len(rows), descent.shape[1], subplot_kw={"xticks": [], "yticks": []})
    for row, (name, (output, *functions)) in zip(panels, rows.items(), strict=True):
        row[0].imshow(output, origin="lower", cmap="gray", aspect="auto")
        row[0].set_ylabel(name)
        for axes, values in zip(row[1:], functions, strict=True):
            axes.imshow(values, origin="lower", cmap="RdBu_r", vmin=-3, vmax=3, aspect="auto")
    for rank, axes in enumerate(panels[0]):
        axes.set_title(f"no. {rank}" if rank else "output")
    return figure


def _panels(groups: Groups, *labels: str) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(10, 0.6 + 2.4 * len(labels)), layout="constrained")
    rows = figure.subplots(len(labels), len(groups), sharex=True, sharey=True, squeeze=False)
    rows[0, 0].set_xscale("symlog", linthresh=10, linscale=0.4)
    for top, bottom, setting in zip(rows[0], rows[-1], groups, strict=True):
        top.set_title(setting)
        bottom.set_xlabel("step")
    for left, label in zip(rows[:, 0], labels, strict=True):
        left.set_ylabel(label)
    return figure, rows.tolist()


def _band(axes: Axes, steps: Tensor, seeds: Tensor, label: str) -> None:
    axes.plot(steps, seeds.mean(0), label=label)
    axes.fill_between(steps, *seeds.aminmax(dim=0), alpha=0.2, linewidth=0)
