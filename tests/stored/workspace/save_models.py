"""Run by 28eeb96: `record` writes the model's sweep, and `save` writes models/."""

import copy
import sys
from pathlib import Path

import torch
from networks import FORMATS, WIDTH, Attention, Network, filled, one_layer

import gemmery

x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1)).bfloat16()


def record():
    with gemmery.record("configs/own/recorded.yaml"):
        filled(Network())(x)


def accelerated(model, library, **settings):
    model = copy.deepcopy(model)
    assert gemmery.accelerate(model, library, everywhere=True, **settings).accelerated
    return model


def export(model, path):
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the installed packages.
    torch.export.save(program, path)


def save():
    library, folder = gemmery.load("release"), Path("models")
    folder.mkdir()
    network, layer = filled(Network()), filled(one_layer())
    models = {
        "accelerated": accelerated(network, library),
        "packed": accelerated(network, library, quantize="int4_g32"),
        "attention": accelerated(Attention().eval(), library),
    }
    outputs = {name: model(x) for name, model in models.items()}
    for name, model in models.items():
        torch.save(model, folder / f"{name}.pt")
        export(model, folder / f"{name}.pt2")
    torch.save(models["packed"].state_dict(), folder / "packed_state.pt")
    for format in FORMATS:
        packed = accelerated(layer, library, quantize=format)
        outputs[format] = packed(x)
        torch.save(packed.state_dict(), folder / f"{format}_state.pt")
    weight = library.pack_weight(layer[0].weight, format="nvfp4")
    outputs["weight"] = library.linear(x, weight)
    torch.save(weight, folder / "weight.pt")
    torch.save({"x": x, "layer": layer.state_dict(), "outputs": outputs}, folder / "expected.pt")


{"record": record, "save": save}[sys.argv[1]]()
