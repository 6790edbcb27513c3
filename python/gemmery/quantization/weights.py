"""Packs any framework's tensors on the host, and returns the result to their device."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..runtime.dtypes import numpy_type
from ..runtime.errors import OperandError, UnsupportedError
from .checkpoints import METHODS, READERS, read_checkpoint
from .formats import FORMATS
from .packing import Array, Source, pack
from .rounding import round_to_nearest


def _on_host(tensor: Any) -> Array:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor.get() if hasattr(tensor, "__cuda_array_interface__") else tensor)
    if tensor.is_meta:
        raise OperandError("device: a tensor is on meta, and has no values")
    numpy_type("bf16")  # NumPy learns the names of the narrow floats.
    flat = tensor.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
    array: Array = flat.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))
    return array


def source_of(tensors: Any, format: str, config: Mapping[str, Any]) -> Source:
    """A reader of the weight's rows. All but the values is checked, and nothing is read yet."""
    name = str(getattr(format, "value", format)).lower().replace("_tensors", "-tensors")
    if isinstance(tensors, Mapping):
        name = METHODS.get(name, name)
    if name in FORMATS:
        if isinstance(tensors, Mapping) or config:
            raise OperandError(f"format: {name} rounds one (N, K) array, and takes no settings")
        return round_to_nearest(_on_host(tensors), name)
    if name not in READERS:
        raise UnsupportedError(
            f"format: {name:.40} is not one of {', '.join([*READERS, *FORMATS])}"
        )
    if not isinstance(tensors, Mapping):
        raise OperandError(f"type: tensors is a {type(tensors).__name__}, not a dict of a layer's")
    arrays = {key: _on_host(tensor) for key, tensor in tensors.items() if tensor is not None}
    return read_checkpoint(arrays, name, config)


def _stacked(
    layers: Sequence[tuple[Any, str, tuple[int, ...]]],
) -> tuple[Any, str, tuple[int, ...]]:
    """Joins packed layers into the weight of as many experts."""
    if len(kinds := {(format, shape) for _, format, shape in layers}) != 1:
        raise OperandError(f"shape: experts need one format and shape, and have {sorted(kinds)}")
    first, format, shape = layers[0]
    if any(len(each[0]) != FORMATS[format].packed_shape(*shape)[0] for each in layers):
        raise UnsupportedError("g_idx: it is not sorted, which experts do not support")
    framework = "torch" if hasattr(first, "detach") else type(first).__module__.partition(".")[0]
    return sys.modules[framework].stack([each[0] for each in layers]), format, (len(layers), *shape)


def pack_weight(
    tensors: Any, format: str | None, config: Mapping[str, Any]
) -> tuple[Any, str, tuple[int, ...]]:
    """Returns the packed bytes, their format and the weight's shape.

    `config` may be a whole `quantization_config`, whose own `format` only names a sub-format.
    """
    is_list = isinstance(tensors, list) and all(isinstance(x, Mapping) for x in tensors)
    if is_list or getattr(tensors, "ndim", 2) == 3:
        return _stacked([pack_weight(layer, format, config) for layer in tensors])
    if config.get("quant_method") and format not in (*READERS, *FORMATS):
        format, config = config["quant_method"], {**config, "format": format}
    source = source_of(tensors, format or "none", config)
    given = tensors.values() if isinstance(tensors, Mapping) else [tensors]
    like = max(given, key=lambda x: len(getattr(x, "shape", ())))
    array: Any = pack(source)
    if hasattr(like, "detach"):
        array = sys.modules["torch"].from_numpy(array).to(like.device)
    elif hasattr(like, "__cuda_array_interface__"):
        with like.device:
            array = sys.modules["cupy"].asarray(array)
    return array, source.format, source.shape
