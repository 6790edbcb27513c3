"""`gemmery why`: prints the rule that rejects a point, or else the kernel's name."""

from collections.abc import Mapping
from pathlib import Path

from gemmery.contracts.parameters import Parameter
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.locations import search_path
from gemmery.pipeline.selection import chosen_arch
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress
from gemmery.sweep.documents import Entry
from gemmery.sweep.expansion import arguments_of, kernel_name, rules_of
from gemmery.sweep.spaces import read_parameters
from gemmery.sweep.variants import read_variants


def main(given: Mapping[str, str]) -> int:
    values = dict(given)
    settings = read_settings({name: values.pop(name) for name in ("arch", "isa") if name in values})
    if "family" not in values:
        raise InputError("name a family and its parameters, as in: family=cpu micro_m=30")
    families, arch = Families(search_path(Path(), "kernels")), chosen_arch(settings, Progress())
    family = families.named(values.pop("family"))
    base = family.operation
    of_variant = {
        p.name: values.pop(p.name)
        for p in base.variant_parameters(families.ops)
        if p.name in values
    }
    [operation] = read_variants(Entry(of_variant, "the point"), base, arch, families.ops)
    parameters = (
        Parameter("dtype", base.dtypes[0], base.dtypes, synonyms=base.synonyms),
        Parameter("layout", base.layouts[0], base.layouts, synonyms=base.synonyms),
        *family.parameters,
    )
    entry = Entry(values, "the point")
    fields = entry.fields(parameter.name for parameter in (*parameters, *family.options))
    read = read_parameters(entry, fields, parameters, f"the {family.name} family")
    point = {"arch": arch, "operation": operation, **{name: v[0] for name, v in read.items()}}
    print(" ".join(f"{name}={point[name]}" for name in read), f"on {arch.name}")

    if arch.name not in family.archs:
        print(f"rejected: {family.name} is for {', '.join(family.archs)}")
        return 1
    # Rules run in expansion's order, since one may rely on the earlier ones having passed.
    needs = {rule: arguments_of(rule, family, list(point)) for rule in rules_of(family)}
    for rule in sorted(needs, key=lambda rule: max(map(list(point).index, needs[rule]), default=0)):
        if reason := rule(**{name: point[name] for name in needs[rule]}):
            print(f"rejected by {family.name}.{rule.__name__}: {reason}")
            return 1
    print(f"valid, as {kernel_name(family, family.resolve(point))}")
    return 0
