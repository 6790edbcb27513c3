"""Streamed input, with a real producer on another stream."""

import pytest

import gemmery
from support import Project
from variant_sweeps import HOPPER, TILE

pytestmark = pytest.mark.gpu
M, N, K, CHUNK = 2000, 1024, 512, 256
LATE = 2_000_000  # cycles


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("streamed"), "sm_90a")
    spaces = (HOPPER, HOPPER | {"cluster_m": 1, "cluster_n": 2, "ping_pong": True}, TILE)
    spaces += (TILE | {"pipeline": "comp_async"},)
    project.write_sweep(*spaces, variant={"streamed": True}, layout=["rcr", "rrr", "crr", "ccr"])
    project.scons("kernels")
    return project


def operands(torch, layout):
    def matrix(rows, columns, order):
        values = torch.randint(-2, 3, (rows, columns), device="cuda").bfloat16()
        return values if order == "r" else values.T.contiguous().T

    words = torch.zeros(-(-M // CHUNK) + 1, dtype=torch.int32, device="cuda")
    return matrix(M, K, layout[0]), matrix(K, N, layout[1]), words[:-1], words[-1:]


@pytest.mark.parametrize("layout", ["rcr", "rrr", "crr", "ccr"])
def test_chunks_that_arrive_late_and_out_of_order(torch, built, layout):
    source, b, signals, status = operands(torch, layout)
    expected, a, producer = (
        (source.float() @ b.float()).bfloat16(),
        source.clone(),
        torch.cuda.Stream(),
    )

    def produce():
        with torch.cuda.stream(producer):
            for chunk in (5, 0, 7, 2, 6, 1, 4, 3):
                torch.cuda._sleep(LATE)
                rows = slice(chunk * CHUNK, (chunk + 1) * CHUNK)
                a[rows] = source[rows]
                signals[chunk].fill_(chunk + 2)

    produce()  # CUDA loads a kernel on its first launch, which waits for those that are running
    libraries = built.libraries(f"gemm_bf16_{layout}_*")
    assert len(libraries) == 4
    for path, pivot in zip(libraries, (0, 3, 5, 21), strict=True):
        torch.cuda.synchronize()
        a.fill_(torch.nan)
        signals.zero_()
        torch.cuda.synchronize()
        found = gemmery.load(path).streamed_gemm(
            a, b, signals, status, rows_per_chunk=CHUNK, tile_idx_pivot_m=pivot,
            free_multiprocessors=16,
        )  # fmt: skip
        produce()
        torch.cuda.synchronize()
        assert status.item() == 0, path.name
        assert torch.equal(found, expected), path.name


def test_a_missing_signal_is_reported_and_the_pivot_sets_the_order(torch, built):
    """With one worker, the first wait to give up is the first in its order."""
    a, b, signals, status = operands(torch, "rcr")
    signals.fill_(1)[[1, 6]] = 0
    spare = torch.cuda.get_device_properties(0).multi_processor_count - 1
    for path in built.libraries("gemm_bf16_rcr_*"):
        library, name = gemmery.load(path), path.stem
        if "c2x1" in name:
            continue  # its two blocks take two rows at once
        for pivot_rows, chunk in ((0, 1), (2 * CHUNK, 6), (7 * CHUNK, 1)):
            library.streamed_gemm(
                a, b, signals, status.zero_(), rows_per_chunk=CHUNK, pivot_rows=pivot_rows,
                timeout_ms=5, free_multiprocessors=spare - ("c1x2" in name), options="order=1",
            )  # fmt: skip
            assert status.item() == 1 + chunk, name


def test_bad_arguments_are_declined_before_the_launch(torch, built):
    a, b, signals, status = operands(torch, "rcr")
    for path in built.libraries("gemm_bf16_rcr_*"):
        for arguments, words in (
            ({}, "tiles_per_chunk_m: give either"),
            ({"rows_per_chunk": 100}, "multiples of this kernel's"),
            ({"tiles_per_chunk_m": 1, "num_chunks": 0}, "num_chunks: it is 0"),
            ({"tiles_per_chunk_m": 1, "num_chunks": 9}, "from 0 to 8"),
            ({"tiles_per_chunk_m": 1, "tile_idx_pivot_m": -1}, "tile_idx_pivot_m"),
            ({"tiles_per_chunk_m": 1, "free_multiprocessors": 500}, "leaves none"),
        ):
            with pytest.raises(gemmery.GemmeryError, match=words):
                gemmery.load(path).streamed_gemm(a, b, signals, status, **arguments)
