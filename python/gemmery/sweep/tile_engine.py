"""Reads a config of Composable Kernel's Tile Engine as a sweep of the tile family."""

from collections.abc import Callable, Collection
from typing import Any

from gemmery.operations.gemm.variant import PRESHUFFLES
from gemmery.sweep.documents import Entry
from gemmery.sweep.ignored import IgnoredKeys

_TILE_KEYS = tuple(f"{part}_{side}" for part in ("tile", "warp", "warp_tile") for side in "mnk")
_TRAIT_KEYS = ("pipeline", "scheduler", "epilogue", "pad_m", "pad_n", "pad_k", "persistent")
_RANGE_KEYS = ("values", "min", "max", "step", "exclude")
_DEFAULT_PROBLEMS = "1024x1024x1024,2048x2048x2048,4096x4096x4096"
# For each section, a map from Gemmery's variant key to Tile Engine's key and its default.
_VARIANTS = {
    "multi_d_config": {"op": ("elementwise_ops", "MultiDAdd"), "d_tensors": ("num_d_tensors", "2")},
    "multi_abd_config": {
        **{f"{x}_tensors": (f"num_{x}_tensors", "2") for x in "abd"},
        **{f"{x}_op": (f"{x}_elementwise_op", "PassThrough") for x in "ab"},
        "op": ("cde_elementwise_op", "PassThrough"),
    },
}
_TOP_KEYS = (
    "tile_config", "trait_config", "k_block_per_cu", "test_params", "problem", "description",
    *_VARIANTS,
)  # fmt: skip
_OFF_BY_DEFAULT = ("structured_sparsity", "permute_n")  # Turned off, they change nothing.
# Only Tile Engine's configs for block-scaled GEMMs have these keys.
_SCALE_KEYS = (
    "group_size_k", "group_size_n", "group_size_m", "a_preshuffle_quant", "b_preshuffle_quant",
    "preshuffle_quant",
)  # fmt: skip
_VARIABLES = {
    f"{theirs}{operand}": f"{ours}="
    for theirs, ours in (("datatype", "dtype"), ("dtype", "dtype"), ("layout", "layout"))
    for operand in ("", "_a", "_b", "_c")
}


def is_tile_engine_config(document: Entry) -> bool:
    return bool(document.fields().keys() & {"tile_config", "trait_config"})


def translate_tile_engine_config(
    document: Entry, note: Callable[[str], None], has_variant: bool
) -> dict[str, Entry]:
    """Convert a config to a sweep file's keys, and report the ignored keys to `note`.

    `has_variant` says that a sweep which extends the config states what its kernels compute.
    """
    config = _Config(document)
    if "streamk_config" in config.top:
        raise config.top["streamk_config"].error("the tile family has no stream-K variant")
    if not has_variant:
        _refuse_block_scales(document)
    tiles, traits = (
        config.section("tile_config", _TILE_KEYS),
        config.section("trait_config", _TRAIT_KEYS),
    )
    if missing := [key for key in _TILE_KEYS if key not in tiles]:
        strays = f"; {config.ignored}" if config.ignored else ""
        raise document.error(f"tile_config lacks {', '.join(missing)}{strays}")
    space = {key: config.values(tiles[key]) for key in _TILE_KEYS}
    space |= {key: config.values(traits[key]) for key in _TRAIT_KEYS if key in traits}
    if "k_block_per_cu" in config.top:
        space["k_block_per_cu"] = config.top["k_block_per_cu"].value

    variants = [config.variant(name) for name in _VARIANTS if name in config.top] or [{}]
    if "preshufflev2" in str(space.get("pipeline")).lower():
        variants = [variant | {"preshuffle": ["none", *PRESHUFFLES]} for variant in variants]
    problems = config.section("test_params", ("problem_sizes",)).get("problem_sizes")
    if "problem" in config.top and isinstance(config.top["problem"].value, dict):
        config.section("problem", ("description",))
    if config.ignored:
        note(f"{document.source}: {config.ignored}.")
    return {
        "dtype": Entry("fp16", document.source),
        "layout": Entry("rcr", document.source),
        "spaces": Entry({"family": "tile", **space}, document.source),
        "variant": Entry(variants, document.source, "variant"),
        "problems": problems or Entry(_DEFAULT_PROBLEMS, document.source),
    }


def _refuse_block_scales(document: Entry) -> None:
    """Refuse a block-scaled config, which does not say which operands have scales."""
    top = document.fields()
    keys = top | (top["trait_config"].fields() if "trait_config" in top else {})
    if found := [key for key in _SCALE_KEYS if key in keys]:
        raise document.error(
            f"with {' and '.join(found)}, it is of a block-scaled GEMM, and does not say which of "
            "ours. Write a sweep that `extends` it, with `dtype: fp8` and "
            "`variant: {scales: block}`, or block_a or block_b"
        )


class _Config:
    """Gives access to a config's sections, and collects the unknown keys in them."""

    def __init__(self, document: Entry) -> None:
        self.ignored = IgnoredKeys()
        self.top = self._known(document, _TOP_KEYS)

    def _known(self, entry: Entry, known: Collection[str]) -> dict[str, Entry]:
        fields = entry.fields()
        for key, unused in fields.items():
            if key not in known and not (key in _OFF_BY_DEFAULT and _is_off(unused.value)):
                # For a key in the wrong section, the note suggests the right one.
                elsewhere = {name: f"trait_config.{name}" for name in _TRAIT_KEYS} | _VARIABLES
                self.ignored.add(unused.path, known, elsewhere)
        return fields

    def section(self, name: str, known: Collection[str]) -> dict[str, Entry]:
        return self._known(self.top[name], known) if name in self.top else {}

    def values(self, entry: Entry) -> Any:
        """Return a parameter's values. As in Tile Engine, `values` overrides a range."""
        if not isinstance(entry.value, dict):
            return entry.value
        fields = self._known(entry, _RANGE_KEYS)
        kept = ("values", "exclude") if "values" in fields else _RANGE_KEYS
        return {key: fields[key].value for key in kept if key in fields}

    def variant(self, name: str) -> dict[str, Any]:
        given = self.section(name, [key for key, _ in _VARIANTS[name].values()])
        return {
            ours: self.values(given[key]) if key in given else default
            for ours, (key, default) in _VARIANTS[name].items()
        }


def _is_off(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return value.lower() == "false" if isinstance(value, str) else all(map(_is_off, inner))
