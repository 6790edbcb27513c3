"""Writes a sweep of the products that a PyTorch model runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Watches the products inside the `with` block, and then writes their sweep to `path`.

    If the block raises, or runs no product that a kernel could take, the file is left as it was.
    """
    from .observer import observe
    from .sweep_file import check_destination, write_sweep

    destination = Path(path).absolute()
    check_destination(destination)
    with observe() as tally:
        yield
    write_sweep(destination, tally)
