"""Compiles and measures on a Dask cluster."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from gemmery.errors import BuildError
from gemmery.progress import Progress

if TYPE_CHECKING:
    from gemmery.cluster.site import Cluster


def cluster_at(address: str, progress: Progress) -> Cluster:
    """The only way in, since the modules here import Dask, which is optional."""
    if importlib.util.find_spec("distributed") is None:
        raise BuildError("dask= needs the package `distributed`: pip install 'gemmery[dask]'")
    from gemmery.cluster.site import Cluster

    return Cluster(address, progress)
