"""Independent random streams, all derived from a run's one seed."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, purpose: str, *position: int) -> int:
    """The seed for one purpose at one position, such as a client's batches in a round.

    No stream depends on what was drawn before it, so both engines, and a resumed run, agree
    without sharing a generator.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *position))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *position))


@contextmanager
def torch_seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generator behind initialisation and dropout, and restore it afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
