"""The kinds of layer that a release can serve, besides linear layers and attention."""

from typing import Any

from . import conv, experts
from .layer_kind import LayerKind

LAYER_KINDS = (conv.KIND, experts.KIND)
RECORDED_OPERATORS = {k: x for kind in LAYER_KINDS for k, x in kind.record_operators.items()}


def kind_of_layer(module: Any) -> LayerKind | None:
    return next((kind for kind in LAYER_KINDS if kind.matches(module)), None)
