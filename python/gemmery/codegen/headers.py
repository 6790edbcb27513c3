"""One header for each kernel."""

import json
from pathlib import Path

import jinja2

from gemmery.archs import Arch
from gemmery.codegen.rendering import TEMPLATES, environment
from gemmery.errors import InputError
from gemmery.families import Family
from gemmery.sweep.expansion import Kernel


def traits(kernel: Kernel, arch: Arch) -> str:
    """All that the header depends on besides files. The library reports it too."""
    family = kernel.family
    identity = {"operation": family.operation.name, "family": family.name, "arch": arch.name}
    return json.dumps({**identity, **({"isa": arch.isa} if arch.isa else {}), **kernel.point})


def generator_files(family: Family) -> list[Path]:
    own = [family.folder / "family.py", *sorted(family.folder.glob("*.j2"))]
    modules = [TEMPLATES.parent / f"{name}.py" for name in ("headers", "instructions", "rendering")]
    return [*own, *modules, *sorted(TEMPLATES.iterdir())]


def render_header(kernel: Kernel, arch: Arch) -> str:
    family = kernel.family
    try:
        return (
            environment(family.folder)
            .get_template(family.template.name)
            .render(
                **kernel.point,
                **family.template_values(kernel.point),
                name=kernel.name,
                operation=family.operation.name,
                traits=traits(kernel, arch),
            )
        )
    except jinja2.TemplateError as error:
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"{family.template}: {line}{error}") from None
