"""Put the last pictures of a run side by side, for the manual.

python -m docs.make_run_figure runs/gp_wave/version_0 docs/images/gp_wave.png gp/posterior

A comma puts pictures above one another, as in kernel/functions,kernel/spectrum.
"""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def last_images(run: Path, tags: Sequence[str]) -> list[Image.Image]:
    """The last picture that a run logged under each tag."""
    events = EventAccumulator(str(run)).Reload()
    return [Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)) for tag in tags]


def joined(images: Sequence[Image.Image], down: bool) -> Image.Image:
    """One picture of several, on white."""
    sizes = np.array([image.size for image in images])
    steps = sizes * [not down, down]
    corners = steps.cumsum(0) - steps
    whole = Image.new("RGB", (corners + sizes).max(0).tolist(), "white")
    for image, corner in zip(images, corners.tolist(), strict=True):
        whole.paste(image, corner)
    return whole


if __name__ == "__main__":
    run, output, *columns = sys.argv[1:]
    stacks = [joined(last_images(Path(run), tags.split(",")), down=True) for tags in columns]
    joined(stacks, down=False).save(output, optimize=True)
