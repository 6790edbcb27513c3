"""Finds and reads sweep files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmery.archs import ARCHS, Arch
from gemmery.calls.declarations import Backward
from gemmery.contracts.operation import Operation
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Signature
from gemmery.errors import InputError, NoKernels, unknown
from gemmery.families import DECLARATIONS, Families
from gemmery.files import user_path
from gemmery.locations import DATA
from gemmery.sweep.backward import link_backward, only_operation, with_defaults
from gemmery.sweep.documents import Entry, in_package, read_document
from gemmery.sweep.existing.block import read_kernel
from gemmery.sweep.problems import Problem, read_problems
from gemmery.sweep.restrictions import restricted
from gemmery.sweep.spaces import Space, for_arch, read_space, read_values
from gemmery.sweep.tile_engine import is_tile_engine_config, translate_tile_engine_config
from gemmery.sweep.variants import read_variants
from gemmery.toolchains.flags import declared_flags, options_in, split_words

SWEEP_FORMAT = 1
_SUFFIXES = (".yaml", ".yml", ".json")
_KEYS = (
    "format", "description", "extends", "dtype", "layout", "variant", "spaces", "problems",
    "release_name", "release_version", "kernel", "parameters", "restrictions", "start_from",
    "also", "backward", *DECLARATIONS,
)  # fmt: skip


@dataclass(frozen=True)
class Sweep:
    """A sweep file, as it applies to one arch."""

    path: Path
    operations: tuple[Operation, ...]  # the variants of one operation
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    spaces: tuple[Space, ...]
    problems: tuple[Problem, ...]
    release_name: str
    release_version: str
    flags: tuple[str, ...] = ()  # include folders, flags and libraries, with absolute paths
    notes: tuple[str, ...] = ()  # messages about ignored keys and columns
    start_from: Path | None = None  # another sweep, whose candidates a search tries first
    description: str = ""
    backward: Backward | None = None  # its operation's, which another sweep builds


def sweeps_in(folders: Sequence[Path]) -> dict[str, Path]:
    files = (path for folder in reversed(folders) for path in sorted(folder.iterdir()))
    return {path.stem: path for path in files if path.suffix.lower() in _SUFFIXES}


def find_sweep(name: str, folders: Sequence[Path]) -> Path:
    named = sweeps_in(folders)
    if name in named:
        return named[name]
    for folder in (Path(), *folders):
        if (path := folder / user_path(name)).is_file():
            return path
    raise InputError(unknown("sweep", name, (*sorted(named), "or the path of a YAML or JSON file")))


def read_sweeps(
    path: Path, arch: Arch, families: Families, overrides: Mapping[str, str]
) -> list[Sweep]:
    """Read a file's sweep, and then those under its key `also` that have kernels for the arch."""
    notes: list[str] = []
    fields = _fields(path, (), notes)
    parts = fields.pop("also").items() if "also" in fields else []
    sweeps = _with_backward(path, fields, notes, arch, families, overrides)
    # Sizes and layouts belong to one operation, so only the dtypes carry over.
    shared = {key: text for key, text in overrides.items() if key == "dtype"}
    for part in parts:
        own = _extended(path, part.fields(_KEYS), (), notes := [])
        if "also" in own:
            raise own["also"].error("a sweep under `also` cannot have others under it")
        try:
            sweeps += _with_backward(path, own, notes, arch, families, shared)
        except NoKernels as absence:
            sweeps[0] = replace(sweeps[0], notes=(*sweeps[0].notes, str(absence)))
    return sweeps


