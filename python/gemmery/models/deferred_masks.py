"""The operators through which compiled code decides, as it runs, who takes a masked attention.

A mask that is made inside a graph may turn out to have holes. One operator reads it, once for all
the layers, and another runs the release or else PyTorch. Reading waits for the device, which a
CUDA graph cannot do. So the `everywhere` overloads stay out of Inductor's CUDA graphs, while the
default ones are captured, and then run PyTorch's attention.

A mask that is known to have no holes needs no wait, since the graph itself can find its bounds.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..pickles import OPERATOR_NAMESPACE, library_from
from ..pytorch.tracing import is_exporting
from ..runtime.errors import UnsupportedError
from .attention_routes import attend
from .masks import Bounds, bounds_of, is_capturing, read_mask

_NEED_NO_WARM_UP = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _read(mask: Any, is_an_input: bool) -> Any:
    """Returns a new tensor that carries the reading, since an operator can return nothing else."""
    token = mask.new_empty(1)
    is_kept = is_an_input and "_gemmery_origin" in vars(mask)
    token._gemmery_bounds = bounds_of(mask) if is_kept else read_mask(mask)
    return token


def _count_edits(mask: Any) -> Any:
    """Dynamo hides a tensor's version but not a shape. The unused result leaves the graph."""
    return mask.new_empty((0 if mask.is_inference() else mask._version, 0))


def _find_spans(mask: Any) -> tuple[Any, Any]:
    """The start and the end of each row's one run of keys, in operations that Inductor fuses.

    Every layer asks. Inductor does not merge equal operations, so the first answer stays on the
    tensor that stands for the mask while one graph is traced.
    """
    if spans := vars(mask).get("_gemmery_spans"):
        return spans  # type: ignore[no-any-return]
    seen = mask[:, 0, 0] if mask.dtype == torch.bool else mask[:, 0, 0] == 0
    keys = torch.arange(count := seen.shape[1], dtype=torch.int32, device=mask.device)
    lengths = torch.where(seen, keys + 1, 0).amax(dim=1)
    starts = torch.where(seen, keys, count).amin(dim=1).minimum(lengths)
    # If a program has cut holes in the mask since, the kernels refuse this row's length.
    spans = starts, torch.where(seen.sum(dim=1) == lengths - starts, lengths, -1)
    if type(mask) is FunctionalTensor:
        mask._gemmery_spans = spans
    return spans


def _in_pytorch(q: Any, k: Any, v: Any, sinks: Any, mask: Any, scale: Any, softcap: Any) -> Any:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if sinks is None and not softcap:
        mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
        # The run that warmed a graph up did not come here, and cuDNN cannot start up in a capture.
        with sdpa_kernel(_NEED_NO_WARM_UP) if is_capturing(q) else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.mT).float() * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(dim=3, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    return (scores - total.masked_fill(total == -math.inf, 0)).exp().to(v.dtype) @ v


def _attend(q: Any, k: Any, v: Any, sinks: Any, mask: Any, token: Any, *settings: Any) -> Any:
    path, checksum, everywhere, scale, softcap = settings
    # A token that a CUDA graph returned has lost its attribute.
    bounds = vars(token).get("_gemmery_bounds") or read_mask(mask)
    if isinstance(bounds, Bounds):
        library = library_from(path, checksum)
        try:
            out = attend(library, everywhere, (q, k, v, sinks), bounds, scale, softcap)
        except UnsupportedError as error:
            out = str(error)
        if not isinstance(out, str):
            return out
    out = _in_pytorch(q, k, v, sinks, mask, scale, softcap).transpose(1, 2)
    return _fake_attend(q).copy_(out)


def _fake_attend(q: Any, *rest: Any) -> Any:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], q.shape[3]))


_operators = torch.library.Library(OPERATOR_NAMESPACE, "FRAGMENT")


def _define(name: str, schema: str, run: Any, fake: Any) -> tuple[Any, Any]:
    """The default overload, and the one for `everywhere`."""
    unsafe = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
    for overload, tags in ((name, ()), (f"{name}.everywhere", unsafe)):
        _operators.define(overload + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _operators.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{OPERATOR_NAMESPACE}::{overload}", fake, lib=_operators)
    packet = getattr(getattr(torch.ops, OPERATOR_NAMESPACE), name)
    return packet.default, packet.everywhere


_READ = _define(
    "read_mask", "(Tensor mask, bool is_an_input) -> Tensor", _read, lambda x, _: x.new_empty(1)
)
_ATTEND = _define(
    "masked_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor mask, Tensor token, "
    "str path, str checksum, bool everywhere, float? scale, float? softcap) -> Tensor",
    _attend,
    _fake_attend,
)
_EDITS = _define("count_edits", "(Tensor mask) -> Tensor", _count_edits, _count_edits)[0]
_operators.define("find_spans(Tensor mask) -> (Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag)
_operators.impl("find_spans", _find_spans, "CompositeImplicitAutograd")
_SPANS = getattr(torch.ops, OPERATOR_NAMESPACE).find_spans.default
# Before 2.11, Dynamo misses some edits in place, so any mask counts as edited and goes to PyTorch.
_HIDES_EDITS = torch.__version__ < (2, 11)


def edits_of(mask: Any) -> int:
    """How often the graph that Dynamo is tracing has changed the mask in place."""
    if _HIDES_EDITS:
        return 1
    return 0 if is_exporting() else int(_EDITS(mask).shape[0])


def bounds_in_graph(mask: Any) -> Bounds:
    """The bounds of a mask for one query, which is known to have no holes."""
    return Bounds(False, -1, *_SPANS(mask))


def attend_later(
    library: Any, everywhere: bool, tensors: tuple[Any, ...], mask: Any, scale: Any, softcap: Any
) -> Any:
    """Puts the reading and the attention into the graph that Dynamo is tracing."""
    is_an_input = mask._gemmery_origin == "eager"
    # An input keeps its reading, which must therefore not lie in a CUDA graph's memory.
    overload = 1 if everywhere or is_an_input else 0
    if is_an_input:  # A token left on an input would outlive this call.
        token = _READ[overload](mask, True)
    elif (token := getattr(mask, "_gemmery_token", None)) is None:
        token = mask._gemmery_token = _READ[overload](mask, False)
    path, checksum = library._origin
    return _ATTEND[overload](*tensors, mask, token, path, checksum, everywhere, scale, softcap)
