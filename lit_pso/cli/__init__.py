"""The command line: `python train.py` in a checkout, and `lit-pso` once installed."""

from lit_pso.cli.entry import main

__all__ = ["main"]
