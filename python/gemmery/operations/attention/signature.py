"""Attention's operands and scalars, as a problem's features shape them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gemmery.calls.attention import HEAD_DIMS
from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import Array, Fill, Operand
from gemmery.contracts.problem_formats import ProblemFormats
from gemmery.operations.attention.features import FeatureColumns, Features
from gemmery.operations.attention.mask import Sequence, sequences_of
from gemmery.operations.declared.signature import DeclaredSignature
from gemmery.operations.declared.tensors import Tensor

MOST_SEQUENCES = 1 << 20  # in a problem; a call may have more


@functools.lru_cache(maxsize=16)
def _offsets_of(case: Case, is_cached: bool) -> dict[str, Array]:
    return Features.of(case).offsets(case, is_cached)


def _constant(values: Array) -> Fill:
    return lambda random, shape, exact: values.copy()


@dataclass
class AttentionSignature(DeclaredSignature):
    """A problem has an optional input only if its features call for it."""

    head_dim: int = 0  # the largest that the variant takes
    causal: bool = False
    cache: str = "none"
    # Each trial asks for its case's operands several times.
    _latest: tuple[Case, tuple[Operand, ...]] | None = field(default=None, compare=False)

    @property
    def implementation(self) -> str:  # type: ignore[override]
        variant = f"{self.head_dim}, gemmery::Cache::k{self.cache.capitalize()}"
        return f"gemmery::CheckedAttention<Arguments, Implementation, {variant}>"

    def headers(self) -> list[str]:
        return ["common/attention.hpp"]

    @property
    def formats(self) -> ProblemFormats:
        return FeatureColumns(self.problem_formats, self.cache != "none")

    def _offsets(self, case: Case) -> dict[str, Array]:
        return _offsets_of(case, self.cache != "none")

    def present(self, case: Case) -> list[Tensor]:
        wanted = {"lse", *self._offsets(case), *["sinks"] * Features.of(case).sinks}
        return [each for each in super().present(case) if not each.optional or each.name in wanted]

    def omissions(self, case: Case) -> list[Case]:
        """Trials are dear, so the log-sum-exp is left out only for a single query or sequence."""
        features, words = Features.of(case), []
        if 1 in (case.q_len, case.by_name["batch"]) and case.heads > 1:
            words.append("no_lse")
        if self.cache == "contiguous" and features.starts and not features.packed:
            words.append("no_lengths")
        return [replace(case, fusion=(*case.fusion, word)) for word in words]

    def operands(self, case: Case) -> tuple[Operand, ...]:
        if not (latest := self._latest) or latest[0] != case:
            latest = self._latest = case, self._operands_of(case)
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        """The operands' fills are closures, which cannot be sent to a worker."""
        return vars(self) | {"_latest": None}

    def _operands_of(self, case: Case) -> tuple[Operand, ...]:
        offsets = self._offsets(case)
        shapes: dict[str, Shape] = {}
        if "cu_seqlens_q" in offsets:
            tokens = int(offsets["cu_seqlens_q"][-1])
            shapes |= dict.fromkeys(("q", "out"), (1, tokens, case.heads, case.head_dim))
            shapes["lse"] = (1, case.heads, tokens)
        if "cu_seqlens_k" in offsets:
            tokens = int(offsets["cu_seqlens_k"][-1])
            shapes |= dict.fromkeys("kv", (1, tokens, case.kv_heads, case.head_dim))
        return tuple(
            replace(each, fill=_constant(offsets[each.name]))
            if each.name in offsets
            else replace(each, shape=shapes.get(each.name, each.shape))
            for each in super().operands(case)
        )

    def scalars_of(self, case: Case) -> dict[str, float]:
        features = Features.of(case)
        stated = {
            "scale": case.head_dim**-0.5,
            "left_span": features.window_left + 1,
            "right_span": features.window_right + 1,
            "softcap": float(features.softcap),
        }
        if self.cache != "none":
            stated["causal"] = not features.bidirectional
        return super().scalars_of(case) | stated | dict(case.scalars)

    def sequences(self, case: Case) -> Iterator[Sequence]:
        """The sequences on which the problem is timed."""
        given: dict[str, Any] = {"causal": self.causal, **self.scalars_of(case)}
        given |= self._offsets(case)
        return sequences_of(case.q_len, case.kv_len, case.by_name["batch"], **given)

    def refusal(self, case: Case) -> str | None:
        """A problem goes only to the smallest variant that takes its heads."""
        least = next((size for size in HEAD_DIMS if size >= case.head_dim), None)
        if least is None:
            return f"attention needs head_dim <= {HEAD_DIMS[-1]}"
        if least != self.head_dim:
            return f"it needs the variant `head_dim: {least}`"
        if case.by_name["batch"] > MOST_SEQUENCES:
            return f"a problem may have at most {MOST_SEQUENCES:,} sequences"
        return super().refusal(case)
