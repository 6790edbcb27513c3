"""What a checkpoint's `quantization_config` says about one weight, whichever format wrote it."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from ..runtime.errors import OperandError, UnsupportedError

# Each of these changes what the tensors mean, in a way that no reader here follows.
_UNSUPPORTED = ("transform_config", "rotation", "is_marlin_format")


class Settings(NamedTuple):
    """One weight's settings. None marks what the config leaves to the tensors' shapes."""

    bits: int | None
    group: int | None  # -1 for a scale for each channel
    is_symmetric: bool | None
    is_float: bool | None
    layout: str  # the format's own name for its sub-format, such as gptq_v2
    is_from_gptqmodel: bool
    needs_order: bool  # whether a g_idx must say which group each input is in
    block: tuple[int, int] | None  # the rows and the columns that share a scale


def _as_mapping(config: Any) -> Mapping[str, Any]:
    """A config as a mapping, even if it is an instance of a quantiser's own class."""
    return config if isinstance(config, Mapping) else vars(config)


def _word(value: Any) -> str:
    return str(getattr(value, "value", value) or "").lower()


def _schemes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """One scheme for each of compressed-tensors' groups, or each of GPTQModel's overrides."""
    if isinstance(overrides := config.get("dynamic"), Mapping):
        return [config, *({**config, **override} for override in overrides.values())]
    groups = map(_as_mapping, (config.get("config_groups") or {"": config}).values())
    return [
        {"format": group.get("format") or config.get("format"), **_as_mapping(group["weights"])}
        if group.get("weights")
        else config
        for group in groups
    ]


def _block(stated: Any) -> tuple[int, int] | None:
    """A block's sides, which compressed-tensors may spell as in "128x128"."""
    if stated is None:
        return None
    sides = re.fullmatch(r"[(\[]?([1-9]\d{0,8})(?:x|, )([1-9]\d{0,8})[)\]]?", str(stated))
    if not sides:
        raise OperandError(f"weight_block_size: it is {stated!r:.40}, and must be two sizes")
    return int(sides[1]), int(sides[2])


def _read(scheme: Mapping[str, Any]) -> Settings:
    def first(*keys: str) -> Any:
        return next((scheme[key] for key in keys if scheme.get(key) is not None), None)

    def whole(*keys: str) -> int | None:
        value = first(*keys)
        if value is not None and not (isinstance(value, Real) and float(value).is_integer()):
            raise OperandError(f"{keys[0]}: it is {value!r:.40}, and must be a whole number")
        return None if value is None else int(float(value))

    strategy, zero_point = _word(first("strategy")), first("zero_point")
    if strategy not in ("", "tensor", "channel", "group", "tensor_group", "block"):
        raise UnsupportedError(
            f"strategy: it is {strategy}; scales are by block, group, channel or tensor"
        )
    return Settings(
        whole("bits", "num_bits", "w_bit"),
        -1 if strategy in ("tensor", "channel") else whole("group_size", "q_group_size"),
        first("sym", "symmetric") if zero_point is None else not zero_point,
        _word(first("type")) == "float" if first("type") else None,
        _word(first("checkpoint_format", "version", "format")),
        "gptqmodel:" in _word((first("meta") or {}).get("quantizer")),
        _word(first("actorder")) in ("group", "dynamic", "true")
        or bool(first("desc_act") and not first("static_groups")),
        _block(first("weight_block_size", "block_structure")),
    )


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if config.get(key):
            raise UnsupportedError(f"{key}: a checkpoint that has it is not supported")
    sparsity = _word(_as_mapping(config.get("sparsity_config") or {}).get("format"))
    if sparsity not in ("", "dense"):
        raise UnsupportedError(f"sparsity_config: its format is {sparsity}, and only dense is read")


def config_for(config: Mapping[str, Any], layer: str) -> Mapping[str, Any]:
    """The config with only the compressed-tensors group that targets the named layer, if one does.

    As in that library, a name comes before a pattern, and a pattern before a class.
    """
    matches = [
        (target == "Linear", target != layer, target, key)
        for key, group in (config.get("config_groups") or {}).items()
        for target in _as_mapping(group).get("targets") or ()
        if target in (layer, "Linear") or (target.startswith("re:") and re.match(target[3:], layer))
    ]
    if not matches:
        return config
    key = min(matches)[-1]
    return {**config, "config_groups": {key: config["config_groups"][key]}}


def settings_in(config: Mapping[str, Any]) -> list[Settings]:
    """The settings that a layer of this checkpoint may have."""
    refuse_unsupported(config)
    return list(dict.fromkeys(map(_read, _schemes(config))))
