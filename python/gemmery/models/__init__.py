"""Puts a release into a PyTorch model. PyTorch is imported only when a function is called."""

import os
from pathlib import Path
from typing import Any

from ..library import Library
from ..runtime.errors import OperandError
from .summary import Summary

__all__ = ["Summary", "accelerate", "load_checkpoint"]
# The kinds of kernel that a model can use.
KERNEL_KINDS = ("gemm", "gemm_layer", "attention", "conv", "experts", "quantized")


def accelerate(
    model: Any,
    library: Library,
    *,
    everywhere: bool | None = None,
    quantize: str | None = None,
    quantization_config: Any = None,
) -> Summary:
    """Makes the model's linear layers, MLPs, attention and experts call the release, in place.

    PyTorch keeps the cases that the release was not tuned on, or was slower on. With `everywhere`,
    the release runs all that it has kernels for, which is the default of a batch-invariant one.

    Layers that hold a quantised checkpoint's tensors are packed, as `quantization_config` says, or
    else the model's own. `quantize`, such as "int4_g128", rounds the other layers to that format.
    """
    import torch

    from .installer import install

    if not isinstance(model, torch.nn.Module):
        raise OperandError(f"type: the model is a {type(model).__name__}, not a torch.nn.Module")
    if not isinstance(library, Library):
        raise OperandError(
            f"type: the library is a {type(library).__name__}; pass what gemmery.load returns"
        )
    if everywhere is None:
        everywhere = any(part.is_batch_invariant for part in library._release.parts.values())
    return install(model, library, everywhere, quantize, quantization_config)


def load_checkpoint(
    folder: "str | os.PathLike[str]",
    dtype: Any = None,
    device: Any = "cpu",
    *,
    model_class: Any = None,
) -> Any:
    """Loads a quantised or packed checkpoint's folder, for `accelerate` to make ready.

    It needs transformers, and none of the quantisers' own libraries. `model_class` is a class with
    `from_pretrained`, for a model that the config does not lead to. Otherwise the model is a causal
    language model, unless the config names another kind. A part that the class lacks, such as a
    vision tower, is skipped.

    `dtype` defaults to fp16 if the config says so, and otherwise to bf16. If config.json has no
    `quantization_config`, that comes from quantize_config.json or quant_config.json.
    """
    from .checkpoints import model_in

    return model_in(Path(folder), dtype, device, model_class)
