import itertools
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmery.archs import arch_named
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.sweep.expansion import expand
from gemmery.sweep.sweeps import read_sweep
from support import KINDS, ROOT

FAMILIES = Families([ROOT / "kernels", ROOT / "tests"])
HOPPER = arch_named("sm_90a")
HEAD = "dtype: bf16\nlayout: rcr\nspaces:\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")

    def load_text(text, name="s.yaml", **selection):
        (folder / name).write_bytes(text.encode())
        return expand([read_sweep(folder / name, HOPPER, FAMILIES, {})], HOPPER, **selection)

    return load_text


def hopper(parameters):
    return f"{HEAD}- {{family: hopper, tile_m: 128, {parameters}}}\n"


@pytest.mark.parametrize(
    "widths",
    [
        "[64, 128, 256]",
        "{values: [64, 128.0, '256', 64]}",
        "{min: 64, max: 300, step: 64, exclude: [192]}",
        "{VALUES: [64, 128, 192, 256], exclude: 192}",
    ],
)
def test_forms_of_a_parameter(load, widths):
    kernels = load("\ufeff" + hopper(f"tile_n: {widths}").replace("\n", "\r\n")).kernels
    assert [kernel.point["tile_n"] for kernel in kernels.values()] == [64, 128, 256]


def test_a_name_spells_out_resolved_parameters(load):
    text = hopper("tile_n: 256, cluster_m: 2, stages: [full, 4]")
    assert list(load(text).kernels) == ["gemm_bf16_rcr_hopper_128x256x64_s4_c2x1_w2"]


def test_options_multiply_candidates_not_kernels(load):
    text = hopper("tile_n: 64, split_k: [1, 2], reduction: [two_stage, stream_k]")
    [kernel] = load(text + "- {family: hopper, tile_m: 128, tile_n: 64, pdl: yes}").kernels.values()
    assert kernel.spellings() == ["", "pdl=1", "split_k=2", "split_k=2 reduction=stream_k"]
    assert kernel.spellings({"split_k": 1}) == ["", "pdl=1"]
    assert kernel.spellings({"split_k": 5}) == [
        "split_k=5",
        "split_k=5 pdl=1",
        "split_k=5 reduction=stream_k",
    ]


def test_only_and_max_kernels(load):
    text = hopper("tile_n: [256, 64, 128], cluster_m: [2, 1]")
    chosen = load(text, only="*c1x1*", most=2).kernels.values()
    assert [(k.point["tile_n"], k.point["cluster_m"]) for k in chosen] == [(256, 1), (64, 1)]
    with pytest.raises(InputError, match="matches no kernel"):
        load(text, only="nothing")


BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(
    f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            hopper("tile_n: 64, stagse: 4"),
            r"spaces\[0\]: unknown key 'stagse'. Did you mean 'stages'",
        ),
        (hopper("tile_n: 64, tile_m: 64"), "line 4: the key 'tile_m' appears twice"),
        (hopper("tile_n: 64, TILE_M: 64"), "the key 'TILE_M' appears twice"),
        (hopper("stages: 4"), "tile_n is missing"),
        (hopper("tile_n: {min: 8, max: 64, step: 0}"), r"tile_n.step: 0 is not allowed"),
        (hopper("tile_n: {min: 8, max: 64, step: -8}"), r"tile_n.step: -8 is not allowed"),
        (hopper("tile_n: {min: 64, max: 8}"), "min 64 is above max 8"),
        (hopper("tile_n: [64, 0]"), r"tile_n\[1\]: 0 is not allowed"),
        (hopper("tile_n: []"), "it has no values"),
        (hopper("tile_n: 64, swap: maybe"), "Allowed: false, true"),
        (hopper("tile_n: 64, stages: ful"), "Did you mean 'full'"),
        (hopper("tile_n: 64").replace("rcr", "rcc"), "column-major C"),
        (hopper("tile_n: 64").replace("bf16", "fp64"), "Allowed: fp16, bf16"),
        (hopper("tile_n: 64").replace("hopper", "hoper"), "Did you mean 'hopper'"),
        (hopper("tile_n: 64") + "format: 2\nnew_key: 1", "reads up to format 1"),
        (hopper("tile_n: 64") + "extends: s.yaml", "extends itself"),
        (HEAD + "- {family: cpu}", "none is for arch=sm_90a; they are for: cpu"),
        (HEAD + "- {family: elementwise, arch: gfx942}", "they are for: gfx942"),
        (
            hopper("tile_n: [20, 256], stages: 9"),
            r"(?s)no point is valid.*wgmma_shape.*shared_memory",
        ),
        (
            hopper("tile_n: {min: 1, max: 1000000000}"),
            "1,000,000,000 points, and the limit is 100,000,000",
        ),
        (HEAD + "- {family: faulty, copy: {min: 1, max: 100001}}", "limit of 100,000"),
        (BOMB, "aliases expand past the limit"),
        ("spaces: &a [*a]", "alias contains itself"),
        ("spaces: [", "line 1"),
        ("", "it is empty"),
        ("dtype:\xa0fp16\nlayout: rcr", "no-break spaces"),
    ],
    ids=range(26),
)
def test_a_mistake_is_named_with_its_file(load, text, words):
    with pytest.raises(InputError, match=words) as caught:
        load(text)
    assert "s.yaml" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"dtype": "fp16", "dtype": "bf16"}', "'dtype' appears twice"),
        ('// mine\n{"dtype": "fp16"}', "not valid JSON near '// mine"),
        ("\n", "it is empty"),
    ],
)
def test_a_mistake_in_json_is_named(load, text, words):
    with pytest.raises(InputError, match=words):
        load(text, "s.json")


