"""Reads a sweep's `kernel`, `parameters` and `restrictions` as one space."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gemmery.archs import ARCHS, Arch
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Signature
from gemmery.errors import InputError, NoKernels
from gemmery.files import user_path
from gemmery.operations import SHIPPED, shipped_operation
from gemmery.operations.declared.mistakes import RESERVED_OPERATIONS
from gemmery.sweep.documents import Entry, in_package
from gemmery.sweep.existing.arguments import SYMBOL, Argument, one_of, read_arguments
from gemmery.sweep.existing.declaration import DECLARING_KEYS, declare
from gemmery.sweep.existing.family import ExistingFamily, Wrapper
from gemmery.sweep.existing.macros import IDENTIFIER, Macro, read_macros, spell
from gemmery.sweep.existing.triton_entry import bind, start_triton, with_configs
from gemmery.sweep.expressions import Expression, Vocabulary
from gemmery.sweep.problems import Problem
from gemmery.sweep.restrictions import listed, restrict
from gemmery.sweep.spaces import Space, for_arch, is_by_arch

_KEYS = (
    "source", "entry", "arguments", "block", "grid", "shared_bytes", "alignment", "restrictions",
    "name", "operation", "success", *DECLARING_KEYS,
)  # fmt: skip
_GPU_SUFFIXES = (".cu", ".cuh", ".hip")
_ENTRY = re.compile(rf"(?P<function>{SYMBOL.pattern})\s*(<[\w\s:,<>()+*/%-]*>)?", re.ASCII)
_SUCCESSES = ("zero", "nonzero", "nonnegative", "always")
_ALIGNMENT = 16  # the widest load of a GPU, and what malloc gives
_ADVICE = (
    "{file}: if {name} is right only at some sizes, say which under `restrictions:`, as in "
    '"{size} == 4096" or "{size} % 64 == 0". If it needs pointers aligned to more than {alignment} '
    "bytes, set `kernel.alignment`; if it only rounds more coarsely, `kernel.tolerance`. "
    "Inputs span their types unless they have a `fill`, which indices and lengths need."
)


def read_kernel(
    sweep: Mapping[str, Entry], arch: Arch, problems_of: Callable[[Signature], Sequence[Problem]]
) -> tuple[Space, tuple[int, ...]]:
    """Return the kernel's space, and the sizes of its only problem if all shapes are constant."""
    block = sweep["kernel"]
    fields = _fields_on(block, arch)
    source, entry = _source(fields["source"]), " ".join(fields["entry"].text().split())
    if not (parts := _ENTRY.fullmatch(entry)):
        raise fields["entry"].error(f"{entry!r:.60} is not a function, as in scale or scale<4>")
    name = fields["name"].text() if "name" in fields else _name_after(parts["function"])
    if not IDENTIFIER.fullmatch(name):
        raise fields["name"].error(f"{name!r:.60} is not letters, digits and underscores")

    triton = start_triton(block, fields, source, arch) if source.suffix == ".py" else None
    macros = read_macros(sweep.get("parameters"), arch, has_bools=bool(triton))
    macros, rules = with_configs(triton, macros) if triton else (macros, [])
    keys = [macro.key for macro in macros]
    known = None
    given: Mapping[str, str] = {}
    if "operation" in fields:
        allowed = [each for each in SHIPPED if shipped_operation(each).signature.entry_arguments]
        word = one_of(fields["operation"], "operation", allowed)
        for key in fields.keys() & set(DECLARING_KEYS):
            raise fields[key].error(f"the operation {word} has its own")
        known = shipped_operation(word)
        given = known.signature.entry_arguments
    sizes = known.signature.sizes if known else _sizes(fields, macros)
    for macro in (macro for macro in macros if macro.name in sizes):
        raise sweep.get("parameters", block).error(f"{macro.name} is a size too; rename the size")
    names = {size: size for size in sizes} | {macro.name: macro.key for macro in macros}
    words = [word for macro in macros for word in macro.words]
    vocabulary = Vocabulary(names, words)
    arguments = read_arguments(listed(fields["arguments"]), vocabulary, keys, given)
    for argument in arguments:
        if known and argument.is_operand:
            raise argument.entry.error(f"the operation gives the tensors: {', '.join(given)}")
        if argument.role == "none" and not triton:
            raise argument.entry.error("only a Triton kernel takes None")
    computed = {name: name for name in triton.description.heuristics} if triton else {}
    for_grid = Vocabulary(computed | names, words)
    grid, threads = _geometry(block, fields, for_grid, source, arguments, arch)

    stated = [*listed(sweep.get("restrictions")), *listed(fields.get("restrictions"))]
    restrictions = [vocabulary.read(each) for each in stated]
    on_calls = [each for each in restrictions if not each.names.isdisjoint(sizes)]
    on_points = [each for each in restrictions if each.names.isdisjoint(sizes)]
    on_sizes = [each for each in on_calls if each.names.isdisjoint(keys)]
    operation, only = (known, ()) if known else declare(block, name, sizes, arguments, on_sizes)

    shared = vocabulary.read(fields["shared_bytes"]) if "shared_bytes" in fields else None
    alignment = 1 if triton else _ALIGNMENT
    if "alignment" in fields:
        alignment = fields["alignment"].positive_number(256)
    if alignment & (alignment - 1):
        raise fields["alignment"].error(f"{alignment} is no power of two")
    sweep_file = re.sub(r"[^\w. -]", "_", Path(block.source).name, flags=re.ASCII)
    success = one_of(fields["success"], "value", _SUCCESSES) if "success" in fields else "by_type"
    expressions = [*restrictions, *grid, *threads, shared]
    expressions += [x for each in arguments for x in (*each.shape, each.expression)]
    if arch.kind == "cpu":
        expressions += [
            vocabulary.read(x) for k in ("grid", "block") for x in listed(fields.get(k))
        ]
    used = {key for each in expressions if each for key in each.names}
    in_entry = re.findall(r"\w+", entry)
    only_for_source = [m for m in macros if m.key not in used and m.name not in in_entry]
    bound, problems = None, []
    if triton:
        bound, only_for_source = bind(triton, sweep, arguments, sizes, macros, used), []
        extents = (each.extents for each in problems_of(operation.signature))
        problems = [dict(zip(sizes, each, strict=False)) for each in extents]
    is_c = source.suffix == ".c" and arch.kind == "cpu"
    takes_default_stream = arch.kind != "cpu" and not grid and not _has_stream(arguments)
    wrapping = Wrapper(
        source, entry, sweep_file, not known, sizes, arguments, macros, on_calls, alignment,
        grid, threads, shared, is_c, takes_default_stream, success, only_for_source, bound,
        problems,
    )  # fmt: skip
    prefix = f"{name}_" if known else ""  # a declared operation has that name already
    family = ExistingFamily(
        operation=operation,
        archs=(arch.name,),
        parameters=tuple(map(Parameter, keys)),
        spell=lambda point: prefix + spell(macros, point),
        template_values=wrapping.template_values,
        dynamic_shared_bytes=wrapping.dynamic_shared_bytes,
        folder=source.parent,
        include_dirs=() if triton else (".",),
        flags=_flags(arch, takes_default_stream),
        advice=_ADVICE.format(
            file=block.source, name=name, size=operation.signature.sizes[0], alignment=alignment
        ),
        given_name=name,
        is_c=is_c,
        sizes_taken=wrapping.sizes_taken,
        sweep_file=block.source,
        macros=macros,
        only_for_source=only_for_source,
    )
    space = Space(family, (), {macro.key: macro.values for macro in macros}, tuple(rules))
    return functools.reduce(lambda s, each: next(restrict(s, each)), on_points, space), only


