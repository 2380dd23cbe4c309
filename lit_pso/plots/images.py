"""Figures of image classifiers. Class names are drawn as text, never as maths."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

_MAX_NAMED = 20


def patches_figure(sets: Sequence[Tensor]) -> Figure:
    """Mosaics of (n, C, size, size) inducing patches and orthogonal ones, each at full contrast."""
    figure = Figure(figsize=(4 * len(sets), 4.5), layout="constrained")
    titles = "inducing patches", "orthogonal inducing patches"
    for panel, patches, title in zip(
        figure.subplots(1, len(sets), squeeze=False)[0], sets, titles, strict=False
    ):
        low, high = patches.amin((1, 2, 3), keepdim=True), patches.amax((1, 2, 3), keepdim=True)
        side = math.ceil(math.sqrt(len(patches)))
        padding = (0, 1, 0, 1, 0, 0, 0, side**2 - len(patches))
        tiles = torch.nn.functional.pad((patches - low) / (high - low + 1e-12), padding, value=1.0)
        _show(
            panel, tiles.unflatten(0, (side, side)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        )
        panel.set_title(title)
    return figure


def weights_figure(weights: Tensor) -> Figure:
    """The patch weights, laid out as the patches are."""
    figure = Figure(figsize=(4.4, 3.8), layout="constrained")
    panel = figure.subplots()
    figure.colorbar(panel.imshow(weights.numpy(), cmap="viridis"))
    title = "patch weights" if weights.min() < weights.max() else "patch weights: all equal"
    panel.set(title=title, xticks=[], yticks=[])
    return figure


def confusion_figure(labels: Tensor, predicted: Tensor, names: Sequence[str]) -> Figure:
    """The share of each true class that each prediction gets, in per cent."""
    count = len(names)
    table = (labels * count + predicted).bincount(minlength=count**2).reshape(count, count)
    shares = (100 * table / table.sum(1, keepdim=True).clamp_min(1)).numpy()
    figure = Figure(figsize=(5.6, 5.4), layout="constrained")
    panel = figure.subplots()
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    panel.set(xlabel="predicted", ylabel="true", title="per cent of each class")
    if count <= _MAX_NAMED:
        short = [name[:16] for name in names]
        panel.set_xticks(range(count), short, rotation=45, ha="right", parse_math=False)
        panel.set_yticks(range(count), short, parse_math=False)
        for (row, column), share in np.ndenumerate(shares):
            if share >= 0.5:
                colour = "white" if share > 50 else "black"
                panel.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour)
    return figure


def captioned_figure(images: Tensor, captions: Sequence[str]) -> Figure:
    """(n, C, H, W) images on one scale, four to a row, each under its caption."""
    low, high = images.float().aminmax()
    rows = math.ceil(len(images) / 4)
    figure = Figure(figsize=(5.2, 1.4 * rows), layout="constrained")
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        panel = figure.add_subplot(rows, 4, index + 1)
        _show(panel, (image - low) / (high - low + 1e-12))
        panel.set_title(caption, fontsize=9, parse_math=False)
    return figure


def _show(panel: Axes, image: Tensor) -> None:
    panel.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
    panel.set_axis_off()
