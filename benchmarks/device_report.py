"""One table of speed and memory on this machine, to paste into a bug report.

python -m benchmarks.device_report [--accelerator cpu] [--minutes 7]

It needs no data. The cells are filled from the most telling to the least, and those that would
begin after the time limit are left out. A cell that fails shows its error, and the rest go on.
"""

import argparse
import logging
import platform
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from unittest import mock

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from benchmarks import conv_speed
from benchmarks.processes import python
from benchmarks.step_times import FAMILIES, step_seconds
from lit_pso.gp.conv import ConvolutionalKernel, Patches, chunks, fused


class Table:
    """Times in milliseconds, by row and column, with the peak of GPU memory in each."""

    def __init__(self, minutes: float) -> None:
        self.cells: dict[str, dict[str, str]] = {}
        self.errors: list[str] = []
        self._deadline = time.monotonic() + 60 * minutes

    def fill(self, row: str, column: str, seconds: Callable[[], float]) -> None:
        """Measure one cell."""
        cells, on_gpu = self.cells.setdefault(row, {}), column.startswith("GPU")
        if time.monotonic() > self._deadline:
            cells[column] = "no time"
            return
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        try:
            cells[column] = f"{1e3 * seconds():.1f} ms"
        except Exception as error:
            cells[column] = "failed"
            self.errors.append(f"{row}, {column}: {type(error).__name__}: {str(error)[-300:]}")
        else:
            peak = torch.cuda.max_memory_allocated() / 1e6 if on_gpu and "devices" not in row else 0
            cells[column] += f", {peak:,.0f} MB" if peak else ""

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for cells in self.cells.values() for name in cells))
        rows = [[row, *(cells.get(c, "") for c in columns)] for row, cells in self.cells.items()]
        lines = [["", *columns], ["---"] * (1 + len(columns)), *rows]
        return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *self.errors])


def terms_seconds(route: str, device: str, batch: int) -> float:
    """The time of Kuf and the prior variance with their gradients, by one route."""
    kind = conv_speed.StockKernel if route == "GPyTorch" else ConvolutionalKernel
    images = torch.rand(batch, 3 * 32 * 32, device=device)
    job = conv_speed.jobs(kind(Patches((3, 32, 32))), images)[0]
    if not route.startswith("Triton"):
        with mock.patch.object(fused, "backend", return_value=chunks):
            return conv_speed.seconds(job)[0]
    if (tiles := fused.backend(images.new_ones(1, 1, 78))) is chunks:
        raise RuntimeError("Triton is missing, or its kernels failed their check.")
    with mock.patch.object(tiles, "PRECISION", route.split()[1]):
        return conv_speed.seconds(job)[0]


def ranks_seconds(ranks: int, accelerator: str, steps: int, batch: int) -> float:
    """The deep kernel GP's step on several devices, each with a whole batch."""
    launcher = f"torch.distributed.run --master-port {find_free_network_port()} --nproc-per-node"
    job = "-m", "benchmarks.step_times", accelerator, steps, batch
    output = python("-m", *launcher.split(), ranks, *job, threads=1).output
    return max(map(float, re.findall(r"Seconds a step: (\S+)", output)))


def report(accelerator: str, minutes: float, families: Sequence[str], batch: int) -> Table:
    """Measure everything. On a CPU alone the runs are short."""
    table, on_gpu = Table(minutes), accelerator == "cuda"
    places = {"GPU": ("cuda", 30), "CPU": ("cpu", 3)} if on_gpu else {"CPU": ("cpu", 3)}
    first, (device, steps) = next(iter(places.items()))
    for route in ["Triton tf32x3", "Triton ieee"] * on_gpu + ["chunks", "GPyTorch"]:
        table.fill(
            f"Kuf and variance: {route}", first, partial(terms_seconds, route, device, batch)
        )
    for ranks in (n for n in (2, 4, 8) if on_gpu and n <= torch.cuda.device_count()):
        job = partial(ranks_seconds, ranks, device, steps, batch)
        table.fill(f"deep kernel GP on {ranks} devices", first, job)
    for compiled in (False, True):
        for place, (device, steps) in places.items():
            for name in reversed(families):
                torch.compiler.reset()
                job = partial(step_seconds, name, device, compiled, steps, batch)
                table.fill(name, place + " compiled" * compiled, job)
    return table


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the machine and the table, and fail if a cell did."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=7)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--batch", type=int, default=64, help="Images, or a quarter of the rows.")
    args = parser.parse_args(arguments)
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    if args.accelerator == "cuda" and not cards:
        parser.error("torch sees no GPU. Pass --accelerator cpu.")
    table = report(args.accelerator, args.minutes, args.families, args.batch)
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = [f"{n} {installed.get(n)}" for n in ("torch", "triton", "lightning", "gpytorch")]
    print(
        f"\n{platform.platform()}, {torch.get_num_threads()} CPU threads",
        *cards,
        *versions,
        sep=", ",
    )
    print(f"\n{table}")
    if table.errors:
        raise SystemExit(1)


if __name__ == "__main__":
    logging.getLogger("lit_pso").setLevel(logging.ERROR)
    main()
