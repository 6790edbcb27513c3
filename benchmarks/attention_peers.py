"""One attention case, and the ways in which Gemmery and each of its peers run it on a GPU."""

import importlib
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import gemmery

PAGE_SIZE = 16
Attend = Callable[[Any, Any, Any], Any]


def on_gpu(integers: Any) -> Any:
    return torch.tensor(list(integers), dtype=torch.int32, device="cuda")


@dataclass(frozen=True)
class Case:
    """A row of the cases' file. Packed sequences have as many queries as keys."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: int = 0
    packed: int = 0
    uneven: int = 0
    window_left: int = -1

    def __str__(self) -> str:
        sizes = self.batch, self.heads, self.kv_heads, self.q_len, self.kv_len, self.head_dim
        words = [word for word in ("causal", "packed", "uneven") if getattr(self, word)]
        window = [f"left{self.window_left}"] * (self.window_left >= 0)
        return ":".join(["x".join(map(str, sizes)), *words, *window])

    @cached_property
    def counts(self) -> list[int]:
        """Each sequence's keys. Uneven ones fall geometrically from kv_len to a sixteenth of it."""
        steps = random.Random(0).sample(range(self.batch), self.batch)
        return [round(self.kv_len / 16 ** (self.uneven * i / self.batch)) for i in steps]

    @cached_property
    def lengths(self) -> Any:
        return on_gpu(self.counts)

    @cached_property
    def offsets(self) -> Any:
        return on_gpu(itertools.accumulate(self.counts, initial=0))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of q, k and v."""
        queries, keys = (
            (sum(self.counts),) if self.packed else (self.batch, tokens)
            for tokens in (self.q_len, self.kv_len)
        )
        return [(*queries, self.heads, self.head_dim), *[(*keys, self.kv_heads, self.head_dim)] * 2]


def ours(case: Case, library: gemmery.Library, **named: Any) -> Attend:
    named |= {"causal": bool(case.causal), "window_size": (case.window_left, -1)}
    if case.packed:
        named |= {"cu_seqlens_q": case.offsets, "cu_seqlens_k": case.offsets}
    elif case.q_len < case.kv_len:
        named["lengths"] = case.lengths
    return lambda q, k, v: library.attention(q, k, v, **named)


def paged(case: Case, library: gemmery.Library, **named: Any) -> Attend:
    """The pages that a query sees whole are shuffled, which leaves its result alone."""
    pages = case.kv_len // PAGE_SIZE
    table = torch.arange(case.batch * pages, dtype=torch.int32).view(case.batch, pages)
    for row, keys in zip(table, case.counts, strict=True):
        if case.window_left < 0:
            whole = (keys - case.q_len + 1) // PAGE_SIZE
            row[:whole] = row[torch.randperm(whole)]
    attend = ours(case, library, page_table=table.cuda(), **named)
    return lambda q, *kv: attend(q, *(x.view(-1, PAGE_SIZE, *x.shape[2:]) for x in kv))


def flash(case: Case) -> Attend | None:
    """FlashAttention-3 from the `fa3-fwd` package, which has no windows."""
    if case.window_left >= 0 or case.uneven or case.packed:
        return None
    attend = importlib.import_module("fa3_fwd_interface").flash_attn_func
    splits = int(case.q_len == case.kv_len)  # 0 leaves the choice to it
    return lambda *qkv: attend(*qkv, causal=bool(case.causal), num_splits=splits)


def flash_of_vllm(case: Case) -> Attend:
    """FlashAttention-3 from vLLM, which has only the kernels that read lengths on the device.

    As in a server, a cache's schedule is made outside the time.
    """
    operators, is_decode = torch.ops._vllm_fa3_C, case.q_len < case.kv_len
    named = {argument.name: None for argument in operators.fwd.default._schema.arguments[3:]}
    settings: dict[str, Any] = named | {
        "softmax_scale": case.head_dim**-0.5, "is_causal": bool(case.causal), "softcap": 0.0,
        "window_size_left": case.window_left, "window_size_right": -1, "sm_margin": 0,
        "is_rotary_interleaved": True, "num_splits": int(not is_decode),
        "cp_world_size": 1, "cp_rank": 0,
    }  # fmt: skip
    if case.packed:
        settings |= {"cu_seqlens_q": case.offsets, "cu_seqlens_k": case.offsets}
        settings |= {"max_seqlen_q": case.q_len, "max_seqlen_k": case.kv_len}
    else:
        settings["seqused_k"] = case.lengths
    if is_decode:
        settings["scheduler_metadata"] = operators.get_scheduler_metadata(
            case.batch, case.q_len, case.kv_len, case.heads, case.kv_heads, case.head_dim,
            case.head_dim, torch.bfloat16, case.lengths, *[None] * 6, 0, bool(case.causal),
            case.window_left, -1, False, 0, None, 0,
        )  # fmt: skip
    return lambda q, k, v: operators.fwd(q, k, v, **settings)[0]


def cudnn(case: Case) -> Attend | None:
    """PyTorch gives cuDNN no window and no lengths, and a graph cannot capture its packed form."""
    if case.window_left >= 0 or case.uneven or case.packed:
        return None

    def attend(*qkv: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            by_head = (x.transpose(1, 2) for x in qkv)
            is_causal = bool(case.causal) and case.q_len > 1
            out = scaled_dot_product_attention(*by_head, is_causal=is_causal, enable_gqa=True)
        return out.transpose(1, 2)

    return attend


def flex(case: Case) -> Attend:
    """FlexAttention, compiled for the case. Its block mask is made once, outside the time."""
    lengths, queries = case.lengths, case.q_len
    causal, left, is_packed, is_uneven = case.causal, case.window_left, case.packed, case.uneven
    sequence_of = torch.repeat_interleave(lengths)
    shift = case.kv_len - queries

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        if is_packed:
            own, seen = query, sequence_of[query] == sequence_of[key]
        elif is_uneven:
            own, seen = query + lengths[batch] - queries, key < lengths[batch]
        else:
            own, seen = query + shift, key >= 0
        seen = seen & (key <= own) if causal else seen
        return seen & (key >= own - left) if left >= 0 else seen

    mask = None
    if causal or is_packed or is_uneven or left >= 0:
        sizes = (shape[-3] for shape in case.shapes[:2])
        mask = create_block_mask(sees, case.batch if is_uneven > is_packed else None, None, *sizes)
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(*qkv: Any) -> Any:
        by_head = ((x[None] if is_packed else x).transpose(1, 2) for x in qkv)
        out = compiled(*by_head, block_mask=mask, enable_gqa=True).transpose(1, 2)
        return out[0] if is_packed else out

    return attend
