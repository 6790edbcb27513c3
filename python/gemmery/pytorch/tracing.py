"""Functions that Dynamo calls once while it traces, in place of tracing them."""

from collections.abc import Callable
from typing import Any

import torch


def constant_when_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does what torch.compiler.assume_constant_result does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiling
def is_exporting() -> bool:
    """Whether torch.export is at work. Traced, PyTorch 2.11's own function is always true."""
    return bool(torch.compiler.is_exporting())
