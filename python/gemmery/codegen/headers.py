"""Renders each kernel's header from its family's template."""

import json

import jinja2

from gemmery.archs import Arch
from gemmery.codegen.jinja import environment
from gemmery.errors import InputError
from gemmery.sweep.expansion import Kernel


def traits(kernel: Kernel, arch: Arch) -> str:
    """Build the JSON that a library returns to describe the kernel."""
    identity = {"operation": kernel.operation.name, "family": kernel.family.name, "arch": arch.name}
    identity |= {"isa": arch.isa} if arch.isa else {}
    values = {key: value for key, value in kernel.point.items() if key not in identity}
    if all(tile := kernel.family.tiling(kernel.point).tile[:2]):
        values["tiling"] = tile
    description = {  # calls/kernels.py reads it
        "kind": kernel.family.operation.name,
        "dtype": kernel.dtype,
        "variant": dict(kernel.operation.variant_values),
        **kernel.operation.signature.traits(kernel.dtype),
    }
    if "tensors" in description and not kernel.operation.checker.is_users:
        description["has_method"] = True
    return json.dumps(identity | values | {"description": description})


def _registry_entry(kernel: Kernel) -> str:
    """Describe the kernel in the JSON format of Composable Kernel's dispatcher."""
    tiling = kernel.family.tiling(kernel.point)
    shapes = {"tile": tiling.tile, "wave": tiling.warps, "warp_tile": tiling.warp_tile}
    algorithm = {
        **{f"{key}_shape": dict(zip("mnk", shape, strict=True)) for key, shape in shapes.items()},
        "block_size": tiling.threads,
        "persistent": tiling.persistent,
        "double_buffer": tiling.double_buffer,
        "preshuffle": False,
        "transpose_c": False,
    }
    return json.dumps({"identifier": kernel.name, "name": kernel.name, "algorithm": algorithm})


def render_header(kernel: Kernel, arch: Arch) -> str:
    family = kernel.family
    try:
        return (
            environment(family.folder)
            .get_template(family.template.name)
            .render(
                {"family": family},
                **kernel.point,
                **family.template_values(kernel.point),
                name=kernel.name,
                tiling=family.tiling(kernel.point),
                registry_entry=_registry_entry(kernel),
                traits=traits(kernel, arch),
            )
        )
    except jinja2.TemplateError as error:
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"{family.template}: {line}{error}") from None
