"""Opens the files in models/ with today's Gemmery. The arguments name the checks to run.

Only the manual's names are used, and nothing is imported that a user would not import.
"""

import sys
import warnings

import torch
from networks import FORMATS, Network, filled, one_layer

import gemmery

PRODUCTS = {"aten::mm", "aten::addmm", "aten::scaled_dot_product_attention"}

warnings.filterwarnings("error", ".*has changed since")
# The files name the release by a path that is gone, so it is loaded from where it is now.
library = gemmery.load("release")
expected = torch.load("models/expected.pt")
x = expected["x"]


def assert_near(found, name):
    wanted = expected["outputs"][name]
    torch.testing.assert_close(found, wanted, rtol=0, atol=2**-6 * wanted.abs().max().item())


def products_in_pytorch(model):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(x)
    return {event.name for event in profile.events()} & PRODUCTS


def assert_release_runs(model, name):
    """The model gives its stored output, and PyTorch computes none of its products."""
    assert_near(model(x), name)
    assert not products_in_pytorch(model), name


def saved(name):
    return torch.load(f"models/{name}.pt", weights_only=False)


def saved_models():
    for name in ("accelerated", "packed"):
        model = saved(name)
        assert_release_runs(model, name)
        torch.save(model, "models/again.pt")
        assert_release_runs(saved("again"), name)
        summary = gemmery.accelerate(model, library, everywhere=True)
        assert_release_runs(model, name)
        if name == "accelerated":
            summary.undo()
            plain = filled(Network())
            plain.load_state_dict(model.state_dict())
            assert list(map(type, model.modules())) == list(map(type, plain.modules()))
            assert torch.equal(model(x), plain(x))
            assert products_in_pytorch(model)


def packed_states():
    """A state loads into a model with other weights, and today's packer writes the same bytes."""
    model = filled(Network(), seed=1)
    gemmery.accelerate(model, library, everywhere=True, quantize="int4_g32")
    model.load_state_dict(torch.load("models/packed_state.pt"))
    assert_release_runs(model, "packed")
    for format in FORMATS:
        state = torch.load(f"models/{format}_state.pt")
        same, other = filled(one_layer()), filled(one_layer(), seed=1)
        same.load_state_dict(expected["layer"])
        for layer in (same, other):
            gemmery.accelerate(layer, library, quantize=format)
        other.load_state_dict(state)
        assert_release_runs(other, format)
        assert torch.equal(same.state_dict()["0.packed_weight"], state["0.packed_weight"]), format


def packed_weight():
    weight = saved("weight")
    assert isinstance(weight, gemmery.PackedWeight)
    assert_near(library.linear(x, weight), "weight")


def saved_attention():
    assert_release_runs(saved("attention"), "attention")


def exported_models():
    for name in ("accelerated", "packed", "attention"):
        assert_release_runs(torch.export.load(f"models/{name}.pt2").module(), name)


for check in sys.argv[1:]:
    globals()[check]()