def _fields_on(block: Entry, arch: Arch) -> dict[str, Entry]:
    """Return the block's keys for one arch, since a value may be a mapping keyed by arch."""
    fields = block.fields(_KEYS)
    for key in ("source", "entry", "arguments"):
        if key not in fields:
            raise block.error(f"the key {key!r} is missing")
    chosen = {k: for_arch(x, arch) if is_by_arch(x) else x for k, x in fields.items()}
    for key, field in fields.items():
        if is_by_arch(field) and key in ("arguments", *DECLARING_KEYS):
            raise field.error("it must be the same on every arch")
        if chosen[key] is None and key in ("source", "entry"):
            served = ", ".join(field.fields())
            raise NoKernels(str(field.error(f"none is for arch={arch.name}; it has: {served}")))
    return {key: field for key, field in chosen.items() if field}


def _source(entry: Entry) -> Path:
    try:
        path = (Path(entry.source).parent / user_path(in_package(entry.text()))).absolute()
    except InputError as error:
        raise entry.error(str(error)) from None
    if not entry.text().isprintable() or re.search(r'["\\]', path.name):
        raise entry.error("an #include cannot name this file; rename it")
    if not path.is_file():
        raise entry.error(f"there is no file {str(path)!r}")
    return path


def _name_after(function: str) -> str:
    name = re.sub("_+", "_", function.rpartition(":")[2]).strip("_")
    return f"own_{name}" if name in RESERVED_OPERATIONS or not name[:1].isalpha() else name


