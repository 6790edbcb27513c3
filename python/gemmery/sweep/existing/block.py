"""Reads a sweep's `kernel`, `parameters` and `restrictions` as one space."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gemmery.archs import Arch
from gemmery.contracts.operation import Operation
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Signature
from gemmery.errors import NoKernels
from gemmery.operations import SHIPPED, shipped_operation
from gemmery.operations.declared.mistakes import RESERVED_OPERATIONS
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.arguments import SYMBOL, optional_names, read_arguments
from gemmery.sweep.existing.declaration import DECLARING_KEYS, declare
from gemmery.sweep.existing.dtypes import by_dtype, one_of, read_dtype
from gemmery.sweep.existing.extension import read_extension
from gemmery.sweep.existing.family import ExistingFamily
from gemmery.sweep.existing.geometry import (
    GEOMETRY_KEYS,
    Geometry,
    check_arch,
    is_global,
    read_geometry,
)
from gemmery.sweep.existing.macros import IDENTIFIER, Macro, read_macros, spell
from gemmery.sweep.existing.set_up import read_set_up
from gemmery.sweep.existing.sources import common_folder, read_sources
from gemmery.sweep.existing.triton_entry import bind, start_triton, with_configs
from gemmery.sweep.existing.values import NUM_SMS, CallVocabulary
from gemmery.sweep.existing.wrapper import Wrapper
from gemmery.sweep.problems import Problem
from gemmery.sweep.restrictions import listed, restrict
from gemmery.sweep.spaces import Space, for_arch, is_by_arch
from gemmery.toolchains.pytorch import stream_flags

_KEYS = (
    "source", "entry", "arguments", *GEOMETRY_KEYS, "alignment", "restrictions", "name",
    "operation", "success", "setup", *DECLARING_KEYS,
)  # fmt: skip
_ENTRY = re.compile(rf"{SYMBOL.pattern}\s*(<[\w\s:,<>()+*/%-]*>)?", re.ASCII)
_NOT_SIZES = (NUM_SMS, "and", "or", "not", "is", "none", "true", "false")
_SUCCESSES = ("zero", "nonzero", "nonnegative", "always")
_ALIGNMENT = 16  # the widest load of a GPU, and what malloc gives
_ADVICE = (
    "{file}: if {name} is right only at some sizes, say which under `restrictions:`, as in "
    '"{size} == 4096" or "{size} % 64 == 0". If it needs pointers aligned to more than {alignment} '
    "bytes, set `kernel.alignment`; if it only rounds more coarsely, `kernel.tolerance`. "
    "Inputs span their types unless they have a `fill`, which indices and lengths need."
)


def read_kernel(
    sweep: Mapping[str, Entry],
    arch: Arch,
    problems_of: Callable[[Signature], Sequence[Problem]],
    dtypes_of: Callable[[Operation], tuple[str, ...]],
    stated_dtypes: Entry | None,
    include_dirs: Sequence[Path],
) -> tuple[Space, tuple[int, ...]]:
    """Return the kernel's space, and the sizes of its only problem if all shapes are constant.

    `stated_dtypes` is the file's own `dtype`, of which the command line may choose only some.
    """
    block = sweep["kernel"]
    fields = _fields_on(block, arch)
    sources, known = read_sources(fields["source"]), _known_operation(fields)
    described = listed(fields["arguments"])
    if known:
        dtypes, usual_dtype = dtypes_of(known), "fp32"
    else:
        dtypes, usual_dtype = _dtypes(stated_dtypes, described)
    entries = {dtype: _entry(x) for dtype, x in by_dtype(fields["entry"], dtypes).items()}
    name = fields["name"].text() if "name" in fields else _name_after(entries[dtypes[0]])
    if not IDENTIFIER.fullmatch(name):
        raise fields["name"].error(f"{name!r:.60} is not letters, digits and underscores")

    path = sources[0].path
    triton = start_triton(block, fields, path, arch) if path.suffix == ".py" else None
    code = None if triton else "\n".join(source.code for source in sources)
    macros = read_macros(sweep.get("parameters"), arch, dtypes, code)
    macros, rules = with_configs(triton, macros, arch) if triton else (macros, [])
    rules += [macro.dtype_rule() for macro in macros if macro.by_dtype]
    keys = [macro.key for macro in macros]
    sizes = known.signature.sizes if known else _sizes(fields, macros)
    for macro in (macro for macro in macros if macro.name in sizes):
        raise sweep.get("parameters", block).error(f"{macro.name} is a size too; rename the size")
    names = {size: size for size in sizes} | {macro.name: macro.key for macro in macros}
    words, optional = [word for macro in macros for word in macro.words], optional_names(described)
    vocabulary = CallVocabulary(names, words, optional)
    given = known.signature.entry_arguments if known else {}
    arguments = read_arguments(described, vocabulary, keys, given, usual_dtype)
    for argument in (each for each in arguments if known and each.is_operand):
        raise argument.entry.error(f"the operation gives the tensors: {', '.join(given)}")
    computed = {name: name for name in triton.description.heuristics} if triton else {}
    geometry = read_geometry(block, fields, CallVocabulary(computed | names, words, optional))
    extension = set_up = None
    if not triton:
        check_arch(block, fields, geometry, sources, arguments, arch)
        extension = read_extension(fields["source"], sources, include_dirs, arch)
        if "setup" in fields:
            set_up = read_set_up(fields["setup"], sources, arguments, vocabulary)

    stated = [*listed(sweep.get("restrictions")), *listed(fields.get("restrictions"))]
    with_dtype = CallVocabulary({"dtype": "dtype"} | names, [*words, *dtypes], optional)
    restrictions = [with_dtype.read(each) for each in stated]
    on_points = [each for each in restrictions if each.names <= {*keys, "dtype"}]
    on_calls = [each for each in restrictions if each not in on_points]
    on_sizes = [each for each in on_calls if each.names <= set(sizes)]
    operation, only = known, tuple[int, ...]()
    if operation is None:
        operation, only = declare(block, name, dtypes, sizes, arguments, on_sizes)

    passed = [*arguments, *(set_up.arguments if set_up else ())]
    expressions = [*restrictions, *geometry.expressions]
    expressions += [x for each in passed for x in each.expressions]
    used = {key for each in expressions for key in each.names}
    in_entry = re.findall(r"\w+", " ".join([*entries.values(), set_up.function if set_up else ""]))
    only_for_source = [
        m for m in macros if not (m.key in used or m.name in in_entry or m.flags or m.by_dtype)
    ]
    bound, problems = None, []
    if triton:
        bound, only_for_source = bind(triton, sweep, arguments, sizes, macros, used), []
        extents = (each.extents for each in problems_of(operation.signature))
        problems = [dict(zip(sizes, each, strict=False)) for each in extents]
    success = one_of(fields["success"], "value", _SUCCESSES) if "success" in fields else "by_type"
    alignment = _alignment(fields.get("alignment"), default=1 if triton else _ALIGNMENT)
    wrappers = {
        dtype: Wrapper(
            arch, sources, entry, block.source, not known, sizes, arguments, macros, on_calls,
            alignment, Geometry() if arch.kind == "cpu" else geometry, success, only_for_source,
            [name for name in vocabulary.of_the_call if name in used], set_up, extension, bound,
            problems,
        )
        for dtype, entry in entries.items()
    }  # fmt: skip
    for wrapper in wrappers.values():
        _check_entry(block, wrapper)
    prefix = f"{name}_" if known else ""  # a declared operation has that name already
    folders = [common_folder([each.path for each in sources]), *(x.path.parent for x in sources)]
    family = ExistingFamily(
        operation=operation,
        archs=(arch.name,),
        parameters=tuple(map(Parameter, keys)),
        spell=lambda point: prefix + spell(macros, point),
        template_values=lambda point: wrappers[point["dtype"]].template_values(point),
        dynamic_shared_bytes=lambda point: wrappers[point["dtype"]].dynamic_shared_bytes(point),
        folder=path.parent,
        include_dirs=() if triton else tuple(dict.fromkeys(folders)),
        flags=_flags(wrappers[dtypes[0]]),
        advice=_ADVICE.format(
            file=block.source, name=name, size=operation.signature.sizes[0], alignment=alignment
        ),
        given_name=name,
        sizes_taken=wrappers[dtypes[0]].sizes_taken,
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


def _known_operation(fields: Mapping[str, Entry]) -> Operation | None:
    if "operation" not in fields:
        return None
    allowed = [each for each in SHIPPED if shipped_operation(each).signature.entry_arguments]
    word = one_of(fields["operation"], "operation", allowed)
    for key in fields.keys() & set(DECLARING_KEYS):
        raise fields[key].error(f"the operation {word} has its own")
    return shipped_operation(word)


def _dtypes(stated: Entry | None, arguments: Sequence[Entry]) -> tuple[tuple[str, ...], str]:
    """Return the operation's dtypes, and that of a tensor without one. "" is the sweep's."""
    described = (each.fields() for each in arguments if isinstance(each.value, dict))
    roles = ((x, x["role"].text().lower() if "role" in x else "in") for x in described)
    own = [x.get("dtype") for x, role in roles if "shape" in x and role != "workspace"]
    dtypes = tuple(dict.fromkeys(map(read_dtype, listed(stated))))
    first = (read_dtype(own[0]),) if own and own[0] and isinstance(own[0].value, str) else ()
    if stated and len(dtypes) > 1 and all(own):
        raise stated.error("every tensor has its own; leave out those that are to vary")
    if not dtypes or dtypes == first or all(own):
        return first or ("fp32",), "fp32"
    return dtypes, "" if len(dtypes) > 1 else dtypes[0]


def _entry(field: Entry) -> str:
    if not _ENTRY.fullmatch(entry := " ".join(field.text().split())):
        raise field.error(f"{entry!r:.60} is not a function, as in scale or scale<4>")
    return entry


def _alignment(entry: Entry | None, default: int) -> int:
    alignment = entry.positive_number(256) if entry else default
    if entry and alignment & (alignment - 1):
        raise entry.error(f"{alignment} is no power of two")
    return alignment


def _check_entry(block: Entry, wrapper: Wrapper) -> None:
    """Refuse what the entry's kind of function cannot have."""
    is_on_gpu = wrapper.arch.kind != "cpu" and not wrapper.triton
    if is_on_gpu and not wrapper.geometry.grid and is_global(wrapper.entry, wrapper.main):
        raise block.error("a __global__ function needs 'grid' and 'block'")
    for each in wrapper.arguments:
        if (each.is_returned or each.is_strided) and not wrapper.takes_tensors:
            raise each.entry.error(
                "only a PyTorch extension's host function returns tensors, or takes strided ones"
            )
        if each.role in ("text", "list") and (
            wrapper.triton or wrapper.is_c or wrapper.geometry.grid
        ):
            raise each.entry.error("only a C++ host function takes a string or a list")


