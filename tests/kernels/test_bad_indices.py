"""A bad length, page or end, or a missing signal: an error on the host, and NaN on a device."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import gemmery
from gemmery.runtime import numpy_arrays
from layer_sweeps import normal, wide
from support import Project, integers, product
from variant_sweeps import CPU, HOPPER, TILE

MOST, LEAST = 2**31 - 1, -(2**31)
PAGES, PAGE_SIZE, WIDTH = 40, 16, 20
CACHES = [{"head_dim": 64, "cache": "paged"}, {"head_dim": 64, "cache": "contiguous"}]
OVERLAPPED = {"family": "hopper_attention", "tile_q": 64, "tile_k": 128}
IN_ORDER = OVERLAPPED | {"tile_q": 128, "ping_pong": True, "overlap": False}
SHARING_ROWS = HOPPER | {"cluster_m": 1, "cluster_n": 2, "ping_pong": True}
# By target: the arch, and the spaces of attention, of groups and of streamed input.
TARGETS = {
    "cpu": ("cpu", [{"family": "cpu_attention"}], [CPU], []),
    "modelled_hopper": ("sm_90a", [OVERLAPPED], [HOPPER], [SHARING_ROWS]),
    "modelled_amd": ("gfx942", [], [TILE], [TILE]),
    "gpu": ("sm_90a", [OVERLAPPED, IN_ORDER], [HOPPER, TILE], [HOPPER, SHARING_ROWS, TILE]),
}
MARKS = {"cpu": (), "gpu": pytest.mark.gpu}


def on(*targets):
    params = [pytest.param(each, marks=MARKS.get(each, pytest.mark.slow)) for each in targets]
    return pytest.mark.parametrize("target", params)


@pytest.fixture(scope="module")
def builds():
    return {}


@pytest.fixture
def built(target, builds, request, tmp_path_factory):
    if target not in builds:
        arch, *spaces = TARGETS[target]
        project = Project(tmp_path_factory.mktemp(target), arch)
        if target == "modelled_hopper":
            project.use_modelled_hopper(request.getfixturevalue("modelled_cuda"))
        if target == "modelled_amd":
            project.use_rocm(request.getfixturevalue("modelled_rocm"))
        keys = (
            {"name": "a", "variant": CACHES, "layout": "r", "problems": {}},
            {"name": "g", "variant": {"batching": "grouped"}},
            {"name": "s", "variant": {"streamed": True}},
        )
        sweeps = [(each, named) for each, named in zip(spaces, keys, strict=True) if each]
        for each, named in sweeps:
            project.write_sweep(*each, **named)
        project.scons(f"sweep={','.join(named['name'] for _, named in sweeps)}", "kernels")
        builds[target] = project
    return builds[target]


def libraries(built, pattern):
    paths = built.libraries(pattern)
    assert paths
    return [gemmery.load(path) for path in paths]


@pytest.fixture
def on_device(target, monkeypatch):
    """Runs `call` on arrays that the host does not read, and gives its results and the arrays.

    A GPU replays a graph that was captured while every int32 was zero.
    """

    def launch_in_place(plan):
        workspace = np.empty(plan.call.workspace_bytes, np.uint8)
        plan.call.launch(0, workspace.ctypes.data)

    def on_model(call, *arrays):
        arrays = [each.copy() for each in arrays]
        with monkeypatch.context() as patch:
            patch.setattr(numpy_arrays, "launch", launch_in_place)
            # A model's memory is the host's, so `streamed_gemm` need not refuse NumPy's arrays.
            patch.setattr("gemmery.calls.gemm_variants.np", SimpleNamespace(ndarray=()))
            return [*call(*arrays), *arrays]

    def on_gpu(call, *arrays):
        torch = pytest.importorskip("torch")
        given = [
            torch.tensor(each) if each.dtype == np.int32 else torch.tensor(wide(each)).bfloat16()
            for each in arrays
        ]
        tensors, graph = [torch.zeros_like(each).cuda() for each in given], torch.cuda.CUDAGraph()
        call(*tensors)
        with torch.cuda.graph(graph):
            results = call(*tensors)
        for tensor, values in zip(tensors, given, strict=True):
            tensor.copy_(values)
        graph.replay()
        return [each.double().cpu().numpy() for each in (*results, *tensors)]

    return on_gpu if target == "gpu" else on_model


def cache(kind):
    """The operands of three sequences, whose second has 300 keys."""
    shape = (PAGES, PAGE_SIZE) if kind == "paged" else (3, WIDTH * PAGE_SIZE)
    q, k, v = normal((3, 2, 4, 64), 0), normal((*shape, 2, 64), 1), normal((*shape, 2, 64), 2)
    table = np.arange(3 * WIDTH, dtype=np.int32).reshape(3, WIDTH) % PAGES
    return [q, k, v, np.array([17, 300, 320], np.int32), table][: 4 + (kind == "paged")]


def attend(library, options=None):
    def call(q, k, v, lengths, table=None):
        named = {"lengths": lengths, "page_table": table, "options": options}
        return library.attention(q, k, v, True, return_lse=True, **named)

    return call


def changed(arrays, position, index, value):
    arrays = [each.copy() for each in arrays]
    arrays[position][index] = value
    return arrays


BAD_LENGTHS = [(3, 1, length) for length in (-1, LEAST, WIDTH * PAGE_SIZE + 1, MOST)]
BAD_PAGES = [(4, (1, 0), -1), (4, (1, 9), PAGES), (4, (1, 17), LEAST), (4, (1, 18), MOST)]
BAD_INDICES = {"cached": BAD_LENGTHS, "paged": BAD_LENGTHS + BAD_PAGES}


@on("cpu", "modelled_hopper", "gpu")
@pytest.mark.parametrize("kind", BAD_INDICES)
def test_the_host_refuses_a_bad_length_or_page(built, kind):
    for library, bad in itertools.product(libraries(built, f"*_{kind}_*"), BAD_INDICES[kind]):
        where = r"lengths\[1\]" if bad in BAD_LENGTHS else rf"page_table\[1, {bad[1][1]}\]"
        with pytest.raises(gemmery.OperandError, match=f"{where} is {bad[2]},"):
            attend(library)(*changed(cache(kind), *bad))


@on("modelled_hopper", "gpu")
@pytest.mark.parametrize("kind", BAD_INDICES)
def test_a_bad_length_or_page_makes_only_its_sequence_nan(built, on_device, kind):
    for library, options in itertools.product(
        libraries(built, f"*_{kind}_*"), ("splits=1", "splits=3")
    ):
        right = on_device(attend(library, options), *cache(kind))[:2]
        assert all(np.isfinite(wide(each)).all() for each in right)
        for bad in BAD_INDICES[kind]:
            found = on_device(attend(library, options), *changed(cache(kind), *bad))
            for each, expected in zip(found, right, strict=False):
                assert np.isnan(wide(each[1])).all(), bad
                assert np.array_equal(each[::2], expected[::2]), bad


@on("cpu", "modelled_hopper", "gpu")
def test_pages_past_a_length_do_not_count(built, on_device):
    unused = changed(changed(cache("paged"), 4, np.s_[0, 2:], -1), 4, (1, 19), MOST)
    for library in libraries(built, "*_paged_*"):
        right = on_device(attend(library), *cache("paged"))[0]
        assert np.array_equal(on_device(attend(library), *unused)[0], right)


ROWS = 150
BAD_ENDS = [(80, 40, ROWS), (40, 80, ROWS + 1), (-1, 80, ROWS), (40, 80, 0), (MOST, LEAST, 0)]
BAD_ENDS += [(*range(70), 68, ROWS)]


def multiply_groups(library):
    """Its output is a part of `whole`."""
    return lambda a, w, ends, whole: [
        library.grouped_gemm(a, w.swapaxes(1, 2), ends, out=whole[1:-1, 8:-8])
    ]


def groups(ends):
    a, w = integers((ROWS, 16)), integers((len(ends), 24, 16), seed=1)
    return a, w, np.array(ends, np.int32), np.full((ROWS + 2, 40), 7, a.dtype)


@on(*TARGETS)
def test_the_host_refuses_bad_ends(built):
    for library, ends in itertools.product(libraries(built, "*_grouped"), BAD_ENDS):
        arrays = groups(ends)
        with pytest.raises(gemmery.OperandError, match=r"ends: ends\[\d+\] is"):
            multiply_groups(library)(*arrays)
        assert (arrays[-1] == 7).all()


@on("modelled_hopper", "modelled_amd", "gpu")
def test_bad_ends_make_the_whole_output_nan(built, on_device):
    for library in libraries(built, "*_grouped"):
        for ends in BAD_ENDS:
            out, *_, whole = on_device(multiply_groups(library), *groups(ends))
            assert np.isnan(wide(out)).all(), ends
            assert (whole == 7).sum() == whole.size - out.size, ends
        a, w, *_ = arrays = groups((0, 140, 140, ROWS))
        expected = np.vstack([product(a[:140], w[1].T), product(a[140:], w[3].T)])
        assert np.array_equal(on_device(multiply_groups(library), *arrays)[0], expected)


@on("cpu")
def test_a_group_may_not_write_what_another_uses(built):
    """Every pair of rectangles in one buffer is tried, beside 20 groups that lie apart."""
    [library], buffer = libraries(built, "*_grouped"), integers((12, 12))
    a, b = integers((4, 4)), integers((4, 4), seed=1).T
    apart = list(np.empty((20, 4, 4), a.dtype)[np.random.default_rng(0).permutation(20)])

    def multiply(last_a, first_out, last_out):
        library.grouped_gemm([a] * 21 + [last_a], [b] * 22, out=[first_out, *apart, last_out])

    fixed, spare = buffer[4:8, 4:8], np.empty_like(a)
    for row, column in itertools.product((0, 1, 4, 7, 8), repeat=2):
        moved = buffer[row : row + 4, column : column + 4]
        for arguments, what in (
            ((a, fixed, moved), "the output"),
            ((moved, fixed, spare), "an input"),
        ):
            if np.shares_memory(fixed, moved):
                with pytest.raises(gemmery.OperandError, match=f"group (0|21) overlaps {what} of"):
                    multiply(*arguments)
            else:
                multiply(*arguments)
                assert np.array_equal(arguments[2], product(arguments[0], b))


@on("cpu")
def test_the_ends_may_not_lie_in_the_output(built):
    a, w, _, whole = groups([ROWS])
    with pytest.raises(gemmery.OperandError, match="overlaps the ends"):
        multiply_groups(*libraries(built, "*_grouped"))(a, w, whole[1, 8:10].view(np.int32), whole)


@on("modelled_hopper", "modelled_amd", "gpu")
@pytest.mark.parametrize("missing", [None, 0, 2])
def test_rows_whose_signal_never_comes_are_nan(built, on_device, missing):
    a, w = integers((3 * 128, 128)), integers((256, 128), seed=1)
    signals = np.array([chunk != missing for chunk in range(3)], np.int32)
    for library in libraries(built, "*_streamed"):

        def call(a, w, signals, status, library=library):
            return [
                library.streamed_gemm(a, w.T, signals, status, rows_per_chunk=128, timeout_ms=1)
            ]

        out, *_, status = on_device(call, a, w, signals, np.zeros(1, np.int32))
        is_nan = np.isnan(wide(out))
        assert ((out == product(a, w.T)) | is_nan).all()
        if missing is None:
            assert (status[0], is_nan.any()) == (0, False)
        else:
            assert (status[0], is_nan.reshape(3, -1)[missing].all()) == (1 + missing, True)
