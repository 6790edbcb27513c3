"""The cases and inputs on which an attention kernel is verified."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker, HardInputs
from gemmery.contracts.distributions import Distribution
from gemmery.operations.attention import hard_inputs
from gemmery.operations.attention.features import NEED_A_CACHE, Features
from gemmery.operations.attention.signature import AttentionSignature
from gemmery.operations.declared.checker import DeclaredChecker

# The batch, heads, kv_heads, q_len, kv_len and page_size. The first case is round and the second
# odd. Then come lengths of 1, lengths on both sides of a tile, rows with no key, groups that do not
# divide a tile, and keys to split.
_PLAIN = (
    (1, 4, 2, 128, 256, 64),
    (2, 3, 1, 37, 203, 16),
    (1, 1, 1, 1, 1, 8),
    (3, 2, 2, 129, 129, 128),
    (1, 2, 1, 127, 127, 256),
    (1, 1, 1, 193, 385, 48),
    (2, 2, 1, 200, 65, 32),
    (4, 7, 1, 10, 177, 16),
    (1, 66, 1, 2, 63, 8),
    (5, 4, 1, 1, 1025, 16),
)
# The same sizes, by how much the heads are smaller than the variant's, and the features. Each
# feature comes in prefill and in decode, and beside each other feature.
_MASKED = (
    ((1, 1, 1, 330, 401, 16), 0, "left130:right17"),
    ((2, 2, 1, 70, 45, 8), 8, "left0:right0:softcap2"),
    ((5, 2, 1, 150, 150, 48), 24, "packed:sinks:uneven"),
    ((4, 3, 1, 21, 270, 16), 0, "left64:right3:softcap50:packed:sinks:starts:q_offsets:uneven"),
    ((5, 4, 1, 1, 700, 32), 56, "left300:softcap50:sinks:starts:uneven"),
)
_OF_A_CACHE = (
    ((3, 1, 1, 140, 140, 16), 0, "starts:uneven"),
    ((2, 2, 2, 67, 131, 8), 16, "left40:right40:bidirectional:q_offsets:uneven"),
)


@dataclass
class AttentionChecker(DeclaredChecker):
    signature: AttentionSignature
    # Its tolerance is a proven bound, and its hard inputs are those that lie far from zero.
    distributions: tuple[Distribution, ...] = Checker.distributions
    is_users: bool = False

    def arguments(self, case: Case, inputs: Sequence[object]) -> dict[str, object]:
        fixed = {"causal": self.signature.causal, "case": case}
        return fixed | super().arguments(case, inputs)

    @functools.cached_property
    def _hard_inputs_by_function(self) -> dict[object, HardInputs]:
        return {each: replace(self._hard_inputs_by(each), widens=False) for each in self.hardeners}

    def hard_inputs_for(self, case: Case) -> Sequence[HardInputs]:
        functions = hard_inputs.of_a_case(self.signature.cache != "none", Features.of(case))
        return [self._hard_inputs_by_function[function] for function in functions]

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        signature, formats = self.signature, self.signature.formats
        is_cached = signature.cache != "none"
        cases = []
        plain = ((sizes, 0, "") for sizes in _PLAIN)
        for (*sizes, page_size), less, text in (*plain, *_MASKED, *_OF_A_CACHE * is_cached):
            words = [w for w in text.split(":") if w and (is_cached or w not in NEED_A_CACHE)]
            if not is_cached and "packed" not in words and "uneven" in words:
                words.remove("uneven")
            extents = (*sizes, signature.head_dim - less, page_size)[: len(signature.sizes)]
            fusion = formats.fusion(formats.needs_of(words))
            cases.append(replace(signature.case(dtype, layout, *extents), fusion=fusion))
        return cases
