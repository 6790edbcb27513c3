"""An edit changes the checker hash of the operations that it can affect, and of no others."""

import re
import shutil

import pytest

from gemmery.archs import arch_named
from gemmery.bench import checker_hash
from gemmery.families import Families
from gemmery.locations import DATA, PACKAGE
from gemmery.operations import SHIPPED, shipped_operation

FAMILIES = Families([DATA / "kernels", DATA / "examples/families"])


def first_variant(operation):
    parameters = operation.variant_parameters(FAMILIES.ops)
    values = {p.name: p.choices[0] if p.default is None else p.default for p in parameters}
    return operation.variant(values, arch_named("sm_90a"), FAMILIES.ops)


OPERATIONS = {name: first_variant(shipped_operation(name)) for name in SHIPPED}
OPERATIONS["softmax"] = FAMILIES.named("my_softmax").operation


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    copy = tmp_path_factory.mktemp("hash") / "gemmery"
    return shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__", "data"))


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("operations/attention/reference.py", {"attention"}),
        ("operations/gemm/reference.py", {"gemm", "quantized"}),
        ("operations/quantized/checker.py", {"quantized"}),
        ("quantization/packing.py", {"experts", "quantized"}),
        ("operations/elementwise/__init__.py", {"elementwise"}),
        ("operations/declared/checker.py", {"attention", "conv", "experts", "softmax"}),
        ("bench/verification/trials.py", set(OPERATIONS)),
        ("contracts/tolerance.py", set(OPERATIONS)),
        ("operations/pooling/reference.py", set()),
        ("calls/attention.py", set()),
    ],
)
def test_an_edit_reaches_only_the_operations_that_build_on_it(package, monkeypatch, file, affected):
    def hashes():
        checker_hash._source_hash.cache_clear()
        found = {name: checker_hash.checker_hash_of(each) for name, each in OPERATIONS.items()}
        checker_hash._source_hash.cache_clear()
        return found

    monkeypatch.setattr(checker_hash, "PACKAGE", package)
    before = hashes()
    (package / file).parent.mkdir(exist_ok=True)
    with (package / file).open("a") as source:
        source.write("# edited\n")
    assert {name for name, after in hashes().items() if after != before[name]} == affected


@pytest.mark.parametrize("name", SHIPPED)
def test_the_hash_covers_the_operations_folder_and_all_that_its_checker_imports(name):
    patterns = (*checker_hash.VERIFIER_FILES, *OPERATIONS[name].source_files)
    assert all(list(PACKAGE.glob(pattern)) for pattern in patterns)
    covered = {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    assert set(PACKAGE.glob(f"operations/{name}/*.py")) <= covered
    for path in (each for each in covered if each.stem not in ("baseline", "blas")):
        imports = r"from gemmery\.((?:operations|quantization)\.[\w.]+) import"
        for module in re.findall(imports, path.read_text()):
            place = PACKAGE / module.replace(".", "/")
            files = {place.with_suffix(".py"), place / "__init__.py"}
            assert files & covered or place.name in ("baselines", "layers", "shape_files"), (
                path,
                module,
            )
