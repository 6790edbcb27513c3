"""GEMM problems in the files of PyTorch's TunableOp, hipBLASLt and AITER."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from gemmery.contracts.problem_formats import ProblemFormats, Record, Translation
from gemmery.operations.gemm.fusion import Fusion, fusions_of, parts_in
from gemmery.operations.gemm.shape_files import aiter, hipblaslt, tunableop
from gemmery.operations.gemm.shape_files.cells import layer_of
from gemmery.operations.gemm.variant import Variant, activation_of

_LIKE_LAYOUT = ("transa", "transb", "trans_a", "trans_b", "a_t", "b_t", "transpose", "order")


@dataclass(frozen=True)
class GemmFormats(ProblemFormats):
    variant: Variant

    keys = ("variant", "bias", "activation", "residual", "parts")
    resemblances = MappingProxyType(dict.fromkeys(_LIKE_LAYOUT, "layout") | {"k_batch": "split_k"})

    def log_records(
        self, lines: Sequence[str], has_header: bool
    ) -> Iterable[tuple[int, Record]] | None:
        # A table of the user's own may quote a signature or a command in one of its cells.
        if has_header:
            return hipblaslt.printed_rows(lines) or None
        return tunableop.records(lines) or hipblaslt.records(lines) or None

    def spelling(self, key: str) -> str:
        words = key.split()
        known = hipblaslt.KEYS | aiter.KEYS
        return next((k for k in ("".join(words), "_".join(words)) if k in known), key)

    def translate(self, record: Record) -> Translation:
        for tool in (tunableop, hipblaslt, aiter):
            if tool.wrote(record):
                translation: Translation = tool.translate(record)
                return translation
        if record.get("splitk") == "0":
            raise ValueError(
                "splitK is 0. Here it counts parts, from 1. It is read as AITER's exponent, where "
                "0 is no split and 3 is eight parts, only beside AITER's columns, such as kernelId"
            )
        needs = layer_of(record)
        return Translation(settled=frozenset(needs), needs=needs)

    def needs_of(self, words: Sequence[str]) -> Mapping[str, str]:
        fusion = Fusion.of([word.strip().lower() for word in words])
        cells = vars(fusion) | {"parts": "+".join(map(str, fusion.parts))}
        return layer_of({key: str(value) for key, value in cells.items()})

    def fusion(self, needs: Mapping[str, str]) -> tuple[str, ...]:
        if self.variant.layer == "gated":
            return (needs.get("activation", "silu"),)
        bias, residual = (needs.get(key) == "yes" for key in ("bias", "residual"))
        parts = parts_in(needs["parts"]) if "parts" in needs else ()
        fusion = Fusion(bias, needs.get("activation", "none"), residual, parts)
        return fusion.words if self.variant.layer else ()

    def unmet(self, needs: Mapping[str, str], dtype: str) -> list[str]:
        variant, op = self.variant, self.variant.op
        offered = {
            "variant": [variant.layer or "none"],
            "bias": ["yes" if op and op.row_ds else "no"],
            "activation": [activation_of(op) if op else "none"],
            "residual": ["no"],
            "parts": [needs.get("parts", "")] * (variant.layer == "linear"),
            "batching": [variant.batching or "none"],
            "preshuffle": ["yes" if variant.preshuffle else "no"],
            "scales": [variant.scales or "none"],
            "output": [variant.output_type(dtype)],
        }
        if variant.layer:
            offered["activation"] = [each.activation for each in fusions_of(variant.layer)]
        if variant.layer == "linear":
            offered["bias"] = offered["residual"] = ["yes", "no"]
        lacking = [
            name
            for name, value in needs.items()
            if set(offered[name]).isdisjoint(value.split(" or "))
        ]
        return list(dict.fromkeys(_variant_with(name, needs) for name in lacking))


def _variant_with(name: str, needs: Mapping[str, str]) -> str:
    activation, layer = needs.get("activation", "none"), needs.get("variant", "none")
    known = dict.fromkeys(each.activation for each in fusions_of(layer))
    if name == "activation" and layer != "none" and activation not in known:
        return f"an activation that a {layer} layer has ({', '.join(known)}), not {activation:.40}"
    if name in ("bias", "residual") and layer == "gated":
        return f"a gated layer with a {name} (no kernel has it)"
    if name == "variant" or (name in ("bias", "activation") and layer != "none"):
        return f"the variant `layer: {layer}`"
    if name in ("residual", "parts"):
        return "the variant `layer: linear`"
    if name in ("bias", "activation"):
        op = "Bias" if needs.get("bias") == "yes" else ""
        op += "" if activation == "none" else activation.title().replace("_", "")
        return f"the variant `op: {op or 'none'}`"
    if name == "preshuffle":
        return "a variant with `preshuffle`" if needs[name] == "yes" else "a B that is not shuffled"
    return f"the variant `{name}: {needs[name]}`"
