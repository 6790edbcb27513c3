from types import SimpleNamespace

import pytest

from gemmery.cluster import cluster_at
from gemmery.errors import BuildError, InputError
from gemmery.pipeline.settings import Settings, read_settings
from gemmery.progress import Progress
from support import faulty


def test_dask_is_needed_only_when_asked_for(project):
    project.write_sweep(faulty())
    with (project.folder / "site_scons/site_init.py").open("a") as start:
        start.write('sys.modules["distributed"] = sys.modules["dask"] = None\n')
    assert project.scons("headers").did == {}
    [message] = project.scons("dask=tcp://127.0.0.1", succeeds=False).output.splitlines()
    assert "pip install 'gemmery[dask]'" in message


@pytest.mark.needs("distributed")
@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("127.0.0.1", "missing port"),
        ("tpc://127.0.0.1", "scheme"),
        ("tls://127.0.0.1", "a certificate"),
    ],
)
def test_an_address_that_cannot_work(address, words):
    with pytest.raises(BuildError, match=f"dask={address}: cannot connect: .*{words}"):
        cluster_at(address, Progress()).with_arch(Settings())


@pytest.mark.needs("distributed")
def test_the_majority_sets_the_standard_and_order_never_does():
    from gemmery.cluster.registry import Offer, most_common

    for identities, standard in (("aab", "a"), ("baa", "a"), ("ab", "b"), ("ba", "b")):
        assert most_common([Offer(identity, None) for identity in identities]).identity == standard


@pytest.mark.needs("distributed")
def test_a_missing_resource_is_named():
    from gemmery.cluster.registry import WorkerRegistry

    link = SimpleNamespace(address="there", grace_seconds=-1, offering=lambda resource: {})
    with pytest.raises(BuildError, match="start one with --resources GPU=1"):
        WorkerRegistry(link, Progress(), "GPU", list).standard()


def test_devices_are_not_for_a_cluster():
    with pytest.raises(InputError, match="--resources GPU=N"):
        read_settings({"dask": "tcp://127.0.0.1:8786", "devices": "0"})


@pytest.mark.needs("distributed")
def test_another_machine_is_reached_in_the_clear_only_on_request():
    """`cluster_at` makes no connection, so none of these is ever contacted."""
    hosts = "head", "192.0.2.1", "[2001:db8::1]", "127.0.0.1.example", "0.0.0.0", ""
    for address in (f"{scheme}{host}:8786" for scheme in ("tcp://", "ws://", "") for host in hosts):
        with pytest.raises(InputError, match=r"in the clear.*dask_unencrypted=1"):
            cluster_at(address, Progress())
        assert cluster_at(address, Progress(), unencrypted=True)
    for address in ("tcp://127.0.0.2:1", "localhost:1", "tcp://[::1]:1", "tls://head:1"):
        assert cluster_at(address, Progress())
