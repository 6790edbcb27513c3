"""Makes a layer's entry in the summary from its route."""

from collections.abc import Callable
from typing import Any

from ..pytorch.coverage import REACH
from ..pytorch.gradients import DTYPE_NAMES, dtype_name
from ..runtime.errors import DeviceError
from ..runtime.release import Release
from .products import Route, Router, part_on
from .summary import EVERY_COUNT, LayerUse


def _reason_for(route: Route) -> str:
    """Why PyTorch runs the values of M that the route leaves out."""
    if not route.operation:
        return "the release has no such kernel"
    if route.rows == EVERY_COUNT:
        return ""
    if not route.spans:
        return "the release was not tuned on it"
    slower = [each for each in route.spans if each.speedup is not None and not each.is_won]
    lost = ", ".join(f"M = {each.tuned} ({each.speedup:.2f}x)" for each in slower)
    alone = ", ".join(f"M = {each.tuned}" for each in route.spans if each.speedup is None)
    reasons = (
        lost and f"the release was slower at {lost}",
        alone and f"no baseline ran at {alone}",
        f"no M within a factor of {REACH} was tuned",
    )
    return "; or ".join(filter(None, reasons))


def entry_for(
    router: Router, name: str, text: str, weight: Any, route: Callable[[Release, str], Route]
) -> LayerUse:
    """A layer's entry in the summary. An fp32 weight gets the best dtype under autocast."""
    own = dtype_name(weight.dtype)
    try:
        part = part_on(router.library, weight.device)
    except DeviceError:
        reason = f"it is on {weight.device}, and the release is for {router.library.arch}"
        return LayerUse(name, f"{own} {text}", (), reason)
    dtypes = [own, *DTYPE_NAMES.values()] if own == "float32" else [own]
    routes = {dtype: route(part, dtype) for dtype in dtypes}
    dtype = max(routes, key=lambda each: (bool(routes[each].rows), bool(routes[each].operation)))
    described = f"{dtype} {text}{'' if dtype == own else ', under autocast alone'}"
    return LayerUse(name, described, routes[dtype].rows, _reason_for(routes[dtype]))