def _name_after(function: str) -> str:
    name = re.sub("_+", "_", function.partition("<")[0].rpartition(":")[2]).strip("_ ")
    return f"own_{name}" if name in RESERVED_OPERATIONS or not name[:1].isalpha() else name


def _sizes(fields: Mapping[str, Entry], macros: Sequence[Macro]) -> tuple[str, ...]:
    """Read `sizes`. The default is the names in the shapes, first those that appear alone."""
    if "sizes" in fields:
        for item in listed(fields["sizes"]):
            if not IDENTIFIER.fullmatch(item.text()):
                raise item.error(f"{item.text()!r:.60} is not a name; write several as [m, n]")
        return tuple(item.text() for item in listed(fields["sizes"]))
    described = [a.fields() for a in listed(fields["arguments"]) if isinstance(a.value, dict)]
    extents = [extent.text() for each in described for extent in listed(each.get("shape"))]
    alone = [x for x in extents if IDENTIFIER.fullmatch(x) and x.lower() != NUM_SMS]
    names = [x for x in alone if x not in {macro.name for macro in macros}]
    known = {x.lower() for x in (*alone, *(macro.name for macro in macros), *_NOT_SIZES)}
    known |= {word.lower() for macro in macros for word in macro.words}
    within = re.findall(r"\b[A-Za-z_]\w*\b(?!\s*\(| is )", " ; ".join(extents), re.ASCII)
    return tuple(dict.fromkeys([*names, *(x for x in within if x.lower() not in known)]))


def _flags(wrapper: Wrapper) -> list[str]:
    """Return the flags for a user's source, which may use exceptions.

    The link drops code that the entry never reaches, such as a `main` that calls another library,
    and fails on any other undefined symbol.
    """
    host = ["-fexceptions", "-ffunction-sections", "-fdata-sections"]
    link = ["-Wl,--gc-sections", "-Wl,--no-undefined"]
    arch, takes_default_stream = wrapper.arch, wrapper.needs_per_thread_stream
    if wrapper.extension:
        link += [*wrapper.extension.flags, *stream_flags(arch) * wrapper.takes_tensors]
    if arch.kind == "cpu":
        # On a GPU, a library may need the driver, which a machine that only compiles lacks.
        return [*host, *link, *["-Wl,--no-allow-shlib-undefined"] * (not wrapper.extension)]
    if arch.kind == "nvidia":
        per_thread = ["--default-stream=per-thread"] * takes_default_stream
        return [f"-Xcompiler={','.join(host)}", *link, *per_thread]
    return [*host, *link, *["-fgpu-default-stream=per-thread"] * takes_default_stream]
