"""Counts the calls of a model's mixtures of experts."""

import weakref
from typing import Any

from ...pytorch.gradients import DTYPE_NAMES
from ..experts import gate_or_obstacle, is_packed, layer_of
from .tally import Tally

# Finding a module's gate takes milliseconds, so it is done once.
_is_computable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def add_experts(tally: Tally, module: Any, arguments: tuple[Any, ...], name: str) -> None:
    """Counts one call, whose arguments are the tokens, their ids and their weights."""
    if module not in _is_computable:
        _is_computable[module] = not isinstance(gate_or_obstacle(module), str)
    if not _is_computable[module] or len(arguments) < 2:
        tally.left_out["of experts that the kernels lack"] += 1
        return
    (x, ids, *_), layer = arguments, layer_of(module)
    dtype = module.dtype_for(x) if is_packed(module) else module.down_proj.dtype
    spelled = DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")
    variant = {"weights": layer.format, "transposed": layer.is_transposed}
    sizes = {key: getattr(layer, key) for key in ("hidden", "intermediate", "experts")}
    if ids.numel():
        problem = {"tokens": ids.numel() // ids.shape[-1], **sizes, "top_k": ids.shape[-1]}
        tally.add_problem("experts.yaml", {**problem, **variant, "dtype": spelled}, variant, name)
