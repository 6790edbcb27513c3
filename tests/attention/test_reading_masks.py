"""A model's mask is read as bounds that equal it, or else is refused."""

import numpy as np
import pytest

pytestmark = pytest.mark.needs("torch")


def dense(queries, keys, starts, lengths, lowest, highest):
    """Sequence i has the keys `starts[i]:lengths[i]`, and key - query lies in a range."""
    key = np.arange(keys)
    ahead = key - np.arange(queries)[:, None]
    starts, lengths, lowest, highest = (
        np.reshape(x, (-1, 1, 1, 1)) for x in (starts, lengths, lowest, highest)
    )
    return (starts <= key) & (key < lengths) & (lowest <= ahead) & (ahead <= highest)


def mask_of(bounds, batch, queries, keys):
    starts, lengths = (
        np.full(batch, absent) if x is None else x.numpy()
        for x, absent in ((bounds.starts, 0), (bounds.lengths, keys))
    )
    own = lengths - queries if bounds.q_offsets is None else bounds.q_offsets.numpy()
    lowest = own - bounds.window_left if bounds.window_left >= 0 else -99
    return dense(queries, keys, starts, lengths, lowest, own if bounds.causal else 99)


def test_every_band_is_read_and_no_other_mask_is_misread(torch):
    from gemmery.models.masks import read_mask

    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        batch, queries, keys = random.integers(1, (4, 7, 10))
        spans = np.sort(random.integers(0, keys + 1, (2, batch)), axis=0)
        band = np.sort(random.choice([-99, 99, *range(-4, 8)], 2))
        mask = dense(queries, keys, *spans, *band)
        for is_band in (True, False):
            given = torch.from_numpy(mask)
            if random.integers(2):
                given = torch.where(given, 0, torch.finfo(torch.bfloat16).min).bfloat16()
            if isinstance(bounds := read_mask(given), str):
                assert not is_band
                refused += 1
            else:
                assert np.array_equal(mask_of(bounds, batch, queries, keys), mask)
            mask.flat[random.integers(mask.size)] ^= True
    assert refused > 100
    assert "bias" in read_mask(torch.tensor([[[[0, -1.0]]]]))


def test_a_graph_finds_each_run_of_keys_and_marks_a_row_with_holes(torch):
    from gemmery.models.deferred_masks import bounds_in_graph

    rows = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]])
    mask = rows.bool()[:, None, None]
    for given in (mask, torch.where(mask, 0, torch.finfo(torch.bfloat16).min).bfloat16()):
        bounds = bounds_in_graph(given)
        assert bounds.starts.dtype == bounds.lengths.dtype == torch.int32
        assert bounds.starts.tolist() == [0, 1, 3, 0, 1]
        assert bounds.lengths.tolist() == [4, 3, 4, 0, -1]