def _sizes(fields: Mapping[str, Entry], macros: Sequence[Macro]) -> tuple[str, ...]:
    """Read `sizes`. The default is the names that appear alone in a shape, in order of use."""
    if "sizes" in fields:
        for item in listed(fields["sizes"]):
            if not IDENTIFIER.fullmatch(item.text()):
                raise item.error(f"{item.text()!r:.60} is not a name; write several as [m, n]")
        return tuple(item.text() for item in listed(fields["sizes"]))
    described = [a.fields() for a in listed(fields["arguments"]) if isinstance(a.value, dict)]
    extents = [extent.text() for each in described for extent in listed(each.get("shape"))]
    taken = {macro.name for macro in macros}
    return tuple(dict.fromkeys(x for x in extents if IDENTIFIER.fullmatch(x) and x not in taken))


def _geometry(
    block: Entry,
    fields: Mapping[str, Entry],
    vocabulary: Vocabulary,
    source: Path,
    arguments: Sequence[Argument],
    arch: Arch,
) -> tuple[list[Expression], list[Expression]]:
    """Read the grid and the block, if any. Raise NoKernels if the source is for another arch."""
    grid, threads = ([*map(vocabulary.read, listed(fields.get(k)))] for k in ("grid", "block"))
    for key, extents in (("grid", grid), ("block", threads)):
        if len(extents) > 3:
            raise fields[key].error(f"it has {len(extents)} extents, and the most is 3")
    if grid and source.suffix == ".py":
        return grid, []
    if bool(grid) != bool(threads) or ("shared_bytes" in fields and not grid):
        raise block.error(f"the key {'block' if grid else 'grid'!r} is missing")
    has_grid = bool(grid) and source.suffix != ".c"
    is_for_gpus = has_grid or _has_stream(arguments) or source.suffix.lower() in _GPU_SUFFIXES
    if not is_by_arch(block.fields()["source"]) and is_for_gpus == (arch.kind == "cpu"):
        served = ", ".join(n for n, each in ARCHS.items() if (each.kind != "cpu") == is_for_gpus)
        reason = f"{source.name} is not for arch={arch.name}; it is for: {served}"
        raise NoKernels(str(fields["source"].error(reason)))
    if arch.kind == "cpu":
        return [], []
    function = re.split(r"\s*<", fields["entry"].text())[0].rpartition(":")[2].strip()
    text = source.read_text(errors="replace")
    if not grid and re.search(rf"__global__[^;{{}}]*\b{function}\s*\(", text):
        raise block.error("a __global__ function needs 'grid' and 'block'")
    return grid, threads


def _has_stream(arguments: Sequence[Argument]) -> bool:
    return any(argument.role == "stream" for argument in arguments)


def _flags(arch: Arch, takes_default_stream: bool) -> list[str]:
    """Return the flags for a user's source, which may use exceptions.

    The link drops code that the entry never reaches, such as a `main` that calls another library,
    and fails on any other undefined symbol.
    """
    host = ["-fexceptions", "-ffunction-sections", "-fdata-sections"]
    link = ["-Wl,--gc-sections", "-Wl,--no-undefined"]
    if arch.kind == "cpu":
        # On a GPU, a library may need the driver, which a machine that only compiles lacks.
        return [*host, *link, "-Wl,--no-allow-shlib-undefined"]
    if arch.kind == "nvidia":
        per_thread = ["--default-stream=per-thread"] * takes_default_stream
        return [f"-Xcompiler={','.join(host)}", *link, *per_thread]
    return [*host, *link, *["-fgpu-default-stream=per-thread"] * takes_default_stream]
