"""What the shipped families may include, and where their options and defaults are written."""

import re

import pytest

from gemmery.authoring import Parameter
from gemmery.codegen.jinja import environment
from gemmery.commands.forks import shipped_families
from gemmery.families import Families
from support import ROOT, output_of

KERNELS = ROOT / "kernels"


@pytest.mark.parametrize("folder", ["common", "ops", *shipped_families()])
def test_nothing_includes_another_family(folder):
    included = {
        (path.name, header)
        for path in (KERNELS / folder).rglob("*.*")
        if "__pycache__" not in path.parts
        for header in re.findall(r'(?:#|{%)\s*(?:include|extends)\s*["<]([^">]+)', path.read_text())
    }
    assert included
    others = {"..", *shipped_families()} - {folder}
    assert [each for each in included if each[1].partition("/")[0] in others] == []


@pytest.mark.parametrize("name", shipped_families())
def test_no_family_writes_its_own_table_of_options(name):
    sources = [*(KERNELS / name).glob("*.*"), *KERNELS.glob("common/*/*_gemm/*")]
    assert not [path.name for path in sources if re.search(r"\bOption\b", path.read_text())]
    family = Families([KERNELS]).named(name)
    assert bool(family.options) == ("options.hpp.j2" in family.template.read_text())


@pytest.mark.parametrize("name", ["hopper", "tile", "cpu", "elementwise"])
def test_the_manual_has_every_default(name):
    sections = (ROOT / "docs/kernels.md").read_text().split("\n## ")
    [section] = [text for text in sections if text.split()[0] == name]
    documented = {}
    for names, defaults in re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE):
        names, defaults = (cell.replace("`", "").strip().split(", ") for cell in (names, defaults))
        documented |= zip(names, defaults * (len(names) // len(defaults)), strict=True)
    family = Families([KERNELS]).named(name)
    assert documented == {
        each.name: "" if each.default is None else str(each.default).lower()
        for each in (*family.parameters, *family.options)
    }


OPTIONS = (
    Parameter("split", default=3, most=8),
    Parameter("mode", default="slow", choices=("fast", "slow")),
    Parameter("early", default=True, choices=(False, True)),
    Parameter("blocks", default="all", words=("auto", "all")),
    Parameter("width", default=4, choices=(2, 4, 8)),
)
READER = """
#include "common/options.hpp"
%s
int main(int count, char** texts) {
  for (int i = 1; i < count; ++i) {
    gemmery::Call call = {};
    call.options = texts[i];
    Options o;
    if (o.read(call)) puts(gemmery::last_error);
    else printf("%%d %%d %%d %%d %%d\\n", o.split, o.mode == "slow", o.early, o.blocks, o.width);
  }
}
"""


def test_generated_options_have_the_declared_defaults_and_limits(tmp_path):
    struct = environment().get_template("options.hpp.j2").render(family={"options": OPTIONS})
    (tmp_path / "read.cpp").write_text(READER % struct)
    output_of("g++", "-std=c++17", f"-I{KERNELS}", tmp_path / "read.cpp", "-o", tmp_path / "read")
    expected = {
        "": "3 1 1 -1 4",
        "split=8 mode=fast early=0 blocks=70000 width=2": "8 0 0 70000 2",
        "blocks=5 blocks=auto": "3 1 1 0 4",
        "size=1": "option: this kernel has no option 'size'",
    }
    for text in ("split=0", "split=9", "mode=1", "early=2", "blocks=0", "blocks=few", "width=3"):
        expected[text] = f"option: '{text}' is not a value that {text.partition('=')[0]} takes"
    assert output_of(tmp_path / "read", *expected).splitlines() == list(expected.values())
