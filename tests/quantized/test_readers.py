"""What `pack_weight` refuses. It needs no kernel for that."""

import numpy as np
import pytest

import gemmery
from checkpoint_layouts import awq, gptq, random_layer
from gemmery import PackedWeight
from gemmery.quantization import weights
from gemmery.quantization.settings import config_for
from gemmery.runtime.dtypes import numpy_type

*PARTS, WEIGHT = random_layer(16, 128, 32)
GPTQ, AWQ = gptq(*PARTS), awq(*PARTS)
SIGNED = {
    "weight": (PARTS[0] - 8).astype(np.int8),
    "weight_zero_point": (PARTS[1] - 8).astype(np.int8),
    "weight_scale": PARTS[2],
}
INT8 = {"weight": np.ones((4, 64), np.int8), "weight_scale": np.ones((4, 1), np.float32)}
FP4 = {
    "weight_packed": np.ones((4, 16), np.uint8),
    "weight_scale": np.ones((4, 2), numpy_type("e4m3")),
}
NAN_IN_FP8 = np.full((4, 64), np.nan, numpy_type("e4m3"))
BLOCKS = {
    "weight": np.ones((4, 64), numpy_type("e4m3")),
    "weight_scale_inv": np.ones((2, 4), np.float32),
}
CT = "compressed-tensors"


def pack_weight(*arguments):
    return PackedWeight(*weights.pack_weight(*arguments))


@pytest.mark.parametrize(
    ("tensors", "format", "config", "words"),
    [
        (GPTQ | {"g_idx": GPTQ["g_idx"] % 3}, "gptq", {}, "groups do not all have 32 inputs"),
        (GPTQ | {"g_idx": GPTQ["g_idx"] + 1}, "gptq", {}, "not among the 4"),
        (GPTQ | {"g_idx": GPTQ["g_idx"][:64]}, "gptq", {}, "shape: g_idx"),
        (GPTQ | {"g_idx": GPTQ["g_idx"] / 1}, "gptq", {}, "dtype: g_idx"),
        (GPTQ, "gptq", {"group_size": 96}, "K = 128 is no multiple of 96"),
        (GPTQ, "gptq", {"group_size": 64}, "group_size: it is 64, and K = 128 has 4 scales"),
        (gptq(*random_layer(8, 64, 16)[:3]), "gptq", {}, "must be a multiple of 32"),
        (GPTQ, "gptq", {"bits": "4"}, "bits: it is '4', and must be a whole number"),
        (GPTQ, "gptq", {"bits": 3}, "bits: it is 3"),
        (GPTQ, "gptq", {"bits": 8}, "bits: it is 8, and the tensors' shapes say 4"),
        (GPTQ, "gptq", {"checkpoint_format": "marlin"}, "checkpoint_format: it is marlin"),
        (GPTQ, "gptq", {"sym": True}, "sym: the config says symmetric"),
        (GPTQ | {"scales": GPTQ["scales"] * np.inf}, "gptq", {}, "infinite or NaN"),
        (GPTQ | {"qweight": WEIGHT}, "gptq", {}, "dtype: qweight is float64"),
        ({"qweight": GPTQ["qweight"]}, "gptq", {}, "there is no qzeros"),
        (AWQ, "gptq", {}, "shape: qweight"),
        (GPTQ, "awq", {}, "g_idx is not one of"),
        (AWQ, "awq", {"version": "GEMV"}, "version: it is gemv"),
        (AWQ, "exl2", {}, "format: exl2 is not one of"),
        (INT8 | {"weight_scale": np.ones((4, 2), "f4")}, CT, {}, "8 are supported by channel"),
        (INT8 | {"weight_zero_point": np.ones((4, 1), "i1")}, CT, {}, "with no zero points"),
        (INT8, CT, {"strategy": "token"}, "strategy: it is token"),
        (INT8, CT, {"transform_config": {"hadamard": 1}}, "transform_config"),
        (INT8, CT, {"sparsity_config": {"format": "sparse-bitmask"}}, "format is sparse-bitmask"),
        (BLOCKS, CT, {"weight_block_size": [128, 128]}, "does not fit blocks of 128"),
        (BLOCKS, CT, {"weight_block_size": [2, 16]}, "16 of K, which is no multiple of 32"),
        (BLOCKS, CT, {"weight_block_size": [0, 16]}, "must be two sizes"),
        (BLOCKS | {"weight_scale_inv": np.full((2, 2), np.inf, "f4")}, CT, {}, "infinite or NaN"),
        (INT8, CT, {"symmetric": False}, "there is no weight_zero_point"),
        (INT8 | {"input_rotation": np.eye(64)}, CT, {}, "input_rotation is not one of"),
        (INT8 | {"weight": np.ones((4, 64), "f2")}, CT, {}, "weight is not compressed"),
        (INT8 | {"weight": 9 * INT8["weight"]}, CT, {"num_bits": 4}, "has larger values"),
        (INT8, CT, {"type": "float"}, "type: weight is int8"),
        (INT8 | {"weight": NAN_IN_FP8}, CT, {}, "infinite or NaN"),
        (FP4, CT, {}, "weight_global_scale: NVFP4 has one"),
        (WEIGHT[:, :100], "int4_g32", {}, "K = 100 is no multiple of 32"),
        (WEIGHT * np.nan, "int8", {}, "infinite or NaN"),
        (WEIGHT, "gptq", {}, "not a dict"),
    ],
)
def test_refusals(tensors, format, config, words):
    with pytest.raises(gemmery.GemmeryError, match=words):
        pack_weight(tensors, format, config)


