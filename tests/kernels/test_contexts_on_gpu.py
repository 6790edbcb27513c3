"""Launches under green contexts, in a second plain context, and from a thread with no context."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import gemmery
from gemmery.bench.devices.cuda import checked
from gemmery.runtime.abi import Binary, PlannedCall, View
from support import Project, integers
from variant_sweeps import TILE

pytestmark = pytest.mark.gpu
# Each GEMM takes more than 48 KB of shared memory, which a context has to allow first.
HOPPER = {"family": "hopper", "tile_m": 128, "tile_n": 128, "cluster_m": [1, 2]}
WIDE_TILE = TILE | {"tile_m": 128, "tile_n": 128, "pipeline": "comp_async"}
GEMMS = ("*hopper*c1x1*", "*hopper*c2x1*", "*comp_async*")
GREEN_SMS = 16
NON_BLOCKING = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("contexts"), "sm_90a")
    project.write_sweep(HOPPER, WIDE_TILE)
    project.scons("kernels")
    attention = {"family": "hopper_attention", "tile_q": 64}
    cached = {"head_dim": 64, "cache": "contiguous"}
    project.write_sweep(attention, name="a", variant=cached, layout="r", problems={})
    project.scons("sweep=a", "kernels")
    project.scons("sweep=elementwise", "kernels", "only=gemm_bf16*square_to_bf16*")
    return project


@contextmanager
def current(context):
    """Also checks that the context is still current at the end."""
    checked(cu.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        left = checked(cu.cuCtxPopCurrent())
    assert int(left) == int(context)


@pytest.fixture
def primary():
    checked(cu.cuInit(0))
    context = checked(cu.cuDevicePrimaryCtxRetain(0))
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    with current(context):
        stream = checked(cu.cuStreamCreate(NON_BLOCKING))
        sms = checked(cu.cuDeviceGetAttribute(attribute, 0))
        yield SimpleNamespace(context=context, stream=stream, sms=sms)
        checked(cu.cuStreamDestroy(stream))


@pytest.fixture
def green(primary):
    sms = checked(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups, _, _ = checked(cu.cuDevSmResourceSplitByCount(1, sms, 0, GREEN_SMS))
    description = checked(cu.cuDevResourceGenerateDesc(groups, 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
    handle = checked(cu.cuGreenCtxCreate(description, 0, flags))
    stream = checked(cu.cuGreenCtxStreamCreate(handle, NON_BLOCKING, 0))
    yield SimpleNamespace(context=checked(cu.cuCtxFromGreenCtx(handle)), stream=stream)
    checked(cu.cuStreamDestroy(stream))
    checked(cu.cuGreenCtxDestroy(handle))


@contextmanager
def plain_context():
    create = getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate)  # cuda-bindings 13 drops the suffix
    context = checked(create(None, 0, 0))
    checked(cu.cuCtxPopCurrent())
    with current(context):
        yield
    checked(cu.cuCtxDestroy(context))


class Product:
    """A GEMM that is planned once, in the current context, and may then run in any."""

    GUARD = 4096

    def __init__(self, library, m=4096, n=4096, k=128, options=""):
        self.a, self.w = integers((m, k)), integers((n, k), seed=1)
        self.expected = (self.a.astype("f") @ self.w.astype("f").T).astype(self.a.dtype)
        geometry = ((m, k), (k, 1)), ((k, n), (1, k)), ((m, n), (n, 1))
        views = [View(i << 32, "bf16", *each) for i, each in enumerate(geometry, start=1)]
        self.call = PlannedCall(Binary(str(library)), views, options=options)

    def check(self, stream=0):
        found = np.full_like(self.expected, np.nan)
        workspace = np.full(self.call.choice.workspace_bytes + self.GUARD, 0xFF, np.uint8)
        with ExitStack() as cleanup:
            addresses = []
            for array in (self.a, self.w, found, workspace):
                addresses.append(int(checked(cu.cuMemAlloc(array.nbytes))))
                cleanup.callback(cu.cuMemFree, addresses[-1])
                checked(cu.cuMemcpyHtoD(addresses[-1], array.ctypes.data, array.nbytes))
            checked(cu.cuCtxSynchronize())
            self.call.run(addresses[:3], int(stream), addresses[3])
            checked(cu.cuStreamSynchronize(stream))
            for array, address in zip((found, workspace), addresses[2:], strict=True):
                checked(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        assert np.array_equal(found, self.expected)
        assert (workspace[-self.GUARD :] == 0xFF).all()

    def blocks(self, stream):
        """Those of its grid, from a graph that never runs."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        checked(cu.cuStreamBeginCapture(stream, mode))
        try:
            self.call.run([1 << 32, 2 << 32, 3 << 32], int(stream), 4 << 32)
        finally:
            graph = checked(cu.cuStreamEndCapture(stream))
        [node], _ = checked(cu.cuGraphGetNodes(graph, 1))
        blocks = checked(cu.cuGraphKernelNodeGetParams(node)).gridDimX
        checked(cu.cuGraphDestroy(graph))
        return blocks