def test_overlong_names_are_refused_before_any_work(tmp_path):
    (tmp_path / "wordy").mkdir()
    family = (ROOT / "tests/faulty/family.py").read_text().replace('"faulty_', '"' + "x" * 300)
    (tmp_path / "wordy/family.py").write_text(family)
    (tmp_path / "s.yaml").write_text(HEAD + "- {family: wordy, copy: [1, 2]}")
    with pytest.raises(InputError, match="at most 240"):
        expand([read_sweep(tmp_path / "s.yaml", HOPPER, Families([tmp_path]), {})], HOPPER)


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
def test_shipped_sweeps(dtype, layout):
    for arch in (
        HOPPER,
        *(arch_named("cpu", isa) for isa in ("x86-64-v3", "x86-64-v4", "armv8-a")),
    ):
        sweep = read_sweep(ROOT / f"configs/{dtype}_{layout}.yaml", arch, FAMILIES, {})
        names = expand([sweep], arch).kernels
        assert len(names) >= (48 if (arch, layout) == (HOPPER, "rcr") else 6)
        assert all(name.startswith(f"gemm_{dtype}_{layout}_") for name in names)
        assert len(sweep.problems) >= 4


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True)


@given(
    st.fixed_dictionaries({
        "tile_m": some(16, 64, 128, 144, 256), "tile_n": some(24, 64, 104, 128, 256),
        "tile_k": some(32, 64, 128), "swap": some(False, True), "consumers": some(1, 2),
        "ping_pong": some(False, True), "cluster_m": some(1, 2, 3), "cluster_n": some(1, 2),
        "stages": some(2, 4, 9),
    }),
    st.sampled_from(["rcr", "crr"]),
)  # fmt: skip
def test_pruning_agrees_with_trying_every_point(load, space, layout):
    """So names are distinct too: each legal point has its own entry."""
    family, legal, rejected = FAMILIES.named("hopper"), [], 0
    for values in itertools.product(*space.values()):
        point = {"arch": arch_named("sm_90a"), "operation": family.operation, "dtype": "bf16"}
        point |= {"layout": layout, **dict(zip(space, values, strict=True))}
        arguments = (
            rule.__code__.co_varnames[: rule.__code__.co_argcount] or point for rule in family.rules
        )
        if any(
            rule(**{n: point[n] for n in names})
            for rule, names in zip(family.rules, arguments, strict=True)
        ):
            rejected += 1
        else:
            legal.append(point)
    sweep = {
        "dtype": "bf16",
        "layout": layout,
        "spaces": [{"family": "hopper", **space}, {"family": "faulty"}],
    }
    expansion = load(json.dumps(sweep), "s.json")
    assert Counter(k.family.name for k in expansion.kernels.values())["faulty"] == 1
    assert sorted(
        map(
            str, (sorted(k.point.items()) for k in expansion.kernels.values() if k.family is family)
        )
    ) == sorted(str(sorted(point.items())) for point in legal)
    assert sum(rejection.points for rejection in expansion.rejections.values()) == rejected
