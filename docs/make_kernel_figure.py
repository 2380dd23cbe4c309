"""Run the kernel tutorial's code, and put its two dashboards side by side.

python -m docs.make_kernel_figure
"""

import contextlib
import re
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from docs.make_run_figure import last_images

DOCS = Path(__file__).parent.resolve()
RUNS = {"healthy": "Healthy: the gentle wave", "stuck": "Unhealthy: the fine wave"}
TAGS = "kernel/spectrum", "kernel/eigenfunctions"


def main() -> None:
    """Print what the tutorial prints, and write images/tutorial_kernel.png."""
    blocks = re.findall(
        r"```python\n(.*?)```", (DOCS / "tutorial_kernel.md").read_text(), re.DOTALL
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("".join(blocks), {"__name__": "tutorial"})
        columns = [last_images(Path("runs", name, "version_0"), TAGS) for name in RUNS]
    width, heights = max(image.width for image in columns[0]) + 30, [i.height for i in columns[0]]
    figure = Figure(figsize=(2 * width / 100, (sum(heights) + 50) / 100), dpi=100)
    for place, (title, images) in enumerate(zip(RUNS.values(), columns, strict=True)):
        figure.text(place / 2 + 0.25, 0.965, title, ha="center", size=13, weight="bold")
        for image, bottom in zip(images, (heights[1] + 10, 0), strict=True):
            figure.figimage(image, place * width + 15, bottom)
    figure.savefig(DOCS / "images/tutorial_kernel.png")


if __name__ == "__main__":
    main()
