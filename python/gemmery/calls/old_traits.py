"""The migration for stored kernels whose traits have no `description`."""

import re
from collections.abc import Mapping
from typing import Any

_CACHES = {"_cached": "contiguous", "_paged": "paged"}


def description_in(traits: Mapping[str, Any]) -> Mapping[str, Any]:
    """The traits' own description, or else the one that today's build would have written."""
    # A family's parameter may have one of these names too, but its value is never a mapping.
    parts = {key: dict(value) for key, value in traits.items() if isinstance(value, Mapping)}
    if "description" in parts:
        return parts["description"]
    if variant := parts.get("variant"):
        return {"kind": "gemm_variant", "dtype": variant.pop("input"), "variant": variant}
    if variant := parts.get("layer"):
        variant["layer"] = variant.pop("kind")
        return {"kind": "gemm_layer", "dtype": variant.pop("input"), "variant": variant}
    kind, variant = _variant_named(traits["operation"])
    described = {"kind": kind, "dtype": traits["dtype"], "variant": variant}
    return described | {"has_method": bool(variant)} | parts.get("signature", {})


def _variant_named(operation: str) -> tuple[str, dict[str, Any]]:
    """The kind and the variant, for the operations that only their names described."""
    if found := re.fullmatch(r"attention_h(\d+)(|_causal|_cached|_paged)", operation):
        causal, cache = found[2] == "_causal", _CACHES.get(found[2], "none")
        return "attention", {"head_dim": int(found[1]), "causal": causal, "cache": cache}
    if found := re.fullmatch(r"quantized_(?P<weights>\w+)_(?P<layer>linear|gated)", operation):
        return "quantized", found.groupdict()
    if found := re.fullmatch(r"elementwise_(?P<op>\w+)_to_(?P<output>\w+)", operation):
        return "elementwise", found.groupdict()
    return operation, {}
