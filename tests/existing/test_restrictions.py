"""`restrictions`, in the sweeps of families."""

import json

import pytest

from gemmery.archs import arch_named
from gemmery.errors import InputError
from gemmery.sweep.documents import Entry
from gemmery.sweep.expansion import expand
from gemmery.sweep.expressions import Vocabulary

HOPPER = {"family": "hopper", "tile_m": [64, 128], "tile_n": [64, 128], "consumers": 1}


@pytest.fixture
def kernels(read):
    def kernels(*spaces, **keys):
        sweep = read("sm_90a", **{"dtype": "bf16", "layout": "rcr", "spaces": spaces} | keys)
        return list(expand([sweep], arch_named("sm_90a")).kernels.values())

    return kernels


def tiles(kernels):
    return [(kernel.point["tile_m"], kernel.point["tile_n"]) for kernel in kernels]


def test_they_hold_for_the_sweep_or_for_one_space_in_any_letter_case(kernels):
    assert len(kernels(HOPPER)) == 4
    assert tiles(kernels(HOPPER, restrictions="TILE_M < tile_n")) == [(64, 128)]
    assert tiles(kernels(HOPPER, restrictions="min(999, tile_m, tile_n) > 64")) == [(128, 128)]
    own = HOPPER | {"restrictions": ["tile_m == tile_n", "not tile_m < 100"]}
    assert tiles(kernels(own, HOPPER | {"tile_m": 64, "tile_n": 32})) == [(128, 128), (64, 32)]


def test_one_passes_over_a_family_that_lacks_its_names(kernels):
    found = kernels(HOPPER, {"family": "cpu"}, restrictions=["micro_m > 99", "tile_m > tile_n"])
    assert tiles(found) == [(128, 64)]


def test_they_name_run_time_options(kernels):
    found = kernels(
        HOPPER | {"tile_n": 64, "split_k": [1, 2, 4]}, restrictions="split_k * tile_m <= 128"
    )
    assert [kernel.spellings() for kernel in found] == [["", "split_k=2"], [""]]


def test_words_compare_and_auto_counts_as_its_number(kernels):
    restriction = "dtype == 'fp16' and tile_m == 64 or dtype == bf16 and tile_m == 128"
    found = kernels(HOPPER | {"tile_n": 64}, dtype=["fp16", "bf16"], restrictions=restriction)
    assert [(k.dtype, k.point["tile_m"]) for k in found] == [("fp16", 64), ("bf16", 128)]
    stages = {kernel.name: kernel.point["stages"] for kernel in kernels(HOPPER)}
    [deepest] = kernels(HOPPER, restrictions=f"stages >= {max(stages.values())}")
    assert deepest.name == max(stages, key=stages.get)


def test_a_composable_kernel_config_takes_them(read, tmp_path):
    sizes = {"tile_m": [64, 128], "tile_n": [128], "tile_k": [64], "warp_m": [2], "warp_n": [2]}
    sizes |= {"warp_k": [1], "warp_tile_m": [32], "warp_tile_n": [32], "warp_tile_k": [16]}
    config = {"tile_config": {key: {"values": values} for key, values in sizes.items()}}
    (tmp_path / "ck.json").write_text(json.dumps(config | {"restrictions": ["tile_m > 64"]}))
    sweep = read("gfx942", extends="ck.json", dtype="fp16", layout="rcr")
    assert set(tiles(expand([sweep], arch_named("gfx942")).kernels.values())) == {(128, 128)}
    assert not any("restrictions" in note for note in sweep.notes)


@pytest.mark.parametrize(
    ("restriction", "message"),
    [
        (
            "tile_mm > 1",
            r"s.yaml: restrictions\[0\]: unknown name 'tile_mm'. Did you mean 'tile_m'",
        ),
        ("tile_m / 2 > 1", r"'tile_m / 2' is not allowed"),
        ("tile_m >", "is not an expression"),
        ("__import__('os').system('true')", "is not allowed"),
        ("tile_m > 999", r"4 rejected by hopper.restriction\(tile_m > 999\), as in: tile_m=64"),
    ],
)
def test_mistakes(kernels, restriction, message):
    with pytest.raises(InputError, match=message):
        kernels(HOPPER, restrictions=[restriction])


@pytest.mark.parametrize(
    ("variant", "restriction", "kept"),
    [
        ({"batching": ["batched", "grouped"]}, "batching == grouped", "gemm_grouped"),
        ({"layer": ["linear", "gated"]}, "layer != gated", "gemm_linear"),
        ({"streamed": [True, False]}, "not streamed", "gemm"),
        ({"op": "MultiDAdd", "d_tensors": [1, 2]}, "d_tensors > 1", "_d2"),
        ({"op": ["MultiDAdd", "none"]}, "op != MultiDAdd", "gemm"),
    ],
)
def test_they_name_the_variants_keys(kernels, variant, restriction, kept):
    space = HOPPER | {"tile_m": 64, "tile_n": 64}
    assert len(kernels(space, variant=variant)) == 2
    [kernel] = kernels(space, variant=variant, restrictions=restriction)
    assert kernel.operation.name.endswith(kept)


SHARES = ["-0.5", "1e-1", "0.5f", 1, "1.0", "1.5", "2u", "0x10"]


def expression(text):
    words = [share for share in SHARES if isinstance(share, str)]
    return Vocabulary(["share", "n"], words).read(Entry(text, "s.yaml"))


@pytest.mark.parametrize(
    ("restriction", "kept"),
    [
        ("share >= 1", SHARES[3:]),
        ("share <= 2", SHARES[:-1]),
        ("share == 1", [1, "1.0"]),
        ("share == '0.5f' or share == -0.5", ["-0.5", "0.5f"]),
        ("0 < share < .6", ["1e-1", "0.5f"]),
        ("share * 3 == 0.3", ["1e-1"]),
        ("max(share, 2) == 16", ["0x10"]),
    ],
)
def test_numbers_compare_as_numbers_however_they_are_written(restriction, kept):
    assert [share for share in SHARES if expression(restriction).value({"share": share})] == kept


def test_a_fraction_never_reaches_whole_number_code():
    assert expression("n >= share * 8").in_cpp({"share": "0.5f"}) == "(n >= int64_t(4))"
    assert expression("share < 1 or n").in_cpp({"share": "1.5"}) == "(int64_t(0) || n)"
    with pytest.raises(InputError, match=r"comes to 0\.5"):
        expression("n * share >= 8").in_cpp({"share": "0.5f"})
