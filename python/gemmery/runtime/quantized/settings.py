"""What a checkpoint's `quantization_config` says about one weight, in the words of any format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import UnsupportedError

# Each of these changes what the tensors mean, in a way that no reader here follows.
_UNSUPPORTED = ("transform_config", "sparsity_config", "rotation", "is_marlin_format")


class Settings(NamedTuple):
    """None stands for what the config leaves out, which the tensors' shapes then decide."""

    bits: int | None
    group: int | None  # -1 for a scale for each channel
    is_symmetric: bool | None
    is_float: bool | None
    layout: str  # the format's own name for its variety, such as gptq_v2
    is_from_gptqmodel: bool


def _as_mapping(config: Any) -> Mapping[str, Any]:
    """The libraries' own classes hold these too."""
    return config if isinstance(config, Mapping) else vars(config)


def _word(value: Any) -> str:
    return str(getattr(value, "value", value) or "").lower()


def _schemes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """compressed-tensors may have one for each group of layers, and GPTQModel has `dynamic`."""
    if isinstance(overrides := config.get("dynamic"), Mapping):
        return [config, *({**config, **override} for override in overrides.values())]
    groups = map(_as_mapping, (config.get("config_groups") or {"": config}).values())
    return [
        {"format": group.get("format") or config.get("format"), **_as_mapping(group["weights"])}
        if group.get("weights")
        else config
        for group in groups
    ]


def _read(scheme: Mapping[str, Any]) -> Settings:
    def first(*keys: str) -> Any:
        return next((scheme[key] for key in keys if scheme.get(key) is not None), None)

    strategy, zero_point = _word(first("strategy")), first("zero_point")
    if strategy not in ("", "tensor", "channel", "group", "tensor_group"):
        raise UnsupportedError(
            f"strategy: it is {strategy}; scales are by group, channel or tensor"
        )
    return Settings(
        first("bits", "num_bits", "w_bit"),
        -1 if strategy in ("tensor", "channel") else first("group_size", "q_group_size"),
        first("sym", "symmetric") if zero_point is None else not zero_point,
        _word(first("type")) == "float" if first("type") else None,
        _word(first("checkpoint_format", "version", "format")),
        "gptqmodel:" in _word((first("meta") or {}).get("quantizer")),
    )


def settings_in(config: Mapping[str, Any]) -> list[Settings]:
    """Each that a layer of this checkpoint may have."""
    for key in _UNSUPPORTED:
        if config.get(key):
            raise UnsupportedError(f"{key}: a checkpoint that has it is not supported")
    return list(dict.fromkeys(map(_read, _schemes(config))))
