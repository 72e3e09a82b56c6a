"""Where torch runs, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sbi_lens.errors import InputError

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """The device that a user named, if it exists here."""
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in available:
        raise InputError(f"There is no device {name!r} here. Choose from {', '.join(available)}.")
    return torch.device(full_name)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Runs torch on this many threads; with None, on as many as it would choose."""
    threads = torch.get_num_threads()
    if count is not None and count < 0:
        raise InputError(f"The number of workers cannot be {count}.")
    torch.set_num_threads(count or threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