def _with_backward(
    path: Path,
    fields: dict[str, Entry],
    notes: list[str],
    arch: Arch,
    families: Families,
    overrides: Mapping[str, str],
) -> list[Sweep]:
    """Read a sweep, and the one under its key `backward` if that has kernels for the arch."""
    inherited = {key: fields[key] for key in ("dtype", *DECLARATIONS) if key in fields}
    forward = _sweep_of(path, fields, notes, arch, families, overrides)
    if (entry := fields.get("backward")) is None:
        return [forward]
    if isinstance(entry.value, dict):
        own = _extended(path, entry.fields(_KEYS), (), notes := [])
    else:
        own = _fields(_file(entry), (), notes := [])
    for key in own.keys() & {"also", "backward"}:
        raise own[key].error("a backward cannot have other sweeps under it")
    if "problems" in overrides:
        own.pop("problems", None)
    operation = only_operation(forward.operations, entry)
    own, is_derived = with_defaults(inherited | own, entry, operation, forward.problems)
    shared = {key: text for key, text in overrides.items() if key == "dtype"}
    try:
        sweep = _sweep_of(path, own, notes, arch, families, shared)
    except NoKernels as absence:
        return [replace(forward, notes=(*forward.notes, str(absence)))]
    backward = only_operation(sweep.operations, entry)
    link = link_backward(operation, backward, forward.dtypes, is_derived, entry)
    return [replace(forward, backward=link), replace(sweep, release_name="", release_version="")]


def read_sweep(path: Path, arch: Arch, families: Families, overrides: Mapping[str, str]) -> Sweep:
    """Read a sweep for one arch. `overrides` holds the keys that the command line sets."""
    notes: list[str] = []
    return _sweep_of(path, _fields(path, (), notes), notes, arch, families, overrides)


def _sweep_of(
    path: Path,
    fields: dict[str, Entry],
    notes: list[str],
    arch: Arch,
    families: Families,
    overrides: Mapping[str, str],
) -> Sweep:
    stated_dtypes = fields.get("dtype")
    for key, text in overrides.items():
        value = text.split(",") if key in ("dtype", "layout") else text
        fields[key] = Entry(value, f"{key}=")
    if "spaces" not in fields and "kernel" not in fields:
        raise InputError(f"{path}: the key 'spaces' is missing; or describe a 'kernel'")
    if "parameters" in fields and "kernel" not in fields:
        raise fields["parameters"].error("they are a `kernel`'s; a family's go in its space")

    every_space = [
        space
        for entry in (fields["spaces"].items() if "spaces" in fields else ())
        for space in restricted(
            [read_space(entry, families)], entry.fields().get("restrictions"), families
        )
    ]
    flags = tuple(
        f for key in DECLARATIONS if key in fields for f in _flags(key, fields[key], arch)
    )
    if "kernel" in fields:
        try:
            space, only_problem = read_kernel(
                fields,
                arch,
                lambda signature: _problems_for(arch, fields.get("problems"), signature, []),
                lambda operation: _chosen(path, fields, "dtype", operation.dtypes, operation),
                stated_dtypes,
                [Path(str(value)) for option, value in options_in(flags) if option == "-I"],
            )
            every_space.insert(0, space)
            if only_problem:
                fields.setdefault("problems", Entry([str(*only_problem)], str(path), "problems"))
        except NoKernels as absence:
            if not any(space.applies_to(arch) for space in every_space):
                raise
            notes.append(str(absence))
    else:
        every_space = restricted(every_space, fields.get("restrictions"), families)
    spaces = tuple(space for space in every_space if space.applies_to(arch))
    if not spaces:
        served = [name for name in ARCHS if any(s.applies_to(ARCHS[name]) for s in every_space)]
        reason = f"none is for arch={arch.name}; they are for: {', '.join(served) or 'nothing'}"
        raise NoKernels(str(fields["spaces"].error(reason)))
    operation = spaces[0].family.operation
    if any(space.family.operation.name != operation.name for space in spaces):
        raise fields["spaces"].error("its families implement different operations")

    dtypes = _chosen(path, fields, "dtype", operation.dtypes, operation)
    layouts = _chosen(path, fields, "layout", operation.layouts, operation)
    name, version = (
        fields[k].text() if k in fields else "" for k in ("release_name", "release_version")
    )
    problems = _problems_for(arch, fields.get("problems"), operation.signature, notes)
    variants = fields.get("variant", Entry({}, str(path), "variant"))
    operations = read_variants(variants, operation, arch, families.ops)
    return Sweep(
        path,
        operations,
        dtypes,
        layouts,
        spaces,
        problems,
        name,
        version,
        flags,
        tuple(notes),
        _file(fields["start_from"]) if "start_from" in fields else None,
        str(fields["description"].value) if "description" in fields else "",
    )


