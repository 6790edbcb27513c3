"""A repeated call skips its routing, and must notice all that would change the outcome."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import gemmery

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("models")]
KINDS = ["Gated", "Merged", "Skipping"]


@pytest.fixture
def blocks(torch):
    import blocks

    with torch.no_grad():
        yield blocks


@pytest.fixture(params=KINDS)
def pair(request, blocks, library):
    """An accelerated block that has already run, and its original."""
    children = {"act": blocks.nn.GELU(), "drop": blocks.nn.Dropout()}
    original = blocks.ready(getattr(blocks, request.param)(**children))
    model = copy.deepcopy(original)
    gemmery.accelerate(model, library, everywhere=True)
    model(blocks.tokens(8))
    return model, original


def test_it_is_not_routed_again(blocks, pair, launches, monkeypatch):
    from gemmery.models.products import Router

    x = -blocks.tokens(8)
    wide = blocks.torch.cat([x, x], 1)[:, : blocks.WIDE]
    pair[0](wide)
    monkeypatch.delattr(Router, "operation_for")
    for given in (x, wide, x):
        blocks.assert_close(*(each(given) for each in pair))
    assert len(launches) == 2 * 4


def test_the_same_shape_with_another_look(torch, blocks, pair):
    x = blocks.tokens(8)
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    wide = torch.cat([x, x], 1)[:, : blocks.WIDE]
    for given in (shifted, wide, x.T.contiguous().T, torch._neg_view(x), x[:1].expand_as(x), x):
        for _ in range(2):
            blocks.assert_close(*(each(given) for each in pair))
    blocks.assert_close(*(each.half()(x.half()) for each in pair))


def test_other_parameters(torch, blocks, pair):
    x = blocks.tokens(8)
    for each in pair:
        each.c.weight = torch.nn.Parameter(-each.c.weight.T.contiguous().T)
        each.a.weight.data = 2 * each.a.weight
    blocks.assert_close(*(each(x) for each in pair))
    for each in pair:
        each.c.bias = None
    blocks.assert_close(*(each(x) for each in pair))


def test_modes_that_start_later(torch, blocks, pair):
    from torch.utils.flop_counter import FlopCounterMode

    x = blocks.tokens(8)
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            blocks.assert_close(*(each(x) for each in pair))
    with FlopCounterMode(display=False) as counter:
        pair[0](x)
    assert counter.get_total_flops() >= 2 * 2 * 8 * blocks.WIDE * blocks.INNER
    with torch.enable_grad():
        for _ in range(2):
            blocks.assert_close(*(torch.autograd.grad(m(x).sum(), m.c.weight)[0] for m in pair))


def test_threads_do_not_share_a_launch(torch, blocks, pair):
    inputs = [blocks.tokens(8) * (1 + i / 8) for i in range(8)]
    expected = [pair[0](x) for x in inputs] * 40
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(torch.no_grad()(pair[0]), inputs * 40)
        assert all(map(torch.equal, found, expected))
