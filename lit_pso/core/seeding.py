"""Random streams that depend on a key, such as (seed, step, rank), and on nothing drawn before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*key: int | str) -> int:
    """The seed that a key stands for."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def generator(*key: int | str) -> torch.Generator:
    """A CPU generator whose stream is fixed by the key."""
    return torch.Generator().manual_seed(seed_of(*key))


@contextmanager
def seeded(device: torch.device, *key: int | str) -> Iterator[None]:
    """Draw from the key's stream inside the block, and leave the outer stream as it was."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed := seed_of(*key))
        if not on_cpu:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def seeded_everything(*key: int | str) -> Iterator[None]:
    """The same for the global streams of torch, NumPy and Python, which a user's data may use."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed := seed_of(*key))
    np.random.seed(divmod(seed, 2**32))  # noqa: NPY002
    try:
        with seeded(torch.device("cpu"), *key):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
