import re
import shlex
from contextlib import suppress

import numpy as np
import pytest

import gemmery
from gemmery.authoring import GEMM
from gemmery.bench.method import Inputs
from gemmery.bench.timer import screen
from gemmery.bench.workload import Workload
from gemmery.runtime.abi import Binary
from random_trials import passed, random_trials, trial
from sanitizing import assert_clean
from support import KINDS, integers, output_of, product

pytestmark = pytest.mark.gpu
SPLITS = ("split_k=3", "split_k=2 reduction=atomic", "split_k=3 reduction=stream_k")
IN_CLUSTER = "split_k=3 reduction=cluster"
OPTIONS = ("", "pdl=1 order=1", *(f"pdl=1 {split}" for split in SPLITS))


def with_options(hopper_build, options):
    """Only kernels with no multicast can sum in a cluster."""
    return hopper_build.libraries("gemm_bf16_rcr_*" + "c1x1*" * (options == IN_CLUSTER))


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
def test_edge_cases(hopper_build, gpu, dtype, layout):
    checked = dict.fromkeys(OPTIONS, 0)
    for seed, path in enumerate(hopper_build.libraries(f"gemm_{dtype}_{layout}_*")):
        trials = random_trials(dtype, layout, 16, seed)
        for record in passed(gpu, Binary(str(path)), trials, *OPTIONS):
            checked[record.options] += record.taken
            assert all("split_k: K has only" in refusal for refusal in record.declined)
    assert min(checked.values()) >= 12


@pytest.mark.parametrize("blocks", [2, 3, 8])
def test_sums_in_a_cluster(hopper_build, gpu, blocks):
    options, shapes = f"split_k={blocks} reduction=cluster", ((37, 203, 1032), (700, 904, 1096))
    trials = [trial("bf16", "rcr", shape, alpha=2, beta=-0.5) for shape in shapes]
    for path in hopper_build.libraries("gemm_bf16_rcr_*"):
        [record] = passed(gpu, Binary(str(path)), trials, options)
        assert record.taken == (2 if "c1x1" in path.name else 0)
        assert all("reduction: cluster needs" in refusal for refusal in record.declined)


@pytest.mark.parametrize("shape", [(8, 8192, 8192), (2900, 3000, 200), (2200, 4104, 712)])
def test_many_tiles_on_every_variant(hopper_build, gpu, shape):
    workload = Workload(gpu, GEMM, GEMM.signature.case("bf16", "rcr", *shape), Inputs())
    verified = 0
    for path in hopper_build.libraries("gemm_bf16_rcr_*"):
        for options in OPTIONS:
            with suppress(gemmery.UnsupportedError):
                assert screen(workload, workload.plan(Binary(str(path)), options)).status == "ok"
                verified += 1
    workload.free()
    assert verified >= 25


def test_beta_and_gaps_over_several_waves(hopper_build, gpu):
    libraries = hopper_build.libraries("gemm_bf16_rcr_*")
    assert len(libraries) == 6
    for path, gap in zip(libraries, (8, 8, 8, 1, 1, 8), strict=True):
        one = trial("bf16", "rcr", (2200, 4104, 136), alpha=2, beta=-0.5, gaps=(0, 8, gap))
        [record] = passed(gpu, Binary(str(path)), [one], "split_k=2 reduction=stream_k")
        assert record.taken == 1


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
def test_the_baseline_computes_the_same_product(gpu, dtype, layout):
    workload = Workload(gpu, GEMM, GEMM.signature.case(dtype, layout, 136, 264, 72), Inputs())
    assert workload.verify(workload.integers, workload.baseline())[0].non_zero > 0
    workload.free()


def test_numpy_arrays_through_two_kernels_in_one_process(hopper_build):
    a, b = integers((130, 103)), integers((70, 110), seed=1)[:, 3:106].T
    for path in hopper_build.libraries("gemm_bf16_rcr_*")[:2]:
        around = np.full((130, 80), 7, a.dtype)
        gemmery.load(path).gemm(a, b, out=around[:, 5:75])
        assert np.array_equal(around[:, 5:75], product(a, b))
        assert (around[:, :5] == 7).all()
        assert (around[:, 75:] == 7).all()


def test_more_than_two_to_the_31_outputs(hopper_build):
    torch = pytest.importorskip("torch")
    a, w = (torch.randint(-2, 3, (n, 16), device="cuda").bfloat16() for n in (32769, 65536))
    for path in hopper_build.libraries("gemm_bf16_rcr_*"):
        out = torch.full((32769, 65536), torch.nan, dtype=torch.bfloat16, device="cuda")
        gemmery.load(path).gemm(a, w.T, out=out)
        assert torch.equal(out[-300:], a[-300:] @ w.T)
        del out


@pytest.mark.parametrize("options", ["", *SPLITS, IN_CLUSTER])
@pytest.mark.parametrize("produces", ["a", "b"])
def test_dependent_launch_waits_for_either_operand(hopper_build, options, produces):
    """Each product permutes the last one's output, which is NaN until it is written."""
    torch = pytest.importorskip("torch")
    side, links = 512, 12
    shift = torch.eye(side, device="cuda").roll(1, 0).bfloat16()
    chain = torch.empty(links + 1, side, side, dtype=torch.bfloat16, device="cuda")
    for path in with_options(hopper_build, options):
        library = gemmery.load(path)

        def run(multiply):
            for i in range(links):
                operands = (chain[i], shift.T) if produces == "a" else (shift, chain[i].T)
                multiply(*operands, out=chain[i + 1])

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(lambda a, b, out, lib=library: lib.gemm(a, b, out, options=f"pdl=1 {options}"))
        for _ in range(3):
            chain.fill_(torch.nan)[0].normal_()
            graph.replay()
            found = chain[-1].clone()
            run(torch.mm)
            assert torch.equal(found, chain[-1])


@pytest.mark.parametrize("options", [SPLITS[0], SPLITS[2], IN_CLUSTER])
def test_split_sums_are_bitwise_repeatable(hopper_build, options):
    torch = pytest.importorskip("torch")
    a, w = (torch.randn(n, 8192, device="cuda").bfloat16() for n in (700, 900))
    for path in with_options(hopper_build, options):
        first, *others = (gemmery.load(path).gemm(a, w.T, options=options) for _ in range(20))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.needs("cuobjdump")
def test_machine_code_uses_the_tensor_cores_and_spills_nothing(hopper_build):
    for path in hopper_build.libraries("gemm_*_128x256*"):
        sass = output_of("cuobjdump", "-sass", path)
        assert "HGMMA.64x256x16" in sass
        assert not re.search(r"\b(STL|LDL)\b", sass)


@pytest.mark.needs("compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_sanitizer(hopper_build, tool):
    libraries = [
        *hopper_build.libraries("gemm_bf16_rcr_*"),
        *hopper_build.libraries("gemm_fp16_crr_*"),
    ]
    assert_clean(tool, "kernels/partial_tiles.py", libraries)


def test_an_export_gives_the_same_bits(hopper_build, tmp_path):
    hopper_build.scons("export", "only=gemm_bf16_rcr_*128x256*")
    [source] = hopper_build.path("s/export").iterdir()
    (tmp_path / source.name).write_bytes(source.read_bytes())
    output_of(*shlex.split(source.read_text().partition("\n")[0][3:]), cwd=tmp_path)
    a = np.random.default_rng(0).normal(size=(300, 200)).astype(integers(1).dtype)
    exported, built = (
        gemmery.load(f / f"{source.stem}.so") for f in (tmp_path, hopper_build.path("kernels"))
    )
    assert np.array_equal(exported.gemm(a, a.T), built.gemm(a, a.T))
