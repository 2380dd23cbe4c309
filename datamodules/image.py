"""An image as a function of two variables."""

from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.seeding import generator
from lit_pso.data import Batch, Column, InMemoryDataModule, Schema
from lit_pso.data.datamodule import Split
from lit_pso.io.images import as_shown, opened_image

_FEWEST_PIXELS = 10


class ImageFunction(InMemoryDataModule):
    """Random pixels of an image, with brightness as the target at each (x, y).

    Positions are in pixels from the lower left corner, and brightness is on the file's own scale
    (0 to 255 for most). No pixel is in two splits.

    Args:
        path: An image in any format that Pillow reads. By default, the US Navy's portrait of
            Grace Hopper that comes with matplotlib.
        rows: The number of training pixels, if the image has that many to spare.
        held_out_rows: The number of validation pixels, and of test pixels: at most a tenth each.

    Example:
        >>> ImageFunction(rows=100).split("train").x.shape
        torch.Size([100, 2])
    """

    def __init__(
        self,
        path: str | Path | None = None,
        rows: int = 10_000,
        held_out_rows: int = 2000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(rows=rows, held_out_rows=held_out_rows)
        portrait = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
        self.path = self.locate("path", path) if path else portrait
        self.rows, self.held_out_rows = rows, held_out_rows

    @cached_property
    def brightness(self) -> Tensor:
        """The whole image, with shape (height, width) and its bottom row first."""
        try:
            with opened_image(self.path) as file:
                values = torch.from_numpy(np.array(as_shown(file).convert("F"), np.float64)).flip(0)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(
                f"Cannot read {self.path} as an image: {error}. Set --data.path to a PNG or JPEG."
            ) from error
        if values.numel() < _FEWEST_PIXELS or not values.isfinite().all():
            raise UserError(
                f"{self.path} needs {_FEWEST_PIXELS} or more pixels, all finite. Use another image."
            )
        return values

    def make_schema(self) -> Schema:
        return Schema([Column("x"), Column("y")], [Column("brightness")], ["x", "y", "brightness"])

    def make_split(self, name: Split) -> Batch:
        total, width = self.brightness.numel(), self.brightness.shape[1]
        held_out = min(self.held_out_rows, total // 10)
        order = torch.randperm(total, generator=generator(self.seed, "pixels"))
        test, val, train = order.tensor_split([held_out, 2 * held_out])
        pixels = {"train": train[: self.rows], "val": val, "test": test}[name]
        x = torch.stack([pixels % width, pixels // width], dim=1).double()
        return Batch(x, self.brightness.flatten()[pixels, None])