@pytest.mark.parametrize("pattern", GEMMS)
def test_the_grid_follows_a_green_context_and_its_stream(built, primary, green, pattern):
    with current(green.context):
        product = Product(*built.libraries(pattern))
        product.check()
        product.check(green.stream)
        few = product.blocks(green.stream)
        assert product.blocks(primary.stream) * GREEN_SMS == few * primary.sms
    assert few % GREEN_SMS == 0
    assert product.blocks(primary.stream) == few // GREEN_SMS * primary.sms
    assert product.blocks(green.stream) == few
    product.check(green.stream)
    product.check(primary.stream)


@pytest.mark.parametrize("pattern", GEMMS)
def test_each_new_plain_context_gets_the_kernels_attributes(built, primary, pattern):
    product = Product(*built.libraries(pattern), m=512)
    product.check()
    for _ in range(2):  # the second may get the handle of the first
        with plain_context():
            product.check()
    product.check()


@pytest.mark.parametrize("pattern", GEMMS)
def test_a_thread_with_no_context(built, primary, pattern):
    product = Product(*built.libraries(pattern), m=512)
    buffer = int(checked(cu.cuMemAlloc(12 << 20)))

    def launch():
        assert int(checked(cu.cuCtxGetCurrent())) == 0
        product.call.run([buffer, buffer + (2 << 20), buffer + (4 << 20)], int(primary.stream), 0)
        product.check(primary.stream)
        return int(checked(cu.cuCtxGetCurrent()))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch).result() == int(primary.context)
    checked(cu.cuMemFree(buffer))


@pytest.mark.parametrize("pattern", GEMMS[:2])
def test_a_workspace_that_one_context_planned_serves_another(built, primary, green, pattern):
    """Each count of tiles leaves stream-K nothing to do in one context, and work in the other."""
    for planner, runner, sms in ((primary, green, primary.sms), (green, primary, GREEN_SMS)):
        with current(planner.context):
            options = "split_k=4 reduction=stream_k"
            product = Product(*built.libraries(pattern), 256, 64 * sms, 256, options)
        with current(runner.context):
            product.check()


@pytest.mark.parametrize("batch", [1, 3, 5, 9, 40])
def test_attention_has_one_workspace_and_one_result_in_every_context(built, primary, green, batch):
    """The few SMs alone would split the keys otherwise, or would claim their work by a counter."""
    torch = pytest.importorskip("torch")
    library = gemmery.load(*built.libraries("attention*"))
    q, k, v = (torch.randn(batch, n, 4, 64, device="cuda").bfloat16() for n in (1, 2048, 2048))
    lengths = torch.full((batch,), 2000, dtype=torch.int32, device="cuda")
    expected = library.attention(q, k, v, lengths=lengths)  # This caches the plan.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(green.stream))):
        found = library.attention(q, k, v, lengths=lengths)
    checked(cu.cuStreamSynchronize(green.stream))
    assert torch.equal(found, expected)


def test_numpy_arrays_and_an_elementwise_kernel(built, green):
    gemm = gemmery.load(*built.libraries(GEMMS[1]))
    square = gemmery.load(*built.libraries("*square*"))
    a, x = integers((200, 64)), integers((3, 1000))
    for context in (current(green.context), plain_context()):
        with context:
            assert np.array_equal(gemm.gemm(a, a.T), a.astype("f") @ a.astype("f").T)
            assert np.array_equal(square.elementwise("square", x), x * x)


def test_pytorchs_green_context(built):
    torch = pytest.importorskip("torch")
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    library = gemmery.load(*built.libraries(GEMMS[1]))
    a, w = (torch.randint(-1, 2, (n, 256), device="cuda").bfloat16() for n in (256, 8448))
    expected, options = a @ w.T, "split_k=4 reduction=stream_k"
    assert torch.equal(library.gemm(a, w.T, options=options), expected)  # this caches the plan
    context = green_contexts.GreenContext.create(num_sms=GREEN_SMS, device_id=0)
    context.set_context()
    found = library.gemm(a, w.T, options=options)
    context.pop_context()
    assert torch.equal(found, expected)