def test_one_layer_packs_alike_from_each_layout():
    packed = [
        pack_weight(GPTQ, None, {"quant_method": "gptq", "bits": 4, "desc_act": True}),
        pack_weight(gptq(*PARTS, v2=True), "gptq", {"checkpoint_format": "gptq_v2"}),
        pack_weight(AWQ, "awq", {"w_bit": 4, "q_group_size": 32.0, "zero_point": True}),
        pack_weight(SIGNED, CT, {"num_bits": 4, "symmetric": False}),
    ]
    assert {each[1:] for each in packed} == {("int4_g32", (16, 128))}
    assert len({each.array.tobytes() for each in packed}) == 1


@pytest.mark.parametrize("quantizer", ["gptqmodel:0.9.0", ["optimum:1.24.0", "gptqmodel:7.7.0"]])
def test_gptqmodel_borrows_from_the_next_zero_point(quantizer):
    v2 = gptq(*PARTS, v2=True)
    v1 = v2 | {"qzeros": v2["qzeros"] - 0x11111111}
    assert (v1["qzeros"] != GPTQ["qzeros"]).any()
    found = pack_weight(v1, "gptq", {"meta": {"quantizer": quantizer}})
    assert np.array_equal(found.array, pack_weight(GPTQ, "gptq", {}).array)


def test_gptqmodel_may_give_some_layers_other_settings():
    dynamic = {"-:.*o_proj": {}, "+:.*down_proj": {"group_size": 32, "sym": False}}
    found = pack_weight(GPTQ, "gptq", {"group_size": 128, "sym": True, "dynamic": dynamic})
    assert np.array_equal(found.array, pack_weight(GPTQ, "gptq", {}).array)


def test_modelopt_multiplies_where_compressed_tensors_divides():
    theirs = {"weight": FP4["weight_packed"], "weight_scale": FP4["weight_scale"]}
    first = pack_weight(theirs | {"weight_scale_2": np.float32(0.25)}, CT, {})
    second = pack_weight(FP4 | {"weight_global_scale": np.array([4], "f4")}, CT, {})
    assert np.array_equal(first.array, second.array)


def test_a_layer_takes_the_group_that_targets_it():
    targets = {"all": ["Linear"], "down": ["re:.*down_proj"], "one": ["0.down_proj"]}
    config = {"config_groups": {key: {"targets": each} for key, each in targets.items()}}
    for layer, group in {"0.up_proj": "all", "1.down_proj": "down", "0.down_proj": "one"}.items():
        assert list(config_for(config, layer)["config_groups"]) == [group]
