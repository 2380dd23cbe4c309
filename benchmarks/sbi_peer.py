"""The peer of `sbi_accuracy`: posterior estimation by `sbi`'s spline flow, with its defaults."""

import contextlib
import io
import tempfile
import time

import torch
from torch import Tensor

from benchmarks.sbi_problems import Problem


def spline_flow(
    problem: Problem, theta: Tensor, x: Tensor, observed: Tensor, count: int
) -> tuple[Tensor, float]:
    """The (observations, count, d) draws, and the CPU seconds of the fit."""
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    reach = torch.full((problem.parameters,), problem.reach)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),  # It writes logs.
        contextlib.redirect_stdout(io.StringIO()),
    ):
        start = time.process_time()
        inference = NPE(BoxUniform(-reach, reach), "nsf", show_progress_bars=False)
        inference.append_simulations(theta, x).train()
        seconds, posterior = time.process_time() - start, inference.build_posterior()
        draws = [posterior.sample((count,), one, show_progress_bars=False) for one in observed]
    return torch.stack(draws), seconds
