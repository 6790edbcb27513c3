"""Compiles and measures on a Dask cluster."""

from __future__ import annotations

import importlib.util
import ipaddress
import re
from typing import TYPE_CHECKING

from gemmery.errors import BuildError, InputError
from gemmery.progress import Progress

if TYPE_CHECKING:
    from gemmery.cluster.backend import Cluster


def cluster_at(address: str, progress: Progress, unencrypted: bool = False) -> Cluster:
    """Check the address and return its cluster. Dask is optional, and is imported only here."""
    if not unencrypted and not _is_private(address):
        raise InputError(
            f"dask={address} is not on loopback, so code and results would cross the network in "
            "the clear. Use tls:// or an SSH tunnel to 127.0.0.1, or pass dask_unencrypted=1"
        )
    if importlib.util.find_spec("distributed") is None:
        raise BuildError("dask= needs the package `distributed`: pip install 'gemmery[dask]'")
    from gemmery.cluster.backend import Cluster

    return Cluster(address, progress)


def _is_private(address: str) -> bool:
    """Whether an address is encrypted or on loopback. Names are not resolved, as DNS may change."""
    scheme, _, place = address.rpartition("://")
    host = re.sub(r":\d+$", "", place).removeprefix("[").removesuffix("]")
    if scheme in ("tls", "wss") or host.lower() == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