def _file(entry: Entry) -> Path:
    """Find a file relative to the file that names it, or else among the shipped sweeps."""
    path = Path(entry.source).parent / entry.text()
    candidates = (path, DATA / "configs" / entry.text())
    # A file may have the name of the shipped sweep that it extends.
    for candidate in candidates[::-1] if path == Path(entry.source) else candidates:
        if candidate.is_file():
            return candidate
    raise entry.error(f"there is no file {str(path)!r}")


def _chosen(
    path: Path, fields: Mapping[str, Entry], key: str, choices: Sequence[str], operation: Operation
) -> tuple[str, ...]:
    """Read the dtypes or the layouts. The key is optional if the operation has only one."""
    if key not in fields:
        if len(choices) == 1:
            return tuple(choices)
        raise InputError(f"{path}: the key {key!r} is missing; add it, or pass {key}=")
    entry = fields[key]
    for item in entry.items():
        if isinstance(item.value, str) and (advice := operation.advice_on(item.text().lower())):
            raise item.error(f"{item.text()!r} {advice}. Allowed: {', '.join(choices)}")
    parameter = Parameter(key, choices=tuple(choices), synonyms=operation.synonyms)
    return tuple(map(str, read_values(entry, parameter)))


def _fields(
    path: Path, extended_by: tuple[Path, ...], notes: list[str], has_variant: bool = False
) -> dict[str, Entry]:
    """Read a file's keys, merged over those of the file that it extends.

    `has_variant` says that a file which extends this one has the key `variant`.
    """
    if path.resolve() in extended_by:
        raise InputError(f"{path}: it extends itself")
    document = read_document(path)
    if is_tile_engine_config(document):
        ours = {key: x for key, x in document.fields().items() if key == "restrictions"}
        theirs = {key: x for key, x in document.value.items() if key.lower() not in ours}
        config = Entry(theirs, document.source)
        return translate_tile_engine_config(config, notes.append, has_variant) | ours
    version = document.fields().get("format")
    if version is not None and version.positive_number() > SWEEP_FORMAT:
        raise version.error(f"this Gemmery reads up to format {SWEEP_FORMAT}; upgrade it")
    return _extended(path, document.fields(_KEYS), extended_by, notes, has_variant)


def _extended(
    path: Path,
    fields: dict[str, Entry],
    extended_by: tuple[Path, ...],
    notes: list[str],
    has_variant: bool = False,
) -> dict[str, Entry]:
    if "extends" not in fields:
        return fields
    base = _file(fields["extends"])
    has_variant |= "variant" in fields
    return _fields(base, (*extended_by, path.resolve()), notes, has_variant) | fields


def _problems_for(
    arch: Arch, entry: Entry | None, signature: Signature, notes: list[str]
) -> tuple[Problem, ...]:
    if entry is None:
        return ()
    # A file is relative to the sweep that names it. The command line's source has no folder.
    folder = Path(entry.source).parent
    problem_keys = {signature.sizes[0].lower(), "groups"}  # any other mapping is keyed by arch
    if not isinstance(entry.value, dict) or entry.fields().keys() & problem_keys:
        return read_problems(entry, folder, signature, notes.append)
    chosen = for_arch(entry, arch)
    return read_problems(chosen, folder, signature, notes.append) if chosen else ()


def _flags(key: str, entry: Entry, arch: Arch) -> tuple[str, ...]:
    """Read compiler flags. Paths are relative to the file that holds the key."""
    chosen = for_arch(entry, arch) if isinstance(entry.value, dict) else entry
    if chosen is None:
        return ()
    values = [text for item in chosen.items() if (text := item.text())]
    try:
        if key == "flags":
            values = [word for text in values for word in split_words(text)]
        else:
            values = [*map(in_package, values)]
        return declared_flags(key, values, Path(entry.source).parent)
    except InputError as error:
        raise chosen.error(str(error)) from None
